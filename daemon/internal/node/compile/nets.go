package compile

import (
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// fillNets writes a new rule set's rows by address. The kernel sees only the
// longest prefix, so each one gets the rules of all the blocks around it.
func (c *Compiler) fillNets(set *ruleSet) {
	// A mark is where one of a rule's blocks starts, or has a hole.
	type mark struct {
		rule  int
		block *model.Block
		hole  bool
	}
	marks := map[netip.Prefix][]mark{
		netip.PrefixFrom(netip.IPv4Unspecified(), 0): nil,
		netip.PrefixFrom(netip.IPv6Unspecified(), 0): nil,
	}
	var lengths [129]bool
	place := func(net netip.Prefix, m mark) { marks[net], lengths[net.Bits()] = append(marks[net], m), true }
	for i, r := range set.rules {
		for _, net := range r.AlsoDenies() {
			place(net, mark{rule: i})
		}
		for _, peer := range r.Peers {
			if peer.Block != nil {
				place(peer.Block.Net, mark{i, peer.Block, false})
				for _, hole := range peer.Block.Except {
					place(hole, mark{i, peer.Block, true})
				}
			}
		}
	}

	anywhere := set.matching(func(r *rule) bool { return r.AnyPeer })
	var around []mark
	type row struct {
		net   netip.Prefix
		rules []int
		marks int
	}
	rows, priced, steps := make([]row, 0, len(marks)), map[tables.PortTable]bool{}, 0
	for net := range marks {
		if set.nets[net] != 0 {
			continue
		}
		around = around[:0]
		for bits := range net.Bits() + 1 {
			if lengths[bits] {
				around = append(around, marks[netip.PrefixFrom(net.Addr(), bits).Masked()]...)
			}
		}
		holed := map[*model.Block]bool{}
		for _, m := range around {
			if m.hole {
				holed[m.block] = true
			}
		}
		rules := slices.Clone(anywhere)
		for _, m := range around {
			if !holed[m.block] {
				rules = append(rules, m.rule)
			}
		}
		slices.Sort(rules)
		rules = slices.Compact(rules)
		rows, steps = append(rows, row{net, rules, len(around)}), steps+len(around)+len(rules)
		if id := c.tableID(set, rules, set.subjectPorts); !priced[id] {
			priced[id], steps = true, steps+stepsPerPort*countPorts(set, rules, set.subjectPorts)
		}
		// What can never fit is replaced for its price, before any table is made.
		if set.replaceable && steps > c.capOf(set.account).steps {
			c.spend(set, cost{steps: steps})
			return
		}
	}
	for _, r := range rows {
		if c.blocked(set) {
			return
		}
		set.nets[r.net] = c.acquire(set, r.rules, set.subjectPorts)
		write(c.change.Nets, tables.NetKey{RuleSet: set.id, Net: r.net}, set.nets[r.net])
		c.spend(set, cost{rows: 1, steps: r.marks})
	}
}
