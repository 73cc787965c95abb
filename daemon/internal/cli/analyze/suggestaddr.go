package analyze

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

var apiServiceKey = model.Key{Namespace: metav1.NamespaceDefault, Name: "kubernetes"}

// addressFacts tell what is behind an address that a record gives no pod's name.
// A node calls a pod external until it has heard of it, and again once it has gone.
type addressFacts struct {
	// holders are the pods that any record shows at each address, and when.
	holders map[netip.Addr]map[*party]evidence
	// podCIDRs are the nodes'. podSubnets surround the pods' addresses that are in none of those.
	podCIDRs, podSubnets prefixSet
	dialled              map[netip.AddrPort]netip.AddrPort

	apiService   *model.Service
	apiEndpoints []netip.AddrPort
	apiServer    *target

	byAddr map[netip.Addr]*target
	// unknownPods are the addresses whose connections were left out.
	unknownPods map[netip.Addr]bool
}

// prefixSet holds networks by their length.
type prefixSet map[int]map[netip.Prefix]bool

func (s prefixSet) add(p netip.Prefix) {
	if s[p.Bits()] == nil {
		s[p.Bits()] = map[netip.Prefix]bool{}
	}
	s[p.Bits()][p.Masked()] = true
}

func (s prefixSet) contains(addr netip.Addr) bool {
	for bits, nets := range s {
		if p, err := addr.Prefix(bits); err == nil && nets[p] {
			return true
		}
	}
	return false
}

func newAddressFacts(s *model.State, r *Recording) addressFacts {
	f := addressFacts{
		holders: map[netip.Addr]map[*party]evidence{}, podCIDRs: prefixSet{}, podSubnets: prefixSet{}, dialled: r.dialled,
		apiService: s.Service(apiServiceKey),
		apiServer:  &target{about: "the API server"}, byAddr: map[netip.Addr]*target{}, unknownPods: map[netip.Addr]bool{},
	}
	for sockets, c := range r.all() {
		for _, side := range c {
			f.addHolder(sockets.from.Addr(), side.from, side.seen)
			f.addHolder(sockets.to.Addr(), side.to, side.seen)
		}
	}
	for node := range s.Nodes() {
		for _, cidr := range node.PodCIDRs {
			f.podCIDRs.add(cidr)
		}
	}
	for _, addr := range slices.AppendSeq(slices.Collect(s.Addrs()), maps.Keys(f.holders)) {
		if (f.holders[addr] != nil || s.Owner(addr).Pod != nil) && !f.podCIDRs.contains(addr) {
			f.podSubnets.add(model.UsualPodRange(addr))
		}
	}
	if f.apiService != nil {
		for _, port := range f.apiService.Ports {
			for _, backend := range s.Backends(f.apiService, port) {
				if backend.Pod == nil && backend.Addr.IsValid() {
					f.apiEndpoints = append(f.apiEndpoints, netip.AddrPortFrom(backend.Addr, backend.Port))
				}
			}
		}
	}
	return f
}

func (f *addressFacts) addHolder(addr netip.Addr, p *party, seen evidence) {
	if !p.named() {
		return
	}
	if f.holders[addr] == nil {
		f.holders[addr] = map[*party]evidence{}
	}
	held := f.holders[addr][p]
	held.add(seen)
	f.holders[addr][p] = held
}

// identify returns the pod that had an address when a connection was seen, if
// one workload can have had it then. Otherwise it returns p.
func (g *suggester) identify(p *party, addr netip.Addr, seen evidence) *party {
	// A node hears of a pod well within this time, and an address is seldom reused so soon.
	const slack = int64(10 * time.Second)
	if p.named() {
		return p
	}
	var candidates []*party
	for holder, held := range g.holders[addr] {
		if seen.last == 0 || held.first-slack <= seen.last && seen.first <= held.last+slack {
			candidates = append(candidates, holder)
		}
	}
	if pod := g.state.Owner(addr).Pod; pod != nil {
		since := func(c model.Claim) bool { return c.Addr == addr && c.Since.Time().After(time.Unix(0, seen.first)) }
		if seen.last == 0 || !slices.ContainsFunc(pod.Claims, since) {
			candidates = append(candidates, &party{kind: adminv1.KindPod, namespace: pod.Namespace, pod: pod.Name, workload: pod.Workload})
		}
	}
	if len(candidates) == 0 || slices.ContainsFunc(candidates, func(c *party) bool { return c.workloadKey() != candidates[0].workloadKey() }) {
		return p
	}
	return candidates[0]
}

// address returns nil for an address that is or was a pod's: the next pod to get it would inherit the rule.
func (g *suggester) address(p *party, addr netip.Addr) *target {
	owner := g.state.Owner(addr)
	onNode := p.kind == adminv1.KindNode || owner.Node != nil
	if p.kind == adminv1.KindPod || owner.Pod != nil || !onNode && (g.holders[addr] != nil || g.podCIDRs.contains(addr)) {
		g.unknownPods[addr] = true
		return nil
	}
	t := g.byAddr[addr]
	if t == nil {
		t = &target{addrs: []netip.Addr{addr}, about: addr.String()}
		g.byAddr[addr] = t
		if svc := g.state.ServiceAt(addr); svc != nil {
			t.about += fmt.Sprintf(" (Service %s, not translated)", svc.Key)
		}
	}
	if onNode && !t.onNode {
		node := p.node
		if owner.Node != nil {
			node = owner.Node.Name
		}
		if slices.ContainsFunc(g.apiEndpoints, func(e netip.AddrPort) bool { return e.Addr() == addr }) {
			node += ", which runs the API server"
		}
		t.onNode, t.about = true, fmt.Sprintf("%s (node %s)", addr, node)
	}
	return t
}

// isAPIServer reports whether a connection went to the API server. If the
// cluster's Services are unknown, it goes by the first address of their range.
func (f *addressFacts) isAPIServer(s sockets) bool {
	service, translated := f.dialled[s.to]
	switch {
	case s.protocol != model.TCP:
		return false
	case slices.Contains(f.apiEndpoints, s.to):
		return true
	case f.apiService != nil && len(f.apiService.ClusterIPs) > 0:
		return f.apiService.HasAddr(service.Addr())
	default:
		return translated && service.Port() == 443 && service.Addr().As16()[15] == 1
	}
}

// apiServerAt has all the API server's addresses, since kube-proxy may choose another next time.
func (f *addressFacts) apiServerAt(addr netip.Addr) *target {
	t := f.apiServer
	t.addrs = appendNew(t.addrs, addr)
	for _, endpoint := range f.apiEndpoints {
		t.addrs = appendNew(t.addrs, endpoint.Addr())
	}
	slices.SortFunc(t.addrs, netip.Addr.Compare)
	return t
}

func (g *suggester) reportAddresses() {
	if len(g.unknownPods) > 0 {
		g.warn("connections of %s are left out: a pod had the address, and the records do not say which", someAddrs(slices.Collect(maps.Keys(g.unknownPods))))
	}
	nearPods := slices.DeleteFunc(slices.Collect(maps.Keys(g.byAddr)), func(addr netip.Addr) bool {
		return g.byAddr[addr].onNode || !g.podSubnets.contains(addr) || slices.Contains(g.apiServer.addrs, addr)
	})
	if len(nearPods) > 0 {
		g.warn("the rules for %s may be for pods that are gone: pods have addresses in the same subnet, and no node's podCIDR covers it", someAddrs(nearPods))
	}
	switch api := g.apiServer.addrs; {
	case len(api) == 0:
	case len(g.apiEndpoints) == 0:
		g.note("the API server seems to be at %s; allow all the addresses that `kubectl get endpointslice kubernetes -n default` lists", someAddrs(api))
	default:
		g.note("the API server is allowed by its present addresses, which may change: %s", someAddrs(api))
	}
}

func someAddrs(addrs []netip.Addr) string {
	var names []string
	for _, addr := range slices.SortedFunc(slices.Values(addrs), netip.Addr.Compare) {
		names = append(names, addr.String())
	}
	return some(names)
}

// checkNodePorts warns if t admits nodes' addresses to which the clients of a NodePort may have been masqueraded.
func (g *suggester) checkNodePorts(t *target) {
	byService := map[string][]string{}
	for _, peer := range t.peers(model.Ingress) {
		if peer.onNode {
			if service := g.exposedBy(t, t.needs[model.Ingress][peer].ports()); service != "" || !g.state.AllServices {
				byService[service] = append(byService[service], peer.about)
			}
		}
	}
	for service, nodes := range byService {
		clients := "which stands for the clients of the NodePort or load balancer of Service " + service
		if service == "" {
			clients = "which may stand for the clients of a NodePort or load balancer"
		}
		g.warn("%s admits %s, %s: any client passes through such a node, and none through another; externalTrafficPolicy: Local keeps their addresses", t, some(nodes), clients)
	}
}

// exposedBy names the Services that masquerade external clients to some ports of t.
func (g *suggester) exposedBy(t *target, ports Ports) string {
	var names []string
	for svc := range g.state.Services() {
		if svc.Namespace != t.namespace || svc.ExternalLocal {
			continue
		}
		for _, port := range svc.Ports {
			leads := func(b model.Backend) bool {
				return b.Pod != nil && slices.Contains(t.workloads, cronJobOf(workloadKey(b.Pod))) && ports.Contains(port.Protocol, b.Port)
			}
			if (port.NodePort != 0 || len(svc.ExternalIPs) > 0) && slices.ContainsFunc(g.state.Backends(svc, port), leads) {
				names = appendNew(names, svc.String())
			}
		}
	}
	slices.Sort(names)
	return strings.Join(names, " and ")
}
