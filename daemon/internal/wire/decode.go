package wire

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// State rebuilds the state that m describes.
func State(m *adminv1.Model) (*model.State, error) {
	var d decoder
	u := model.NewUpdate()
	for _, ns := range m.GetNamespaces() {
		u.Namespaces[ns.Name] = &model.Namespace{Name: ns.Name, Labels: model.LabelsOf(ns.Labels)}
	}
	for _, node := range m.GetNodes() {
		u.Nodes[node.Name] = d.node(node)
	}
	for _, pod := range each(m.GetPods(), d.pod) {
		u.Pods[pod.Key] = pod
	}
	for _, p := range each(m.GetPolicies(), d.policy) {
		u.Policies[p.ObjectID()] = p
	}
	s := model.NewState()
	s.AuditAll = m.GetAuditAll()
	s.Apply(u)
	for _, sandbox := range m.GetSandboxes() {
		pod := d.pod(sandbox.Pod)
		if listed := s.Pod(pod.Key); pod.Same(listed) {
			pod = listed
		}
		s.SetSandbox(sandbox.Id, &model.Sandbox{Pod: pod, Addrs: each(sandbox.Addresses, d.addr), Since: sandbox.Since.AsTime()})
		for _, r := range sandbox.Resolved {
			s.SetResolved(model.Resolution{Pod: pod.ID(), Addr: d.addr(r.Address)}, &model.Names{Fresh: r.Fresh, Expired: r.Expired})
		}
	}
	d.note(SetServices(s, m.GetServices()))
	s.AllServices = m.GetAllServices()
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

func (d *decoder) node(m *adminv1.Node) *model.Node {
	return &model.Node{
		Name: m.Name, Labels: model.LabelsOf(m.Labels), Addrs: each(m.Addresses, d.addr), PodCIDRs: each(m.PodCidrs, d.prefix),
		Tunnels: each(m.TunnelAddresses, d.addr), Reported: each(m.ReportedAddresses, d.addr), Local: each(m.LocalAddresses, d.addr),
	}
}

func (d *decoder) pod(p *adminv1.Pod) *model.Pod {
	pod := &model.Pod{
		Key: model.Key{Namespace: p.GetNamespace(), Name: p.GetName()}, UID: p.GetUid(), Labels: model.LabelsOf(p.GetLabels()), Node: p.GetNode(),
		Workload: p.GetWorkload(), HostNetwork: p.GetHostNetwork(), Terminating: p.GetTerminating(), Finished: p.GetFinished(),
		Ports: each(p.GetPorts(), decodeNamedPort),
		Claims: each(p.GetClaims(), func(c *adminv1.Claim) model.Claim {
			return model.Claim{Addr: d.addr(c.Address), Since: model.SecondOf(c.Since.AsTime()), Unconfirmed: c.Unconfirmed}
		}),
	}
	pod.SetExtras(model.Extras{HostPorts: each(p.GetHostPorts(), d.hostPort)})
	return pod
}

func (d *decoder) hostPort(m *adminv1.HostPort) model.HostPort {
	socket := model.NodeSocket{Protocol: model.Protocol(m.Protocol), Port: uint16(m.Port)}
	if m.Address != "" {
		socket.Addr = d.addr(m.Address)
	}
	return model.HostPort{NodeSocket: socket, ContainerPort: uint16(m.ContainerPort)}
}

func (d *decoder) policy(p *adminv1.Policy) *model.Policy {
	side := func(r *adminv1.Rules) model.Side {
		return model.Side{Isolates: r.GetIsolates(), Rules: each(r.GetRules(), d.rule)}
	}
	kind := cmp.Or(p.Kind, model.KindNetworkPolicy)
	if p.Kind == "" && p.Namespace == "" {
		kind = model.KindClusterPolicy
	}
	return &model.Policy{
		Kind: kind, Key: model.Key{Namespace: p.Namespace, Name: p.Name}, UID: p.Uid,
		Tier:     oneOf(d, p.Tier, model.TierAdmin, model.TierNetworkPolicy, model.TierBaseline),
		Priority: p.Priority, Audit: p.Audit, Subject: *d.podSelector(p.Subject),
		Sides: [2]model.Side{model.Ingress: side(p.Ingress), model.Egress: side(p.Egress)},
	}
}

func (d *decoder) rule(r *adminv1.Rule) model.Rule {
	return model.Rule{
		Name: r.Name, Action: oneOf(d, r.Action, model.Deny, model.Accept, model.Pass),
		AnyPeer: r.AnyPeer, AnyPort: r.AnyPort, Peers: each(r.Peers, d.peer),
		Ports: each(r.Ports, func(p *adminv1.Port) model.Port {
			return model.Port{Protocol: model.Protocol(p.Protocol), First: uint16(p.First), Last: uint16(p.Last), Name: p.Name}
		}),
	}
}

func (d *decoder) peer(p *adminv1.Peer) model.Peer {
	switch kind := p.Kind.(type) {
	case *adminv1.Peer_Pods:
		return model.Peer{Pods: d.podSelector(kind.Pods)}
	case *adminv1.Peer_Block:
		return model.Peer{Block: &model.Block{Net: d.prefix(kind.Block.Network), Except: each(kind.Block.Except, d.prefix)}}
	case *adminv1.Peer_Nodes:
		return model.Peer{Nodes: d.selector(kind.Nodes)}
	case *adminv1.Peer_Domain:
		return model.Peer{Domain: kind.Domain}
	case *adminv1.Peer_Service:
		return model.Peer{Service: &model.Key{Namespace: kind.Service.GetNamespace(), Name: kind.Service.GetName()}}
	default:
		d.note(fmt.Errorf("a peer is of a kind that this release does not know"))
		return model.Peer{}
	}
}

func (d *decoder) podSelector(s *adminv1.PodSelector) *model.PodSelector {
	return &model.PodSelector{Namespace: s.GetNamespace(), Namespaces: d.selector(s.GetNamespaces()), Pods: d.selector(s.GetPods())}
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
