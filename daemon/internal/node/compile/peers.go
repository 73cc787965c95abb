package compile

import (
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// fillPeers writes the rows by identity that new rule sets and new identities lack.
func (c *Compiler) fillPeers() {
	for _, i := range c.newIdentities {
		if i.groups == 0 {
			continue
		}
		for _, s := range i.selectors {
			for set := range s.users {
				if !c.unfilled[set] && !c.addPeer(set, i) {
					c.unfilled[set] = true
				}
			}
		}
	}
	c.newIdentities = c.newIdentities[:0]
	for set := range c.unfilled {
		if set.hasNets && c.fillPeersOf(set) {
			delete(c.unfilled, set)
		}
	}
}

// fillPeersOf reports whether there was room for all.
func (c *Compiler) fillPeersOf(set *ruleSet) bool {
	if set.everyPod != nil && set.peers.Get(tables.AnyPod) == 0 {
		c.setPeer(set, tables.AnyPod, c.acquire(set, set.everyPod, set.subjectPorts))
	}
	// Written before it is needed, so that an address can overflow at any instant.
	if set.overflowRules != nil && set.peers.Get(tables.Overflow) == 0 {
		c.setPeer(set, tables.Overflow, c.acquire(set, set.overflowRules, set.subjectPorts))
	}
	for _, s := range set.selectors {
		for i := range s.identities {
			if !c.addPeer(set, i) {
				return false
			}
		}
	}
	return true
}

// addPeer reports whether there was room. It goes well past the node's budget,
// so that enforceBudget can see whose rows those are.
func (c *Compiler) addPeer(set *ruleSet, i *identity) bool {
	if set.peers.Get(i.id) != 0 {
		return true
	}
	if c.blocked(set) || c.peerRows > 2*c.budget {
		return false
	}
	var rules []int
	if i.id&tables.AnyPod != 0 {
		rules = slices.Clone(set.everyPod) // the kernel takes this row in place of theirs
	}
	ports := set.subjectPorts
	for _, s := range i.selectors {
		if using := s.users[set]; using != nil {
			rules = append(rules, using...)
			if s.portNames != nil {
				ports = i.ports
			}
		}
	}
	slices.Sort(rules)
	c.setPeer(set, i.id, c.acquire(set, slices.Compact(rules), ports))
	return true
}

func (c *Compiler) setPeer(set *ruleSet, id tables.Identity, table tables.PortTable) {
	set.peers.Set(id, table)
	c.countPeer(set, 1)
	write(c.change.Peers, tables.PeerKey{RuleSet: set.id, Identity: id}, table)
}

func (c *Compiler) dropPeer(set *ruleSet, id tables.Identity) {
	if table, ok := set.peers.Lookup(id); ok {
		set.peers.Delete(id)
		c.releasePeer(set, id, table)
	}
}

func (c *Compiler) releasePeer(set *ruleSet, id tables.Identity, table tables.PortTable) {
	c.countPeer(set, -1)
	write(c.change.Peers, tables.PeerKey{RuleSet: set.id, Identity: id}, 0)
	c.release(table)
}

func (c *Compiler) countPeer(set *ruleSet, n int) {
	c.edited[set.id] = true
	c.peerRows += n
	c.count(cost{rows: n})
}

// deniesOverflow reports whether a rule could keep a selected peer out. A Pass could, by skipping an Accept.
func (r *rule) deniesOverflow() bool {
	selects := func(p model.Peer) bool { return p.Pods != nil || p.Nodes != nil }
	return r.Action != model.Accept && (r.usesSelector || slices.ContainsFunc(r.Peers, selects))
}

// addOverflowRules copies each such rule as a Deny of the same rank, for tables.Overflow.
func (s *ruleSet) addOverflowRules() {
	for _, i := range s.matching((*rule).deniesOverflow) {
		deny := s.rules[i]
		deny.Rule = &model.Rule{Ports: deny.Ports, AnyPort: deny.AnyPort || namesPorts(deny.Ports)}
		for _, d := range []*tables.Decision{&deny.row.Enforced.Admin, &deny.row.Enforced.Lower, &deny.row.Audited.Admin, &deny.row.Audited.Lower} {
			if *d != tables.NoDecision {
				*d = tables.Decide(d.Rank(), tables.Deny)
			}
		}
		s.overflowRules, s.rules = append(s.overflowRules, len(s.rules)), append(s.rules, deny)
	}
}
