package compile

import (
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// learn writes the rows for addresses that subjects have had from DNS.
func (c *Compiler) learn(state *model.State, changed map[model.Resolution]bool) {
	if c.assigned {
		for id, s := range c.subjects {
			if !s.namesDone {
				s.namesDone = true
				for addr := range state.ResolvedBy(id) {
					changed[model.Resolution{Pod: id, Addr: addr}] = true
				}
			}
		}
	}
	for r := range changed {
		s := c.subjects[r.Pod]
		if s == nil {
			continue
		}
		var now tables.NameTables
		if names := state.Resolved(r); names != nil {
			now.Opening = c.acquireByName(s.sets[model.Egress], names.Fresh)
			now.Ongoing = c.acquireByName(s.sets[model.Egress], slices.Concat(names.Fresh, names.Expired))
		}
		c.setNames(s, r.Addr, now)
	}
}

func (c *Compiler) acquireByName(set *ruleSet, names []string) tables.PortTable {
	rules := set.matching(func(r *rule) bool {
		return slices.ContainsFunc(r.Peers, func(peer model.Peer) bool { return slices.ContainsFunc(names, peer.MatchesDomain) })
	})
	if rules == nil {
		return 0
	}
	return c.acquire(set, rules, nil)
}

// setNames takes over the references in now.
func (c *Compiler) setNames(s *subject, addr netip.Addr, now tables.NameTables) {
	before := s.names[addr]
	c.release(before.Opening)
	c.release(before.Ongoing)
	if now == before {
		return
	}
	c.change.Names[s.nameKey(addr)] = now
	if now == (tables.NameTables{}) {
		delete(s.names, addr)
	} else {
		s.names[addr] = now
	}
}

func (s *subject) nameKey(addr netip.Addr) tables.NameKey {
	return tables.NameKey{RuleSet: s.sets[model.Egress].id, Owner: s.owner, Addr: addr}
}

// Tables returns the Result's tables, with the addresses learned from DNS.
func (c *Compiler) Tables() tables.Tables {
	t := c.result.Tables()
	for _, s := range c.subjects {
		for addr, names := range s.names {
			t.Names[s.nameKey(addr)] = names
		}
	}
	return t
}

// RuleSets returns a pod's rule sets in the Result.
func (c *Compiler) RuleSets(pod model.PodID) [2]tables.RuleSet { return c.result.Pod(pod).RuleSets }

// Origin returns what made a decision in the Result.
func (c *Compiler) Origin(id tables.RuleSet, decision tables.Decision) (Origin, bool) {
	return c.result.Origin(id, decision)
}
