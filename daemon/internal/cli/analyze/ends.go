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
)

// End is a row or column of the matrix: a workload or standalone pod, the nodes, the
// external addresses of a network, or a domain name.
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
}

// member stands for all those parts of an end that policy cannot tell apart.
type member struct {
	pod    model.Key
	node   string
	addr   netip.Addr
	domain string
	count  int
}

func (m *member) String() string {
	name := cmp.Or(m.pod.Name, m.node, m.domain)
	if name == "" || m.domain != "" || !m.addr.IsValid() {
		return cmp.Or(name, m.addr.String())
	}
	return fmt.Sprintf("%s (%s)", name, m.addr)
}

// pairs returns the members between which a connection can be made.
func pairs(from, to *End) [][2]*member {
	if from.Kind == KindDomain || from.Kind != KindWorkload && to.Kind != KindWorkload || from == to && from.Workload == "" {
		return nil
	}
	var found [][2]*member
	for _, a := range from.members {
		for _, b := range to.members {
			oneFamily := !a.addr.IsValid() || !b.addr.IsValid() || a.addr.Is6() == b.addr.Is6()
			// A workload's only pod also stands for future replicas.
			samePod := a == b && a.count == 1 && slices.ContainsFunc(from.members, func(m *member) bool { return m.pod != a.pod })
			if oneFamily && !samePod {
				found = append(found, [2]*member{a, b})
			}
		}
	}
	return found
}

// endsOf returns the ends, split wherever a policy of any of the states tells them apart.
func endsOf(states ...*model.State) []*End {
	t := termsOf(states)
	ends := t.workloads()
	if nodes := t.nodes(); len(nodes.members) > 0 {
		ends = append(ends, nodes)
	}
	return append(ends, t.external(ends)...)
}

// workloadKey is the same for all pods of one workload.
func workloadKey(pod *model.Pod) model.Key {
	return model.Key{Namespace: pod.Namespace, Name: cmp.Or(pod.Workload, pod.Name)}
}

// podsByWorkload groups the pods that policy applies to, each group in order of name.
func podsByWorkload(states ...*model.State) map[model.Key][]*model.Pod {
	groups, seen := map[model.Key][]*model.Pod{}, map[model.Key]bool{}
	for _, s := range states {
		for _, pod := range slices.SortedFunc(s.Pods(), func(a, b *model.Pod) int { return compareKeys(a.Key, b.Key) }) {
			if !pod.HostNetwork && !seen[pod.Key] {
				seen[pod.Key] = true
				groups[workloadKey(pod)] = append(groups[workloadKey(pod)], pod)
			}
		}
	}
	return groups
}

func compareKeys(a, b model.Key) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

// withoutKind turns shop/Deployment/web into shop/web.
func withoutKind(workload model.Key) model.Key {
	workload.Name = workload.Name[strings.LastIndex(workload.Name, "/")+1:]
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
		ends = append(ends, &End{
			Name: key.String(), Kind: KindWorkload, Namespace: key.Namespace, Workload: pods[0].Workload,
			pods: pods, members: t.podMembers(pods),
		})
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
			members = append(members, &member{node: name, addr: addr})
		}
		if len(byName[name].Addrs) == 0 {
			members = append(members, &member{node: name})
		}
	}
	return &End{Name: "nodes", Kind: KindNodes, members: t.distinct(members)}
}

func (t *terms) distinct(members []*member) []*member {
	var kept []*member
	bySignature := map[string]*member{}
	for _, m := range members {
		signature := t.signature(m)
		if bySignature[signature] == nil {
			bySignature[signature] = m
			kept = append(kept, m)
		}
		bySignature[signature].count++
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
	var rest []netip.Addr
	for _, net := range sorted {
		excepts := largestWithin(net, sorted)
		if addr := t.externalAddrIn(net, excepts); addr.IsValid() {
			ends = append(ends, &End{Name: net.String(), Kind: KindNetwork, Except: excepts, members: []*member{{addr: addr}}})
			if !slices.ContainsFunc(rest, func(a netip.Addr) bool { return a.Is6() == addr.Is6() }) {
				rest = append(rest, addr)
			}
		}
	}
	for _, domain := range slices.Sorted(maps.Keys(t.domains)) {
		// A pattern matches itself, and just the patterns that are wider.
		end := &End{Name: domain, Kind: KindDomain}
		if !strings.Contains(domain, ".") {
			end.Name += "."
		}
		for _, addr := range rest {
			end.members = append(end.members, &member{domain: domain, addr: addr})
		}
		ends = append(ends, end)
	}
	return ends
}
