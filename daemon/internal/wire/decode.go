package wire

import (
	"fmt"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// State rebuilds the state that m describes.
func State(m *adminv1.Model) (*cluster.State, error) {
	var d decoder
	u := cluster.Update{
		Pods: map[cluster.Key]*cluster.Pod{}, Namespaces: map[string]*cluster.Namespace{},
		Nodes: map[string]*cluster.Node{}, Policies: map[cluster.Key]*cluster.Policy{},
	}
	for _, ns := range m.GetNamespaces() {
		u.Namespaces[ns.Name] = &cluster.Namespace{Name: ns.Name, Labels: ns.Labels}
	}
	for _, node := range m.GetNodes() {
		u.Nodes[node.Name] = &cluster.Node{Name: node.Name, Labels: node.Labels, Addrs: each(node.Addresses, d.addr), PodCIDRs: each(node.PodCidrs, d.prefix)}
	}
	for _, pod := range each(m.GetPods(), d.pod) {
		u.Pods[pod.Key] = pod
	}
	for _, p := range each(m.GetPolicies(), d.policy) {
		u.Policies[p.Key] = p
	}
	s := cluster.NewState()
	s.AuditAll = m.GetAuditAll()
	s.Apply(u)
	for _, sandbox := range m.GetSandboxes() {
		pod := d.pod(sandbox.Pod)
		if listed := s.Pod(pod.Key); pod.Same(listed) {
			pod = listed
		}
		s.SetSandbox(sandbox.Id, &cluster.Sandbox{Pod: pod, Addrs: each(sandbox.Addresses, d.addr), Since: sandbox.Since.AsTime()})
		for _, r := range sandbox.Resolved {
			s.SetResolved(cluster.Resolution{Pod: pod.ID(), Addr: d.addr(r.Address)}, &cluster.Names{Fresh: r.Fresh, Expired: r.Expired})
		}
	}
	if d.err != nil {
		return nil, fmt.Errorf("read the daemon's model: %w", d.err)
	}
	return s, nil
}

// decoder keeps the first error, so that conversions can nest.
type decoder struct{ err error }

func (d *decoder) note(err error) {
	if d.err == nil {
		d.err = err
	}
}

func (d *decoder) addr(text string) netip.Addr {
	addr, err := netip.ParseAddr(text)
	d.note(err)
	return addr
}

func (d *decoder) prefix(text string) netip.Prefix {
	prefix, err := netip.ParsePrefix(text)
	d.note(err)
	return prefix
}

// oneOf returns the value that is written as word.
func oneOf[T fmt.Stringer](d *decoder, word string, values ...T) T {
	i := slices.IndexFunc(values, func(v T) bool { return v.String() == word })
	if i < 0 {
		d.note(fmt.Errorf("%q is none of %v", word, values))
	}
	return values[max(i, 0)]
}

func (d *decoder) pod(p *adminv1.Pod) *cluster.Pod {
	return &cluster.Pod{
		Key: cluster.Key{Namespace: p.GetNamespace(), Name: p.GetName()}, UID: p.GetUid(), Labels: p.GetLabels(), Node: p.GetNode(),
		Workload: p.GetWorkload(), HostNetwork: p.GetHostNetwork(), Terminating: p.GetTerminating(),
		Ports: each(p.GetPorts(), func(port *adminv1.NamedPort) cluster.NamedPort {
			return cluster.NamedPort{Name: port.Name, Protocol: cluster.Protocol(port.Protocol), Port: uint16(port.Port)}
		}),
		Claims: each(p.GetClaims(), func(c *adminv1.Claim) cluster.Claim {
			return cluster.Claim{Addr: d.addr(c.Address), Since: c.Since.AsTime(), Unconfirmed: c.Unconfirmed}
		}),
	}
}

func (d *decoder) policy(p *adminv1.Policy) *cluster.Policy {
	side := func(r *adminv1.Rules) cluster.Side {
		return cluster.Side{Isolates: r.GetIsolates(), Rules: each(r.GetRules(), d.rule)}
	}
	return &cluster.Policy{
		Key: cluster.Key{Namespace: p.Namespace, Name: p.Name}, UID: p.Uid,
		Tier:     oneOf(d, p.Tier, cluster.TierAdmin, cluster.TierNetworkPolicy, cluster.TierBaseline),
		Priority: p.Priority, Audit: p.Audit, Subject: *d.podSelector(p.Subject),
		Sides: [2]cluster.Side{cluster.Ingress: side(p.Ingress), cluster.Egress: side(p.Egress)},
	}
}

func (d *decoder) rule(r *adminv1.Rule) cluster.Rule {
	return cluster.Rule{
		Name: r.Name, Action: oneOf(d, r.Action, cluster.Deny, cluster.Accept, cluster.Pass),
		AnyPeer: r.AnyPeer, AnyPort: r.AnyPort, Peers: each(r.Peers, d.peer),
		Ports: each(r.Ports, func(p *adminv1.Port) cluster.Port {
			return cluster.Port{Protocol: cluster.Protocol(p.Protocol), First: uint16(p.First), Last: uint16(p.Last), Name: p.Name}
		}),
	}
}

func (d *decoder) peer(p *adminv1.Peer) cluster.Peer {
	switch kind := p.Kind.(type) {
	case *adminv1.Peer_Pods:
		return cluster.Peer{Pods: d.podSelector(kind.Pods)}
	case *adminv1.Peer_Block:
		return cluster.Peer{Block: &cluster.Block{Net: d.prefix(kind.Block.Network), Except: each(kind.Block.Except, d.prefix)}}
	case *adminv1.Peer_Nodes:
		return cluster.Peer{Nodes: d.selector(kind.Nodes)}
	case *adminv1.Peer_Domain:
		return cluster.Peer{Domain: kind.Domain}
	default:
		d.note(fmt.Errorf("a peer is of a kind that this release does not know"))
		return cluster.Peer{}
	}
}

func (d *decoder) podSelector(s *adminv1.PodSelector) *cluster.PodSelector {
	return &cluster.PodSelector{Namespace: s.GetNamespace(), Namespaces: d.selector(s.GetNamespaces()), Pods: d.selector(s.GetPods())}
}

func (d *decoder) selector(s *adminv1.Selector) labels.Selector {
	if s == nil || s.Nothing {
		return labels.Nothing()
	}
	sel := labels.NewSelector()
	for _, r := range s.Requirements {
		// Old API servers stored values that are invalid today. Such a
		// requirement comes back beside its error, and still matches as written.
		requirement, err := labels.NewRequirement(r.Key, selection.Operator(r.Operator), r.Values)
		if requirement == nil {
			d.note(err)
			continue
		}
		sel = sel.Add(*requirement)
	}
	return sel
}
