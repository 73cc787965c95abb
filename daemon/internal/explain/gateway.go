package explain

import (
	"net/netip"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Gateways recognises the first two addresses of each node's pod range. Primary
// CNIs put them on the node's tunnel and bridge and masquerade to them, but no
// Node object lists them. It names addresses for people, and decides no verdict.
// The zero value is ready, and caches the nodes of the first state that it is given.
type Gateways struct {
	nodes map[netip.Addr]*model.Node
}

// Node returns the node whose gateway is at an external address, or nil.
func (g *Gateways) Node(s *model.State, party model.Party) *model.Node {
	// No pod range is smaller than 16 addresses, which rules out most addresses.
	if party.Pod != nil || party.Node != nil || party.Addr.As16()[15]%16 > 1 {
		return nil
	}
	if g.nodes == nil {
		g.nodes = map[netip.Addr]*model.Node{}
		for node := range s.Nodes() {
			for _, cidr := range node.PodCIDRs {
				g.nodes[cidr.Addr()], g.nodes[cidr.Addr().Next()] = node, node
			}
		}
	}
	return g.nodes[party.Addr]
}
