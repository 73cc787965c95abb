package compile

import (
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/tables"
)

// fillNets writes a new rule set's rows by address. The kernel sees only the
// longest prefix, so each one gets the rules of all the blocks around it.
func (c *Compiler) fillNets(set *ruleSet) {
	type use struct {
		rule  int
		block *cluster.Block
	}
	starts := map[netip.Prefix][]use{
		netip.PrefixFrom(netip.IPv4Unspecified(), 0): nil,
		netip.PrefixFrom(netip.IPv6Unspecified(), 0): nil,
	}
	for i, r := range set.rules {
		if r.DeniesLinkLocal() {
			starts[cluster.LinkLocal] = append(starts[cluster.LinkLocal], use{i, &cluster.Block{Net: cluster.LinkLocal}})
		}
		for _, peer := range r.Peers {
			if peer.Block == nil {
				continue
			}
			starts[peer.Block.Net] = append(starts[peer.Block.Net], use{i, peer.Block})
			for _, hole := range peer.Block.Except {
				if _, known := starts[hole]; !known {
					starts[hole] = nil
				}
			}
		}
	}

	anywhere := set.matching(func(r *rule) bool { return r.AnyPeer })
	for net := range starts {
		if set.nets[net] != 0 || c.hopeless(set) {
			continue
		}
		rules := slices.Clone(anywhere)
		for bits := range net.Bits() + 1 {
			for _, u := range starts[netip.PrefixFrom(net.Addr(), bits).Masked()] {
				if covers(u.block, net) {
					rules = append(rules, u.rule)
				}
			}
		}
		slices.Sort(rules)
		set.nets[net] = c.acquire(set, slices.Compact(rules), set.subjectPorts)
		c.change.Nets[tables.NetKey{RuleSet: set.id, Net: net}] = set.nets[net]
		c.spend(set, 1)
	}
}
