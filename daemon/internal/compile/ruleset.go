package compile

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/tables"
)

// ruleSet is one direction of a pod's policies, laid end to end. Its rules never change.
type ruleSet struct {
	id       tables.RuleSet
	rules    []rule // a rule's rank is its index plus one
	tenant   string // the namespace of its NetworkPolicies' rules, if it has any
	subjects int    // how many use it
	// subjectPorts resolve named ports on ingress. On egress the peer's do.
	subjectPorts []cluster.NamedPort
	egress       bool

	filled bool
	rows   int // its port tables' too
	peers  map[tables.Identity]tables.PortTable
	nets   map[netip.Prefix]tables.PortTable
}

type rule struct {
	*cluster.Rule
	origin Origin
	row    tables.Row // what it says where it matches
}

// everything stands for isolation, and for the allowance when no rule matches.
var everything = &cluster.Rule{AnyPeer: true, AnyPort: true}

// sideOf returns those of a pod's policies that say something about a direction.
func sideOf(policies []*cluster.Policy, direction cluster.Direction) []*cluster.Policy {
	return slices.DeleteFunc(slices.Clone(policies), func(p *cluster.Policy) bool {
		return !p.Sides[direction].Isolates && len(p.Sides[direction].Rules) == 0
	})
}

// ruleSetFor returns the rule set for one direction of a pod. A new one has no rows yet.
func (c *Compiler) ruleSetFor(state *cluster.State, pod *cluster.Pod, policies []*cluster.Policy, direction cluster.Direction) *ruleSet {
	set := &ruleSet{
		egress: direction == cluster.Egress,
		peers:  map[tables.Identity]tables.PortTable{},
		nets:   map[netip.Prefix]tables.PortTable{},
	}
	h := c.salt.hasher("rules")
	h.flag(set.egress)
	var isolating, enforcing []cluster.Key
	for _, p := range sideOf(policies, direction) {
		audited := state.Audited(p)
		h.number(c.digests[p.Key][direction])
		h.flag(audited, c.refused[p.Key])
		if p.Tier == cluster.TierBaseline {
			set.isolate(isolating, enforcing)
			isolating, enforcing = nil, nil
		}
		if !c.refused[p.Key] {
			set.addPolicy(p, direction, audited)
		}
		if p.Sides[direction].Isolates {
			isolating = append(isolating, p.Key)
			if !audited {
				enforcing = append(enforcing, p.Key)
			}
		}
	}
	set.isolate(isolating, enforcing)
	set.add(everything, Origin{Tier: cluster.TierBaseline}, tables.Accept, false)

	if !set.egress && slices.ContainsFunc(set.rules, func(r rule) bool { return namesPorts(r.Ports) }) {
		set.subjectPorts = pod.Ports
	}
	h.namedPorts(set.subjectPorts)
	set.id |= tables.RuleSet(h.sum())
	if known := c.ruleSets[set.id]; known != nil {
		return known
	}
	return set
}

func (s *ruleSet) addPolicy(p *cluster.Policy, direction cluster.Direction, audited bool) {
	for i := range p.Sides[direction].Rules {
		r := &p.Sides[direction].Rules[i]
		action := tables.Deny
		switch {
		case r.Action == cluster.Pass && p.Tier == cluster.TierAdmin:
			action = tables.Pass
		case r.Action != cluster.Deny: // what passes the last tier is allowed
			action = tables.Accept
		}
		s.tenant = cmp.Or(s.tenant, p.Namespace)
		s.add(r, Origin{Tier: p.Tier, Policy: p.Key, Index: i, Name: r.Name}, action, audited)
		if slices.ContainsFunc(r.Peers, func(peer cluster.Peer) bool { return peer.Domain != "" }) {
			s.id |= tables.NamesDomains
		}
	}
}

// isolate ends the NetworkPolicy tier, once for each view that has its own isolating policies.
func (s *ruleSet) isolate(all, enforced []cluster.Key) {
	if len(all) > len(enforced) {
		s.add(everything, Origin{Tier: cluster.TierNetworkPolicy, Isolating: all}, tables.Isolate, true)
	}
	if len(enforced) > 0 {
		s.add(everything, Origin{Tier: cluster.TierNetworkPolicy, Isolating: enforced}, tables.Isolate, false)
	}
}

func (s *ruleSet) add(r *cluster.Rule, origin Origin, action tables.Action, audited bool) {
	row := tables.EmptyRow
	decision := tables.Decide(len(s.rules)+1, action)
	if origin.Tier == cluster.TierAdmin {
		row.Audited.Admin = decision
	} else {
		row.Audited.Lower = decision
	}
	if !audited {
		row.Enforced = row.Audited
		if action == tables.Deny || action == tables.Isolate {
			s.id |= tables.Restricts
		}
	}
	s.rules = append(s.rules, rule{Rule: r, origin: origin, row: row})
}

// matching returns the indexes of the rules that match.
func (s *ruleSet) matching(match func(*rule) bool) []int {
	var indexes []int
	for i := range s.rules {
		if match(&s.rules[i]) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

func (c *Compiler) dropRuleSet(set *ruleSet) {
	for id := range set.peers {
		c.dropPeer(set, id)
	}
	for net, table := range set.nets {
		c.change.Nets[tables.NetKey{RuleSet: set.id, Net: net}] = 0
		c.release(table)
		c.spend(set, -1)
	}
	delete(c.ruleSets, set.id)
	c.retired.add(set)
}
