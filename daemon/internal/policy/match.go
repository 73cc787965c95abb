package policy

import (
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Resolved returns the names by which from may open connections to to, for Query.Domains.
func Resolved(s *model.State, from, to model.Party) []string {
	if from.Pod == nil {
		return nil
	}
	if names := s.Resolved(model.Resolution{Pod: from.Pod.ID(), Addr: to.Addr}); names != nil {
		return names.Fresh
	}
	return nil
}

// PeersMatch reports whether one of rule's peers is the other end of q.
func PeersMatch(s *model.State, q Query, dir model.Direction, rule *model.Rule) bool {
	_, peer := q.Ends(dir)
	if slices.ContainsFunc(rule.AlsoDenies(), func(net netip.Prefix) bool { return net.Contains(peer.Addr) }) {
		return true
	}
	return rule.AnyPeer || slices.ContainsFunc(rule.Peers, func(p model.Peer) bool { return peerMatches(s, q, dir, rule, p) })
}

func peerMatches(s *model.State, q Query, dir model.Direction, rule *model.Rule, p model.Peer) bool {
	subject, peer := q.Ends(dir)
	switch {
	case p.Pods != nil:
		return peer.Pod != nil && p.Pods.Matches(s.Namespace(peer.Pod.Namespace), peer.Pod)
	case p.Block != nil && !peer.Addr.IsValid():
		// A pod in a file may have no address yet. Only a whole family is sure to hold it.
		return IsWholeFamily(p) && p.Block.Net.Addr().Is6() == subject.Addr.Is6()
	case p.Block != nil:
		return p.Block.Net.Contains(peer.Addr) && !exceptionFor(p.Block, peer.Addr).IsValid()
	case p.Nodes != nil:
		return peer.IsNode(p.Nodes, rule.Action == model.Deny)
	case p.Service != nil && dir == model.Egress:
		return s.ServiceProblem(rule, *p.Service) == "" && reachesBackend(s, q, s.Service(*p.Service))
	case p.Domain != "" && dir == model.Egress:
		return slices.ContainsFunc(q.Domains, func(name string) bool { return p.MatchesDomain(model.CanonicalName(name)) })
	default:
		return false
	}
}

// reachesBackend reports whether q is to a backend of svc, on one of its target ports if it has any.
func reachesBackend(s *model.State, q Query, svc *model.Service) bool {
	onPort := func(target func(model.ServicePort) (uint16, bool)) bool {
		return len(svc.Ports) == 0 || slices.ContainsFunc(svc.Ports, func(p model.ServicePort) bool {
			port, ok := target(p)
			return ok && p.Protocol == q.Protocol && port == q.Port
		})
	}
	if len(svc.Selector) == 0 {
		return slices.ContainsFunc(svc.Slices, func(slice *model.EndpointSlice) bool {
			return slices.ContainsFunc(slice.Endpoints, func(e model.Endpoint) bool { return e.Addr == q.To.Addr }) &&
				onPort(func(p model.ServicePort) (uint16, bool) { return p.In(slice) })
		})
	}
	serves := func(pod *model.Pod) bool {
		return pod.Namespace == svc.Namespace && labels.SelectorFromValidatedSet(svc.Selector).Matches(&pod.Labels) &&
			onPort(func(p model.ServicePort) (uint16, bool) { return p.On(pod) })
	}
	onHost := func(pod *model.Pod) bool {
		return pod.HostNetwork && slices.ContainsFunc(pod.Claims, func(c model.Claim) bool { return c.Addr == q.To.Addr }) && serves(pod)
	}
	return q.To.Pod != nil && serves(q.To.Pod) || s.PodsWhere(svc.Namespace, onHost) != nil
}

// exceptionFor returns the exception of b that holds addr, or the zero prefix.
func exceptionFor(b *model.Block, addr netip.Addr) netip.Prefix {
	for _, except := range b.Except {
		if except.Contains(addr) {
			return except
		}
	}
	return netip.Prefix{}
}

// HasPorts reports whether a rule can name ports of the protocol.
func HasPorts(p model.Protocol) bool {
	return p == model.TCP || p == model.UDP || p == model.SCTP
}

// PortsMatch reports whether rule covers q's protocol and port.
func PortsMatch(q Query, rule *model.Rule) bool {
	if rule.AnyPort {
		return true
	}
	matches := func(p model.Port) bool { return portMatches(q, p) }
	return HasPorts(q.Protocol) && slices.ContainsFunc(rule.Ports, matches) && (rule.Within == nil || slices.ContainsFunc(rule.Within, matches))
}

func portMatches(q Query, p model.Port) bool {
	if p.Name == "" {
		return p.Protocol == q.Protocol && p.First <= q.Port && q.Port <= p.Last
	}
	if q.To.Pod == nil || p.Protocol != 0 && p.Protocol != q.Protocol {
		return false
	}
	return slices.Contains(q.To.Pod.Ports, model.NamedPort{Name: p.Name, Protocol: q.Protocol, Port: q.Port})
}
