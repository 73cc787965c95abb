package wire

import (
	"cmp"
	"net/netip"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"
	"k8s.io/apimachinery/pkg/labels"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// Model describes all of s. State reverses it.
func Model(s *model.State) *adminv1.Model {
	m := &adminv1.Model{AuditAll: s.AuditAll, AllServices: s.AllServices, Services: Services(s.Services())}
	for ns := range s.Namespaces() {
		m.Namespaces = append(m.Namespaces, &adminv1.Namespace{Name: ns.Name, Labels: ns.Labels.Set()})
	}
	for node := range s.Nodes() {
		m.Nodes = append(m.Nodes, encodeNode(node))
	}
	for pod := range s.Pods() {
		m.Pods = append(m.Pods, encodePod(pod))
	}
	for p := range s.Policies() {
		m.Policies = append(m.Policies, encodePolicy(p))
	}
	for id, sandbox := range s.Sandboxes() {
		m.Sandboxes = append(m.Sandboxes, &adminv1.Sandbox{
			Id: id, Pod: encodePod(sandbox.Pod), Addresses: Addrs(sandbox.Addrs), Since: timestamppb.New(sandbox.Since),
			Resolved: encodeResolved(s, sandbox.Pod.ID()),
		})
	}
	slices.SortFunc(m.Namespaces, func(a, b *adminv1.Namespace) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(m.Nodes, func(a, b *adminv1.Node) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(m.Pods, ByName)
	slices.SortFunc(m.Policies, func(a, b *adminv1.Policy) int { return cmp.Or(ByName(a, b), cmp.Compare(a.Kind, b.Kind)) })
	slices.SortFunc(m.Sandboxes, func(a, b *adminv1.Sandbox) int { return cmp.Or(ByName(a.Pod, b.Pod), cmp.Compare(a.Id, b.Id)) })
	return m
}

type named interface {
	GetNamespace() string
	GetName() string
}

// ByName orders messages by namespace, then name.
func ByName[M named](a, b M) int {
	return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
}

func encodeNode(node *model.Node) *adminv1.Node {
	return &adminv1.Node{
		Name: node.Name, Labels: node.Labels.Set(), Addresses: Addrs(node.Addrs), PodCidrs: each(node.PodCIDRs, netip.Prefix.String),
		TunnelAddresses: Addrs(node.Tunnels), ReportedAddresses: Addrs(node.Reported), LocalAddresses: Addrs(node.Local),
	}
}

func encodePod(p *model.Pod) *adminv1.Pod {
	return &adminv1.Pod{
		Namespace: p.Namespace, Name: p.Name, Uid: p.UID, Labels: p.Labels.Set(), Node: p.Node,
		Workload: p.Workload, HostNetwork: p.HostNetwork, Terminating: p.Terminating, Finished: p.Finished,
		Ports: each(p.Ports, encodeNamedPort), HostPorts: each(p.Extras().HostPorts, encodeHostPort),
		Claims: each(p.Claims, func(c model.Claim) *adminv1.Claim {
			return &adminv1.Claim{Address: c.Addr.String(), Since: timestamppb.New(c.Since.Time()), Unconfirmed: c.Unconfirmed}
		}),
	}
}

func encodeHostPort(p model.HostPort) *adminv1.HostPort {
	m := &adminv1.HostPort{Protocol: uint32(p.Protocol), Port: uint32(p.Port), ContainerPort: uint32(p.ContainerPort)}
	if p.Addr.IsValid() {
		m.Address = p.Addr.String()
	}
	return m
}

func encodeResolved(s *model.State, pod model.PodID) []*adminv1.Resolution {
	return each(slices.SortedFunc(s.ResolvedBy(pod), netip.Addr.Compare), func(addr netip.Addr) *adminv1.Resolution {
		names := s.Resolved(model.Resolution{Pod: pod, Addr: addr})
		return &adminv1.Resolution{Address: addr.String(), Fresh: names.Fresh, Expired: names.Expired}
	})
}

func encodePolicy(p *model.Policy) *adminv1.Policy {
	side := func(dir model.Direction) *adminv1.Rules {
		return &adminv1.Rules{Isolates: p.Sides[dir].Isolates, Rules: each(p.Sides[dir].Rules, encodeRule)}
	}
	return &adminv1.Policy{
		Kind: p.Kind, Namespace: p.Namespace, Name: p.Name, Uid: p.UID, Tier: p.Tier.String(), Priority: p.Priority, Audit: p.Audit,
		Subject: encodePodSelector(&p.Subject), Ingress: side(model.Ingress), Egress: side(model.Egress),
	}
}

func encodeRule(r model.Rule) *adminv1.Rule {
	return &adminv1.Rule{
		Name: r.Name, Action: r.Action.String(), AnyPeer: r.AnyPeer, AnyPort: r.AnyPort, Peers: each(r.Peers, encodePeer),
		Ports: each(r.Ports, func(p model.Port) *adminv1.Port {
			return &adminv1.Port{Protocol: uint32(p.Protocol), First: uint32(p.First), Last: uint32(p.Last), Name: p.Name}
		}),
	}
}

func encodePeer(p model.Peer) *adminv1.Peer {
	switch {
	case p.Pods != nil:
		return &adminv1.Peer{Kind: &adminv1.Peer_Pods{Pods: encodePodSelector(p.Pods)}}
	case p.Block != nil:
		block := &adminv1.Block{Network: p.Block.Net.String(), Except: each(p.Block.Except, netip.Prefix.String)}
		return &adminv1.Peer{Kind: &adminv1.Peer_Block{Block: block}}
	case p.Nodes != nil:
		return &adminv1.Peer{Kind: &adminv1.Peer_Nodes{Nodes: encodeSelector(p.Nodes)}}
	case p.Service != nil:
		return &adminv1.Peer{Kind: &adminv1.Peer_Service{Service: &adminv1.ServiceRef{Namespace: p.Service.Namespace, Name: p.Service.Name}}}
	default:
		return &adminv1.Peer{Kind: &adminv1.Peer_Domain{Domain: p.Domain}}
	}
}

func encodePodSelector(s *model.PodSelector) *adminv1.PodSelector {
	return &adminv1.PodSelector{Namespace: s.Namespace, Namespaces: encodeSelector(s.Namespaces), Pods: encodeSelector(s.Pods)}
}

func encodeSelector(s labels.Selector) *adminv1.Selector {
	if s == nil {
		return nil
	}
	requirements, selectable := s.Requirements()
	return &adminv1.Selector{
		Nothing: !selectable,
		Requirements: each(requirements, func(r labels.Requirement) *adminv1.Requirement {
			return &adminv1.Requirement{Key: r.Key(), Operator: string(r.Operator()), Values: r.ValuesUnsorted()}
		}),
	}
}
