package model

import (
	"iter"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// Node is a machine of the cluster.
type Node struct {
	Name   string
	Labels Labels
	// Addrs are those of its status. The first of each family is its primary address.
	Addrs []netip.Addr
	// Tunnels are the addresses of the primary CNI's tunnels, as its annotations show them.
	Tunnels []netip.Addr
	// PodCIDRs each begin with two of its addresses: flannel's tunnel, and the pods' gateway.
	PodCIDRs []netip.Prefix
	// Reported are the further addresses that its daemon has published.
	Reported []netip.Addr
	// Local takes Reported's place on the node itself. It has the addresses at which the kernel now receives.
	Local []netip.Addr
}

// MaxReported bounds Node.Reported.
const MaxReported = 64

// Evidence says how a node is known to have an address. Nothing confirms what a
// daemon reports, so a report can only make a rule deny more.
type Evidence uint8

// The kinds of evidence.
const (
	// Verified addresses come from the kubelet, the control plane or the primary CNI.
	Verified Evidence = iota
	// Reported addresses match only the Deny rules that select their node.
	Reported
	// Contested addresses are reported by several nodes, and match the Deny rules for any node.
	Contested
)

// IsNode reports whether p is one of the nodes that a rule selects.
func (p Party) IsNode(selector labels.Selector, denies bool) bool {
	if p.Node == nil || p.Evidence != Verified && !denies {
		return false
	}
	return p.Evidence == Contested || selector.Matches(&p.Node.Labels)
}

// claims yields each of the node's addresses with its rank, once for each source that has it.
func (n *Node) claims() iter.Seq2[netip.Addr, rank] {
	return func(yield func(netip.Addr, rank) bool) {
		more := true
		claim := func(r rank, addrs ...netip.Addr) {
			for _, addr := range addrs {
				more = more && yield(addr, r)
			}
		}
		for i, addr := range n.Addrs {
			if slices.ContainsFunc(n.Addrs[:i], func(a netip.Addr) bool { return a.Is4() == addr.Is4() }) {
				claim(rankSecondary, addr)
			} else {
				claim(rankPrimary, addr)
			}
		}
		claim(rankTunnel, n.Tunnels...)
		for _, cidr := range n.PodCIDRs {
			if first := cidr.Addr(); cidr.Contains(first.Next()) {
				claim(rankGateway, first, first.Next())
			}
		}
		if n.Local != nil {
			claim(rankLocal, n.Local...)
		} else {
			claim(rankReported, n.Reported...)
		}
	}
}

// AllAddrs yields the addresses that the node may own, some perhaps twice.
func (n *Node) AllAddrs() iter.Seq[netip.Addr] {
	return func(yield func(netip.Addr) bool) {
		for addr := range n.claims() {
			if !yield(addr) {
				return
			}
		}
	}
}

// SetLocalAddrs says at which addresses this node receives. It makes the node known, if no source has.
func (s *State) SetLocalAddrs(addrs []netip.Addr) {
	s.localAddrs = append([]netip.Addr{}, addrs...)
	s.setNode(s.Here, s.Node(s.Here))
}

func (s *State) setNode(name string, node *Node) {
	if name == s.Here && s.localAddrs != nil {
		here := Node{Name: name}
		if node != nil {
			here = *node
		}
		here.Local, node = s.localAddrs, &here
	}
	if old := s.nodes.Get(name); old != nil {
		for addr := range old.claims() {
			s.withdraw(addr, func(c claimant) bool { return c.node == old })
		}
	}
	set(&s.nodes, name, node)
	if node != nil {
		for addr, r := range node.claims() {
			s.claim(addr, claimant{node: node, nodeRank: r})
		}
	}
}

// ToReport returns those of this node's addresses that other nodes need to be told.
// Of the nodes that share one, as they do docker0's, the first two by name keep it Contested.
func (s *State) ToReport(addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool {
		earlier := 0
		for _, c := range s.claimants.Get(addr) {
			switch {
			case c.node == nil:
			case c.node.Name == s.Here && c.nodeRank < rankLocal:
				return true
			case c.node.Name < s.Here && c.nodeRank == rankReported:
				earlier++
			}
		}
		return earlier >= 2
	})
}

// UsualPodRange surrounds a pod's address with a network that is likely to hold other nodes' pods too.
func UsualPodRange(addr netip.Addr) netip.Prefix {
	if addr.Is4() {
		return netip.PrefixFrom(addr, 16)
	}
	return netip.PrefixFrom(addr, 48)
}
