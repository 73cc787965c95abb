package datapath

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"pgregory.net/rapid"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Random clusters are drawn from few names, so that things collide and overlap.
var (
	namespaces  = []string{"red", "green", "blue"}
	labelKeys   = []string{"app", "tier", "zone"}
	labelValues = []string{"a", "b"}
	portNames   = []string{"http", "dns"}
	domains     = []string{"example.com", "*.example.com", "*.eu.example.com", "api.example.com"}
	hostnames   = []string{"example.com", "api.example.com", "db.eu.example.com", "badexample.com"}
	protocols   = []model.Protocol{model.TCP, model.UDP, model.SCTP}
	portNumbers = []uint16{1, 53, 80, 81, 255, 256, 8080, 65535}

	podAddrs     = addrs("10.0.0.1", "10.0.0.2", "10.0.1.1", "10.0.1.130", "10.1.0.1", "fd00::1", "fd00::2", "fd00:1::1")
	nodeAddrs    = addrs("10.0.0.254", "192.0.2.1", "fd00::fe")
	outsideAddrs = addrs("fe80::7", "10.0.1.7", "198.51.100.7", "2001:db8::7")
	allAddrs     = slices.Concat(podAddrs, nodeAddrs, outsideAddrs)
)

func addrs(texts ...string) (parsed []netip.Addr) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParseAddr(text))
	}
	return parsed
}

// world is a cluster that changes at random. It keeps its objects apart from
// the state, so that a fresh state can be made of them.
type world struct {
	t         *rapid.T
	state     *model.State
	objects   model.Update
	sandboxes map[string]*model.Sandbox
	resolved  map[model.Resolution]*model.Names
	clock     int64
}

const sandboxCount = 3

func newWorld(t *rapid.T) *world {
	return &world{
		t: t, state: model.NewState(), objects: model.NewUpdate(),
		sandboxes: map[string]*model.Sandbox{}, resolved: map[model.Resolution]*model.Names{},
	}
}

func pick[T any](w *world, from ...T) T {
	return from[rapid.IntRange(0, len(from)-1).Draw(w.t, "pick")]
}

func (w *world) oneIn(n int) bool { return rapid.IntRange(1, n).Draw(w.t, "chance") == n }

func several[T any](w *world, least, most int, draw func() T) (items []T) {
	for range rapid.IntRange(least, most).Draw(w.t, "count") {
		items = append(items, draw())
	}
	return items
}

// orGone returns v, or now and then nil, which deletes.
func orGone[T any](w *world, v *T) *T {
	if w.oneIn(5) {
		return nil
	}
	return v
}

// change makes one random change.
func (w *world) change() {
	u := model.NewUpdate()
	switch pick(w, "policy", "pod", "sandbox", "cluster policy", "dns", "policy", "cluster policy", "namespace", "node", "dns", "latch policy", "latch policy", "service", "service", "older kind") {
	case "policy":
		p := w.networkPolicy()
		u.Policies[p.ObjectID()] = orGone(w, p)
	case "cluster policy":
		p := w.clusterPolicy()
		u.Policies[p.ObjectID()] = orGone(w, p)
	case "latch policy":
		p := w.latchPolicy()
		u.Policies[p.ObjectID()] = orGone(w, p)
	case "older kind":
		p := w.adminPolicy()
		u.Policies[p.ObjectID()] = orGone(w, p)
	case "service":
		svc := w.service()
		u.Services[svc.Key] = orGone(w, svc)
	case "pod":
		pod := w.pod()
		u.Pods[pod.Key] = orGone(w, pod)
	case "namespace":
		ns := &model.Namespace{Name: pick(w, namespaces...), Labels: model.LabelsOf(w.labels())}
		ns.Labels = ns.Labels.With(labels.Set{"kubernetes.io/metadata.name": ns.Name})
		if w.oneIn(6) {
			ns.Labels = ns.Labels.With(labels.Set{model.ModeLabel: model.ModeAudit})
		}
		u.Namespaces[ns.Name] = orGone(w, ns)
	case "node":
		node := &model.Node{Name: pick(w, "here", "there"), Labels: model.LabelsOf(w.labels()), Addrs: []netip.Addr{pick(w, nodeAddrs...)}}
		node.Reported = nodeAddrs[:2]
		if node.Name == "there" {
			node.Reported, node.PodCIDRs = addrs("10.0.0.254", "10.0.0.2"), []netip.Prefix{netip.MustParsePrefix("10.0.1.0/24")}
		}
		u.Nodes[node.Name] = orGone(w, node)
	case "sandbox":
		w.sandbox(pick(w, 0, 1, 2), w.oneIn(5))
	case "dns":
		for n := range sandboxCount {
			sandbox := w.sandboxes[sandboxID(n)]
			if sandbox == nil {
				continue
			}
			r := model.Resolution{Pod: sandbox.Pod.ID(), Addr: pick(w, allAddrs[len(allAddrs)-5:]...)}
			name := func() string { return pick(w, hostnames...) }
			w.resolved[r] = orGone(w, &model.Names{Fresh: several(w, 1, 3, name), Expired: several(w, 0, 1, name)})
		}
	}
	w.apply(u)
}

func (w *world) apply(u model.Update) {
	w.state.Apply(u)
	w.objects.Merge(u)
	// A sandbox follows its pod, and keeps the last version when that goes.
	for id, s := range w.sandboxes {
		if s != nil && s.Pod.Same(u.Pods[s.Pod.Key]) {
			w.sandboxes[id] = &model.Sandbox{Pod: u.Pods[s.Pod.Key], Addrs: s.Addrs, Since: s.Since}
		}
	}
}

func sandboxID(n int) string { return fmt.Sprint("sandbox-", n) }

// sandbox starts a new version of a pod in sandbox n, or stops what is there.
func (w *world) sandbox(n int, stop bool) {
	var sandbox *model.Sandbox
	if !stop {
		pod := w.pod()
		pod.Node, pod.HostNetwork = "here", false
		w.apply(model.Update{Pods: map[model.Key]*model.Pod{pod.Key: pod}})
		sandbox = &model.Sandbox{Pod: pod, Addrs: []netip.Addr{pick(w, podAddrs[:5]...), pick(w, podAddrs[5:]...)}, Since: w.now()}
	}
	w.sandboxes[sandboxID(n)] = sandbox
	w.state.SetSandbox(sandboxID(n), sandbox)
}

func (w *world) now() time.Time {
	w.clock++
	return time.Unix(w.clock, 0)
}

// fresh returns a state that has seen only the present objects.
func (w *world) fresh() *model.State {
	s := model.NewState()
	s.Apply(w.objects)
	for id, sandbox := range w.sandboxes {
		s.SetSandbox(id, sandbox)
	}
	return s
}

// learned returns the rows for the names that the pods have learned.
func (w *world) learned(result *compile.Result, salt compile.Salt) tables.Tables {
	t := tables.New()
	for r, names := range w.resolved {
		rules := result.Pod(r.Pod).Domains
		if rules == nil || names == nil {
			continue
		}
		table := func(names []string) tables.PortTable {
			id, rows := rules.Table(names)
			if id != 0 {
				maps.Copy(t.Ports, rows())
			}
			return id
		}
		if found := (tables.NameTables{Opening: table(names.Fresh), Ongoing: table(slices.Concat(names.Fresh, names.Expired))}); found.Ongoing != 0 {
			t.Names[tables.NameKey{RuleSet: rules.RuleSet, Owner: salt.Owner(r.Pod), Addr: r.Addr}] = found
		}
	}
	return t
}

// freshNames returns the names that allow a pod new connections to an address.
func (w *world) freshNames(pod *model.Pod, addr netip.Addr) []string {
	if names := w.resolved[model.Resolution{Pod: pod.ID(), Addr: addr}]; names != nil {
		return names.Fresh
	}
	return nil
}

func (w *world) labels() labels.Set {
	set := labels.Set{}
	for range rapid.IntRange(0, 3).Draw(w.t, "labels") {
		set[pick(w, labelKeys...)] = pick(w, labelValues...)
	}
	return set
}

func (w *world) pod() *model.Pod {
	pod := &model.Pod{
		Key: model.Key{Namespace: pick(w, namespaces...), Name: pick(w, "one", "two", "three")},
		UID: pick(w, "first", "second"), Node: "there", Labels: model.LabelsOf(w.labels()), Terminating: w.oneIn(6),
		Claims: several(w, 0, 2, func() model.Claim { return model.Claim{Addr: pick(w, podAddrs...), Since: model.SecondOf(w.now())} }),
	}
	if w.oneIn(6) {
		pod.UID, pod.HostNetwork = "host", true
	}
	for _, name := range portNames {
		if w.oneIn(2) {
			pod.Ports = append(pod.Ports, model.NamedPort{Name: name, Protocol: pick(w, protocols...), Port: pick(w, portNumbers...)})
		}
	}
	return pod
}

func (w *world) selector() labels.Selector {
	return labels.NewSelector().Add(several(w, 0, 2, func() labels.Requirement {
		op := pick(w, selection.In, selection.NotIn, selection.Exists, selection.DoesNotExist)
		var values []string
		if op == selection.In || op == selection.NotIn {
			values = several(w, 1, 2, func() string { return pick(w, labelValues...) })
		}
		r, err := labels.NewRequirement(pick(w, labelKeys...), op, values)
		if err != nil {
			w.t.Fatal(err)
		}
		return *r
	})...)
}

func (w *world) pods(namespace string) *model.PodSelector {
	if namespace != "" {
		return &model.PodSelector{Namespace: namespace, Pods: w.selector()}
	}
	return &model.PodSelector{Namespaces: w.selector(), Pods: w.selector()}
}

func (w *world) block() *model.Block {
	prefix := func() netip.Prefix {
		addr := pick(w, allAddrs...)
		return netip.PrefixFrom(addr, pick(w, 0, 8, 16, 24, 25, addr.BitLen())).Masked()
	}
	return &model.Block{Net: prefix(), Except: several(w, 0, 2, prefix)}
}

func (w *world) port(clusterWide bool) model.Port {
	port := model.Port{Protocol: pick(w, protocols...)}
	a, b := pick(w, portNumbers...), pick(w, portNumbers...)
	switch pick(w, "one", "named", "range", "all") {
	case "one":
		port.First, port.Last = a, a
	case "range":
		port.First, port.Last = min(a, b), max(a, b)
	case "all":
		port.Last = 65535
	case "named":
		port.Name = pick(w, portNames...)
		if clusterWide {
			port.Protocol = 0
		}
	}
	return port
}

func (w *world) rule(clusterWide bool, peer func() model.Peer) model.Rule {
	r := model.Rule{Action: model.Accept, AnyPeer: w.oneIn(5)}
	if !r.AnyPeer {
		r.Peers = several(w, 1, 3, peer)
	}
	r.AnyPort = w.oneIn(3)
	if !r.AnyPort {
		r.Ports = several(w, 1, 3, func() model.Port { return w.port(clusterWide) })
	}
	return r
}

func (w *world) networkPolicy() *model.Policy {
	ns := pick(w, namespaces...)
	p := &model.Policy{Kind: model.KindNetworkPolicy, Key: model.Key{Namespace: ns, Name: pick(w, "p", "q")}, Tier: model.TierNetworkPolicy, Audit: w.oneIn(6), Subject: *w.pods(ns)}
	peer := func() model.Peer {
		if w.oneIn(3) {
			return model.Peer{Block: w.block()}
		}
		return model.Peer{Pods: w.pods(pick(w, ns, ""))}
	}
	for direction := range p.Sides {
		if !w.oneIn(4) {
			p.Sides[direction] = model.Side{Isolates: true, Rules: several(w, 0, 3, func() model.Rule { return w.rule(false, peer) })}
		}
	}
	return p
}

func (w *world) clusterPolicy() *model.Policy {
	p := &model.Policy{
		Kind: model.KindClusterPolicy,
		Key:  model.Key{Name: pick(w, "p", "q", "r", "s")}, Tier: pick(w, model.TierAdmin, model.TierBaseline),
		Priority: pick[int32](w, 0, 1, 2), Audit: w.oneIn(6), Subject: *w.pods(""),
	}
	for direction := range p.Sides {
		p.Sides[direction].Rules = several(w, 0, 3, func() model.Rule {
			action := pick(w, model.Accept, model.Deny, model.Pass)
			r := w.rule(true, func() model.Peer {
				switch kind := pick(w, "domain", "pods", "networks", "nodes"); {
				case kind == "pods" || model.Direction(direction) == model.Ingress:
					return model.Peer{Pods: w.pods("")}
				case kind == "nodes":
					return model.Peer{Nodes: w.selector()}
				case kind == "domain" && action == model.Accept:
					return model.Peer{Domain: pick(w, domains...)}
				default:
					return model.Peer{Block: &model.Block{Net: w.block().Net}}
				}
			})
			r.Action = action
			return r
		})
	}
	return p
}
