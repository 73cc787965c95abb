package analyze

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/internal/must"
)

// world makes small random clusters whose names, ports and networks often collide.
type world struct{ *rand.Rand }

func newWorld(seed int) world { return world{rand.New(rand.NewPCG(uint64(seed), 0))} }

func oneOf[T any](w world, choices ...T) T { return choices[w.IntN(len(choices))] }

var (
	worldNamespaces = []string{"a", "b"}
	worldPorts      = []uint16{1, 53, 80, 81, 65535}
	worldOutside    = []string{"10.0.0.200", "10.9.0.1", "192.0.2.9", "8.8.8.8", "fd00::ffff", "2001:db8::1"}
	// worldNames has a name under each domain pattern that no narrower one matches.
	worldNames = map[string]string{"a.example.com": "a.example.com", "*.example.com": "x.y.example.com", "*.com": "other.com"}
)

type probe struct {
	protocol model.Protocol
	port     uint16
}

// probes has a port from every range that the world's rules can tell apart.
func probes() []probe {
	all := []probe{{model.ICMP, 0}, {47, 0}}
	for _, protocol := range portProtocols {
		for _, port := range []uint16{1, 2, 53, 54, 80, 81, 82, 65535} {
			all = append(all, probe{protocol, port})
		}
	}
	return all
}

func (w world) selector() labels.Selector {
	return must.Get(labels.Parse(oneOf(w, "", "", "app=x", "app=y", "app in (x,y)", "app!=x", "tier", "!tier", "app=x,tier=1")))
}

func (w world) labels() labels.Set {
	set := labels.Set{"app": oneOf(w, "x", "y", "z"), "unselected": fmt.Sprint(w.Int())}
	if w.IntN(2) == 0 {
		set["tier"] = oneOf(w, "1", "2")
	}
	return set
}

func (w world) peer(p *model.Policy, dir model.Direction) model.Peer {
	switch kind := w.IntN(8); {
	case kind < 2:
		nets := oneOf(w, []string{"0.0.0.0/0"}, []string{"0.0.0.0/0", "10.0.0.0/8"}, []string{"10.0.0.0/8", "10.0.0.0/30"},
			[]string{"10.0.0.0/24"}, []string{"10.0.0.1/32"}, []string{"192.0.2.0/24"}, []string{"::/0"}, []string{"fd00::/64"})
		block := &model.Block{Net: netip.MustParsePrefix(nets[0])}
		for _, hole := range nets[1:] {
			block.Except = append(block.Except, netip.MustParsePrefix(hole))
		}
		return model.Peer{Block: block}
	case kind == 2 && p.Namespace == "" && dir == model.Egress:
		return model.Peer{Nodes: w.selector()}
	case kind == 3 && p.Namespace == "" && dir == model.Egress:
		return model.Peer{Domain: oneOf(w, "a.example.com", "*.example.com", "*.com")}
	default:
		return model.Peer{Pods: &model.PodSelector{Namespace: oneOf(w, "", p.Namespace), Namespaces: w.selector(), Pods: w.selector()}}
	}
}

func (w world) rule(p *model.Policy, dir model.Direction) model.Rule {
	rule := model.Rule{Action: model.Accept, AnyPeer: w.IntN(5) == 0, AnyPort: w.IntN(4) == 0}
	if p.Namespace == "" {
		rule.Action = oneOf(w, model.Accept, model.Deny, model.Pass)
	}
	for n := 1 + w.IntN(2); n > 0 && !rule.AnyPeer; n-- {
		rule.Peers = append(rule.Peers, w.peer(p, dir))
	}
	for n := 1 + w.IntN(2); n > 0 && !rule.AnyPort; n-- {
		a, b, protocol := oneOf(w, worldPorts...), oneOf(w, worldPorts...), oneOf(w, portProtocols[:]...)
		rule.Ports = append(rule.Ports, oneOf(w,
			model.Port{Protocol: protocol, First: a, Last: a}, model.Port{Protocol: protocol, First: min(a, b), Last: max(a, b)},
			model.Port{Protocol: protocol, Last: 65535}, model.Port{Protocol: oneOf(w, 0, protocol), Name: "http"}))
	}
	return rule
}

func (w world) policies(n int) map[model.ObjectID]*model.Policy {
	all := map[model.ObjectID]*model.Policy{}
	for range n {
		p := &model.Policy{Kind: model.KindNetworkPolicy, Key: model.Key{Namespace: oneOf(w, "", "a", "b"), Name: fmt.Sprint("p", w.IntN(4))}, Tier: model.TierNetworkPolicy, Audit: w.IntN(5) == 0}
		p.Subject = model.PodSelector{Namespace: p.Namespace, Namespaces: w.selector(), Pods: w.selector()}
		if p.Namespace == "" {
			p.Kind, p.Tier, p.Priority = model.KindClusterPolicy, oneOf(w, model.TierAdmin, model.TierBaseline), w.Int32N(3)
		}
		for _, dir := range directions {
			p.Sides[dir].Isolates = p.Namespace != "" && w.IntN(3) > 0
			for n := w.IntN(4); n > 0 && (p.Namespace == "" || p.Sides[dir].Isolates); n-- {
				p.Sides[dir].Rules = append(p.Sides[dir].Rules, w.rule(p, dir))
			}
		}
		all[p.ObjectID()] = p
	}
	return all
}

func (w world) state() *model.State {
	u := model.Update{Pods: map[model.Key]*model.Pod{}, Namespaces: map[string]*model.Namespace{}, Nodes: map[string]*model.Node{}, Policies: w.policies(6)}
	for i, name := range worldNamespaces {
		u.Namespaces[name] = &model.Namespace{Name: name, Labels: model.LabelsOf(labels.Merge(w.labels(), labels.Set{"kubernetes.io/metadata.name": name}))}
		u.Nodes[name] = &model.Node{Name: name, Labels: model.LabelsOf(w.labels()), Addrs: []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, byte(i)})}}
	}
	dualStack, host := w.IntN(3) == 0, 0
	for n := range 3 {
		template := model.Pod{Key: model.Key{Namespace: oneOf(w, worldNamespaces...)}, Workload: fmt.Sprint("Deployment/w", n), Node: "a", Labels: model.LabelsOf(w.labels())}
		for range 1 + w.IntN(3) {
			pod := template
			host++
			pod.Name, pod.Claims = fmt.Sprint("pod", host), []model.Claim{{Addr: netip.AddrFrom4([4]byte{10, 0, 0, byte(host)})}}
			if dualStack {
				pod.Claims = append(pod.Claims, model.Claim{Addr: netip.MustParseAddr(fmt.Sprint("fd00::", host))})
			}
			if w.IntN(4) == 0 {
				pod.Labels = model.LabelsOf(w.labels())
			}
			pod.Ports = []model.NamedPort{{Name: "http", Protocol: model.TCP, Port: oneOf[uint16](w, 80, 80, 80, 81)}}
			u.Pods[pod.Key] = &pod
		}
	}
	s := model.NewState()
	s.Apply(u)
	return s
}

// location is a real address, and the name that led to it, as a part of an end.
type location struct {
	end     string
	addr    netip.Addr
	domains []string
}

// locations places every pod and node and some external addresses in the ends that claim them.
func locations(s *model.State, ends []*End) []location {
	var all []location
	for addr := range s.Addrs() {
		if pod := s.Owner(addr).Pod; pod != nil {
			all = append(all, location{end: withoutKind(workloadKey(pod)).String(), addr: addr})
		} else {
			all = append(all, location{end: "nodes", addr: addr})
		}
	}
	for _, end := range ends {
		for _, text := range worldOutside {
			addr := netip.MustParseAddr(text)
			holds := func(net netip.Prefix) bool { return net.Contains(addr) }
			if end.Kind == KindNetwork && holds(netip.MustParsePrefix(end.Name)) && !slices.ContainsFunc(end.Except, holds) {
				all = append(all, location{end: end.Name, addr: addr})
			}
			if end.Kind == KindDomain && (text == "8.8.8.8" || text == "2001:db8::1") {
				all = append(all, location{end.Name, addr, []string{worldNames[end.Name]}})
			}
		}
	}
	return all
}

// eachConnection calls f with the pairs of locations that policy applies to. A
// pod is also paired with itself, as a future replica, if it is its workload's only one.
func eachConnection(s *model.State, ends []*End, f func(from, to location)) {
	all, groups := locations(s, ends), podsByWorkload(s)
	for _, from := range all {
		for _, to := range all {
			sender, receiver := s.Owner(from.addr).Pod, s.Owner(to.addr).Pod
			if from.addr.Is6() == to.addr.Is6() && from.domains == nil && (sender != nil || receiver != nil) &&
				(sender != receiver || len(groups[workloadKey(sender)]) == 1) {
				f(from, to)
			}
		}
	}
}

func evaluate(s *model.State, from, to location, p probe, afterAudit bool) bool {
	q := policy.Query{From: s.Owner(from.addr), To: s.Owner(to.addr), Domains: to.domains, Protocol: p.protocol, Port: p.port, Forwarded: true}
	if from.addr == to.addr {
		sibling := *q.From.Pod
		sibling.Name = "sibling"
		q.From.Pod = &sibling
	}
	result := policy.Evaluate(s, q)
	return afterAudit && result.Audited.Allowed() || !afterAudit && result.Enforced.Allowed()
}
