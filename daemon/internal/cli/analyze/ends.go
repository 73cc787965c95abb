package analyze

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// EndKind tells the sorts of End apart.
type EndKind string

// The kinds of End.
const (
	KindWorkload EndKind = "workload"
	KindNodes    EndKind = "nodes"
	KindNetwork  EndKind = "network"
	KindDomain   EndKind = "domain"
	KindService  EndKind = "service"
	// KindSelector stands for the pods that a selector could match, and that do not exist yet.
	KindSelector EndKind = "selector"
)

// End is a row or column of the matrix: a workload or standalone pod, the nodes, the
// external addresses of a network, a domain name, or a Service.
type End struct {
	Name      string  `json:"name"`
	Kind      EndKind `json:"kind"`
	Namespace string  `json:"namespace,omitempty"`
	// Workload is empty for a pod without a controller.
	Workload string `json:"workload,omitempty"`
	// Except are the networks within this one that are ends of their own.
	Except []netip.Prefix `json:"except,omitempty"`

	pods    []*model.Pod
	members []*member
	// A Service has no members, but backends in each state.
	service  model.Key
	backends map[*cluster][]*backend
}

func (e *End) sends() bool { return e.Kind != KindDomain && e.Kind != KindService }

// member stands for all those parts of an end that policy cannot tell apart.
type member struct {
	pod model.Key
	// onNode is set for a node, whose name may be unknown.
	onNode bool
	node   string
	addr   netip.Addr
	domain string
	count  int
}

func (m *member) String() string {
	name := cmp.Or(m.pod.Name, m.node, m.domain)
	if name == "" && m.onNode {
		name = "a node"
	}
	if name == "" || m.domain != "" || !m.addr.IsValid() {
		return cmp.Or(name, m.addr.String())
	}
	return fmt.Sprintf("%s (%s)", name, m.addr)
}

func (m *member) isPod() bool { return m.pod.Name != "" }

// canDial reports whether policy applies to a connection from m to other.
func (m *member) canDial(other *member) bool {
	oneFamily := !m.addr.IsValid() || !other.addr.IsValid() || m.addr.Is6() == other.addr.Is6()
	return oneFamily && (m.isPod() || other.isPod())
}

// connects reports whether m, which is a member of e, can connect to other as to another party.
func (e *End) connects(m, other *member) bool {
	if m != other {
		return m.canDial(other)
	}
	// A workload's only pod also stands for future replicas.
	return e.Workload != "" && (m.count > 1 || !slices.ContainsFunc(e.members, func(k *member) bool { return k.pod != m.pod }))
}

// pairs returns the members between which a connection can be made.
func pairs(from, to *End) (found [][2]*member) {
	if !from.sends() {
		return nil
	}
	for _, a := range from.members {
		for _, b := range to.members {
			if from.connects(a, b) {
				found = append(found, [2]*member{a, b})
			}
		}
	}
	return found
}

// endsOf returns the ends, split wherever a policy of any of the clusters tells them apart.
func endsOf(clusters ...*cluster) []*End {
	t := termsOf(clusters...)
	ends := t.workloads()
	if nodes := t.nodes(); len(nodes.members) > 0 {
		ends = append(ends, nodes)
	}
	// An ExternalName Service needs the external addresses.
	external := t.external(ends)
	return slices.Concat(ends, t.services(), external)
}

// workloadKey is the same for all pods of one workload.
func workloadKey(pod *model.Pod) model.Key {
	return model.Key{Namespace: pod.Namespace, Name: cmp.Or(pod.Workload, pod.Name)}
}

// podsByWorkload groups the pods that policy applies to, each group in order of name.
func podsByWorkload(states ...*model.State) map[model.Key][]*model.Pod {
	groups, seen := map[model.Key][]*model.Pod{}, map[model.Key]bool{}
	for _, s := range states {
		for _, pod := range slices.SortedFunc(s.Pods(), func(a, b *model.Pod) int { return model.Key.Compare(a.Key, b.Key) }) {
			if !pod.HostNetwork && !seen[pod.Key] {
				seen[pod.Key] = true
				groups[workloadKey(pod)] = append(groups[workloadKey(pod)], pod)
			}
		}
	}
	return groups
}

// withoutKind turns shop/Deployment/web into shop/web.
func withoutKind(workload model.Key) model.Key {
	if !isMadeUp(workload.Name) {
		workload.Name = workload.Name[strings.LastIndex(workload.Name, "/")+1:]
	}
	return workload
}

func (t *terms) workloads() []*End {
	groups := podsByWorkload(t.states...)
	sameName := map[model.Key]int{}
	for key := range groups {
		sameName[withoutKind(key)]++
	}
	var ends []*End
	for key, pods := range groups {
		if sameName[withoutKind(key)] == 1 {
			key = withoutKind(key)
		}
		end := &End{Name: key.String(), Kind: KindWorkload, Namespace: key.Namespace, Workload: pods[0].Workload, pods: pods, members: t.podMembers(pods)}
		if t.clusters[0].assumed[pods[0].Key] {
			end.Kind = KindSelector
		}
		ends = append(ends, end)
	}
	slices.SortFunc(ends, func(a, b *End) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return ends
}

// podMembers leaves out pods without an address, unless none has one.
func (t *terms) podMembers(pods []*model.Pod) []*member {
	var running, idle []*member
	for _, pod := range pods {
		idle = append(idle, &member{pod: pod.Key})
		var addrs []netip.Addr
		for _, s := range t.states {
			if version := s.Pod(pod.Key); version != nil && len(addrs) == 0 {
				addrs = s.AddrsOf(version)
			}
		}
		for _, addr := range addrs {
			running = append(running, &member{pod: pod.Key, addr: addr})
		}
	}
	if len(running) == 0 {
		return t.distinct(idle)
	}
	return t.distinct(running)
}

func (t *terms) nodes() *End {
	byName := map[string]*model.Node{}
	for _, s := range t.states {
		for node := range s.Nodes() {
			byName[node.Name] = node
		}
	}
	var members []*member
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		for _, addr := range byName[name].Addrs {
			members = append(members, &member{onNode: true, node: name, addr: addr})
		}
		if len(byName[name].Addrs) == 0 {
			members = append(members, &member{onNode: true, node: name})
		}
	}
	// Without Node objects, the pods on the host's network show that there are nodes.
	for _, s := range t.states {
		for _, pod := range hostNetworkPods(s) {
			for _, party := range s.Parties(pod) {
				if len(byName) == 0 {
					members = append(members, &member{onNode: true, addr: party.Addr})
				}
			}
		}
	}
	return &End{Name: "nodes", Kind: KindNodes, members: t.distinct(members)}
}

func hostNetworkPods(s *model.State) (pods []*model.Pod) {
	for pod := range s.Pods() {
		if pod.HostNetwork {
			pods = append(pods, pod)
		}
	}
	slices.SortFunc(pods, func(a, b *model.Pod) int { return model.Key.Compare(a.Key, b.Key) })
	return pods
}

// distinct keeps one of each set of members that policy cannot tell apart.
func (t *terms) distinct(members []*member) []*member {
	var kept []*member
	bySignature := map[string]*member{}
	for _, m := range members {
		var signature string
		if len(members) > 1 {
			signature = t.signature(m)
		}
		if bySignature[signature] == nil {
			bySignature[signature] = m
			kept = append(kept, m)
		}
		bySignature[signature].count++
		if m.isPod() {
			t.membersOf[m.pod] = appendNew(t.membersOf[m.pod], bySignature[signature])
		}
	}
	return kept
}

// external returns an end for each network and each domain name that a rule
// mentions, and one for the rest of each IP family in use.
func (t *terms) external(inside []*End) []*End {
	nets := maps.Clone(t.nets)
	for net := range t.nets {
		nets[wholeFamily(net.Addr())] = true
	}
	for _, end := range inside {
		for _, m := range end.members {
			nets[wholeFamily(m.addr)] = true
		}
	}
	sorted := slices.SortedFunc(maps.Keys(nets), netip.Prefix.Compare)
	var ends []*End
	for _, net := range sorted {
		excepts := largestWithin(net, sorted)
		if addr := t.externalAddrIn(net, excepts); addr.IsValid() {
			ends = append(ends, &End{Name: net.String(), Kind: KindNetwork, Except: excepts, members: []*member{{addr: addr}}})
			if !slices.ContainsFunc(t.outside, func(a netip.Addr) bool { return a.Is6() == addr.Is6() }) {
				t.outside = append(t.outside, addr)
			}
		}
	}
	for _, domain := range slices.Sorted(maps.Keys(t.domains)) {
		// A pattern matches itself, and just the patterns that are wider.
		end := &End{Name: domain, Kind: KindDomain, members: t.domainMembers(domain)}
		if !strings.Contains(domain, ".") {
			end.Name += "."
		}
		ends = append(ends, end)
	}
	return ends
}

func (t *terms) domainMembers(domain string) (members []*member) {
	for _, addr := range t.outside {
		members = append(members, t.intern(member{domain: domain, addr: addr}))
	}
	return members
}

// intern returns the same pointer for equal members, so that each is evaluated once.
func (t *terms) intern(m member) *member {
	if t.interned[m] == nil {
		t.interned[m] = &m
	}
	return t.interned[m]
}
