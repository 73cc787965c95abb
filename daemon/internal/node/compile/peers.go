package compile

import (
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// fillPeers writes the rows by identity that a rule set lacks.
func (c *Compiler) fillPeers(set *ruleSet) {
	if set.everyPod != nil && set.peers[tables.AnyPod] == 0 {
		c.setPeer(set, tables.AnyPod, c.acquire(set, set.everyPod, set.subjectPorts))
	}
	if set.doubts != nil && set.peers[unknownPod] == 0 {
		c.setPeer(set, unknownPod, c.acquire(set, slices.Concat(set.everyPod, set.doubts), set.subjectPorts))
	}
	// Written before it is needed, so that an address can be unlisted at any instant.
	if set.unlisted != nil && set.peers[tables.Overflow] == 0 {
		c.setPeer(set, tables.Overflow, c.acquire(set, set.unlisted, set.subjectPorts))
	}
	for _, s := range set.selectors {
		for i := range s.identities {
			c.addPeer(set, i)
		}
	}
}

// addRows gives a new identity its rows in the rule sets that are in place.
func (c *Compiler) addRows(i *identity) {
	for _, s := range i.selectors {
		for set := range s.users {
			if !c.unfilled[set] {
				c.addPeer(set, i)
			}
		}
	}
}

func (c *Compiler) addPeer(set *ruleSet, i *identity) {
	if set.peers[i.id] != 0 {
		return
	}
	if c.over[set.tenant] {
		c.unfilled[set] = true
		return
	}
	var rules []int
	if i.id&tables.AnyPod != 0 {
		rules = slices.Clone(set.everyPod) // the kernel takes this row in place of theirs
	}
	ports := set.subjectPorts
	for _, s := range i.selectors {
		if asking := s.users[set]; asking != nil {
			rules = append(rules, asking...)
			if s.portNames != nil {
				ports = i.ports
			}
		}
	}
	slices.Sort(rules)
	c.setPeer(set, i.id, c.acquire(set, slices.Compact(rules), ports))
}

func (c *Compiler) setPeer(set *ruleSet, id tables.Identity, table tables.PortTable) {
	set.peers[id] = table
	c.spend(set, cost{rows: 1})
	write(c.change.Peers, tables.PeerKey{RuleSet: set.id, Identity: id}, table)
}

func (c *Compiler) dropPeer(set *ruleSet, id tables.Identity) {
	if table, ok := set.peers[id]; ok {
		delete(set.peers, id)
		write(c.change.Peers, tables.PeerKey{RuleSet: set.id, Identity: id}, 0)
		c.release(table)
		c.spend(set, cost{rows: -1})
	}
}

// addDoubts gives each rule that could keep a selected pod or node out a twin, which keeps
// out those of whom too little is known. A Pass could, by skipping an Accept.
func (s *ruleSet) addDoubts(asking map[int]bool) {
	for i, twin := range s.rules {
		selects := func(p model.Peer) bool { return p.Pods != nil || p.Nodes != nil }
		if twin.Action == model.Accept || !asking[i] && !slices.ContainsFunc(twin.Peers, selects) {
			continue
		}
		twin.Rule = &model.Rule{Ports: twin.Ports, AnyPort: twin.AnyPort || namesPorts(twin.Ports)}
		for _, d := range []*tables.Decision{&twin.row.Enforced.Admin, &twin.row.Enforced.Lower, &twin.row.Audited.Admin, &twin.row.Audited.Lower} {
			if *d != tables.NoDecision {
				*d = tables.Decide(d.Rank(), tables.Deny)
			}
		}
		if s.unlisted = append(s.unlisted, len(s.rules)); asking[i] {
			s.doubts = append(s.doubts, len(s.rules))
		}
		s.rules = append(s.rules, twin)
	}
}
