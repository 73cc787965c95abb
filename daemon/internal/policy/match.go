package policy

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// PartyOf returns pod as one end of a connection, at addr if that is known.
// A pod on the host's network is its node.
func PartyOf(s *cluster.State, pod *cluster.Pod, addr netip.Addr) cluster.Party {
	if !pod.HostNetwork {
		return cluster.Party{Addr: addr, Pod: pod}
	}
	node := s.Node(pod.Node)
	if node == nil {
		node = &cluster.Node{Name: pod.Node}
	}
	return cluster.Party{Addr: addr, Node: node}
}

// Resolved returns the names by which from may open connections to to, for Query.Domains.
func Resolved(s *cluster.State, from, to cluster.Party) []string {
	if from.Pod == nil {
		return nil
	}
	if names := s.Resolved(cluster.Resolution{Pod: from.Pod.ID(), Addr: to.Addr}); names != nil {
		return names.Fresh
	}
	return nil
}

// PeersMatch reports whether one of rule's peers is the other end of q.
func PeersMatch(s *cluster.State, q Query, dir cluster.Direction, rule *cluster.Rule) bool {
	if _, peer := q.Ends(dir); cluster.LinkLocal.Contains(peer.Addr) && rule.DeniesLinkLocal() {
		return true
	}
	return rule.AnyPeer || slices.ContainsFunc(rule.Peers, func(p cluster.Peer) bool { return peerMatches(s, q, dir, p) })
}

func peerMatches(s *cluster.State, q Query, dir cluster.Direction, p cluster.Peer) bool {
	subject, peer := q.Ends(dir)
	switch {
	case p.Pods != nil:
		return peer.Pod != nil && p.Pods.Matches(s.Namespace(peer.Pod.Namespace), peer.Pod.Labels)
	case p.Block != nil && !peer.Addr.IsValid():
		// A pod in a file may have no address yet. Only a whole family is sure to hold it.
		return p.Block.Net.Bits() == 0 && len(p.Block.Except) == 0 && p.Block.Net.Addr().Is6() == subject.Addr.Is6()
	case p.Block != nil:
		return p.Block.Net.Contains(peer.Addr) && !hole(p.Block, peer.Addr).IsValid()
	case p.Nodes != nil:
		return peer.Node != nil && p.Nodes.Matches(peer.Node.Labels)
	case p.Domain != "" && dir == cluster.Egress:
		return slices.ContainsFunc(q.Domains, func(name string) bool { return p.MatchesDomain(strings.ToLower(strings.TrimSuffix(name, "."))) })
	default:
		return false
	}
}

// hole returns the exception of b that holds addr, or the zero prefix.
func hole(b *cluster.Block, addr netip.Addr) netip.Prefix {
	for _, except := range b.Except {
		if except.Contains(addr) {
			return except
		}
	}
	return netip.Prefix{}
}

// HasPorts reports whether a rule can name ports of the protocol.
func HasPorts(p cluster.Protocol) bool {
	return p == cluster.TCP || p == cluster.UDP || p == cluster.SCTP
}

// PortsMatch reports whether rule covers q's protocol and port.
func PortsMatch(q Query, rule *cluster.Rule) bool {
	if rule.AnyPort {
		return true
	}
	return HasPorts(q.Protocol) && slices.ContainsFunc(rule.Ports, func(p cluster.Port) bool { return portMatches(q, p) })
}

func portMatches(q Query, p cluster.Port) bool {
	if p.Name == "" {
		return p.Protocol == q.Protocol && p.First <= q.Port && q.Port <= p.Last
	}
	if q.To.Pod == nil || p.Protocol != 0 && p.Protocol != q.Protocol {
		return false
	}
	return slices.Contains(q.To.Pod.Ports, cluster.NamedPort{Name: p.Name, Protocol: q.Protocol, Port: q.Port})
}
