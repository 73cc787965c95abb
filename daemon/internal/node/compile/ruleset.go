package compile

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/cow"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// ruleSet is one direction of a pod's policies, laid end to end. Its rules never change.
type ruleSet struct {
	id       tables.RuleSet
	parts    []part
	subjects int // how many use it
	// subjectPorts resolve named ports on ingress. On egress the peer's do.
	subjectPorts []model.NamedPort
	direction    model.Direction

	account     string // the namespace of its NetworkPolicies, or cluster
	replaceable bool   // some part is
	cost        cost   // of its rules, its nets and its port tables

	rules         []rule // a rule's rank is its index plus one; overflowRules come last
	everyPod      []int  // the rules that select every pod
	overflowRules []int  // the rules for tables.Overflow
	selectors     []*selector

	hasNets bool                              // all of them
	nets    map[netip.Prefix]tables.PortTable // never change after that, since Results read them
	peers   cow.Map[tables.Identity, tables.PortTable]
}

// part is one side of a policy, as it enters a rule set.
type part struct {
	*model.Policy
	*digest
	audited, replaced bool
}

// replaceable reports whether the first overload rule would take anything from a part.
func (p part) replaceable() bool { return p.audited || !p.replaced && p.steps > 0 }

// closes reports whether a part is a replaced cluster policy that denies everything.
func (p part) closes() bool { return p.replaced && (p.denies || p.passes) }

type rule struct {
	*model.Rule
	origin       Origin
	row          tables.Row // what it says where it matches
	usesSelector bool
}

func (r *rule) enforced() bool { return r.row.Enforced != tables.EmptyRow.Enforced }

// everything stands for isolation, for a policy that closes, and for the allowance when no rule matches.
var everything = &model.Rule{AnyPeer: true, AnyPort: true}

// ruleSetFor returns the rule set for one direction of a pod. A new one has no rules yet.
func (c *Compiler) ruleSetFor(state *model.State, pod *model.Pod, policies []*model.Policy, direction model.Direction) *ruleSet {
	set := &ruleSet{direction: direction, parts: make([]part, 0, len(policies))}
	h := c.salt.hasher("rules")
	h.flag(direction == model.Egress)
	replaced := c.replaced[pod.Namespace]
	for _, policy := range policies {
		side := &policy.Sides[direction]
		if !side.Isolates && len(side.Rules) == 0 {
			continue
		}
		p := part{policy, c.digestOf(state, policy, direction), state.Audited(policy), replaced[policy.ObjectID()] != ""}
		if p.replaced && (p.audited || !side.Isolates && !p.closes()) {
			continue
		}
		set.parts = append(set.parts, p)
		set.account, set.replaceable = cmp.Or(set.account, p.Namespace), set.replaceable || p.replaceable()
		h.number(p.sum)
		h.flag(p.audited, p.replaced)
		if !p.audited && (side.Isolates || p.denies || p.closes()) {
			set.id |= tables.Restricts
		}
		if p.replaced {
			continue
		}
		if p.namesDomains {
			set.id |= tables.NamesDomains
		}
		if p.namesPorts && direction == model.Ingress {
			set.subjectPorts = pod.Ports
		}
	}
	h.namedPorts(set.subjectPorts)
	set.id |= tables.RuleSet(h.sum())
	if known := c.ruleSets[set.id]; known != nil {
		return known
	}
	set.nets = map[netip.Prefix]tables.PortTable{}
	c.ruleSets[set.id], c.unfilled[set], c.edited[set.id] = set, true, true
	return set
}

// layOut gives a rule set its rules, and reports whether its account is still within its cap.
func (c *Compiler) layOut(state *model.State, set *ruleSet) bool {
	if set.cost.steps == 0 && !c.blocked(set) {
		steps := 1
		for _, p := range set.parts {
			if !p.replaced {
				steps += p.steps
			}
		}
		c.spend(set, cost{steps: steps})
	}
	if set.rules != nil || c.blocked(set) {
		return !c.blocked(set)
	}
	var isolating, enforcing []model.ObjectID
	for _, p := range set.parts {
		if p.Tier == model.TierBaseline {
			set.isolate(isolating, enforcing)
			isolating, enforcing = nil, nil
		}
		if p.closes() {
			set.add(everything, Origin{Tier: p.Tier, Policy: p.ObjectID(), Name: "*"}, tables.Deny, false)
		} else if !p.replaced {
			c.addRules(state, set, p)
		}
		if p.Sides[set.direction].Isolates {
			isolating = append(isolating, p.ObjectID())
			if !p.audited {
				enforcing = append(enforcing, p.ObjectID())
			}
		}
	}
	set.isolate(isolating, enforcing)
	set.add(everything, Origin{Tier: model.TierBaseline}, tables.Accept, false)
	set.everyPod = set.matching(func(r *rule) bool { return slices.ContainsFunc(r.Peers, model.Peer.IsEveryPod) })
	set.addOverflowRules()
	return !c.blocked(set)
}

// addRules gives each service peer rules of its own, since it has its own ports.
func (c *Compiler) addRules(state *model.State, set *ruleSet, p part) {
	rulesOf := func(service model.Key) []model.Rule { return c.backendsOf(state, service).rules }
	for i, queries := range p.queries {
		add := func(r *model.Rule, queries []query) {
			set.addRule(p, r, i)
			for _, q := range queries {
				c.useSelector(set, len(set.rules)-1, q)
			}
		}
		written := &p.Sides[set.direction].Rules[i]
		add(written, queries)
		for _, r := range state.BackendRules(written, rulesOf) {
			add(&r, c.queries(&r, set.direction))
		}
	}
}

func (s *ruleSet) addRule(p part, r *model.Rule, index int) {
	action := tables.Deny
	switch {
	case r.Action == model.Pass && p.Tier == model.TierAdmin:
		action = tables.Pass
	case r.Action != model.Deny: // what passes the last tier is allowed
		action = tables.Accept
	}
	s.add(r, Origin{Tier: p.Tier, Policy: p.ObjectID(), Index: index, Name: r.Name}, action, p.audited)
}

// isolate ends the NetworkPolicy tier, once for each view that has its own isolating policies.
func (s *ruleSet) isolate(all, enforced []model.ObjectID) {
	if len(all) > len(enforced) {
		s.add(everything, Origin{Tier: model.TierNetworkPolicy, Isolating: all}, tables.Isolate, true)
	}
	if len(enforced) > 0 {
		s.add(everything, Origin{Tier: model.TierNetworkPolicy, Isolating: enforced}, tables.Isolate, false)
	}
}

func (s *ruleSet) add(r *model.Rule, origin Origin, action tables.Action, audited bool) {
	row := tables.EmptyRow
	decision := tables.Decide(len(s.rules)+1, action)
	if origin.Tier == model.TierAdmin {
		row.Audited.Admin = decision
	} else {
		row.Audited.Lower = decision
	}
	if !audited {
		row.Enforced = row.Audited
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
	for id, table := range set.peers.All() {
		c.releasePeer(set, id, table)
	}
	for net, table := range set.nets {
		write(c.change.Nets, tables.NetKey{RuleSet: set.id, Net: net}, 0)
		c.release(table)
	}
	c.spend(set, set.cost.negated())
	c.releaseSelectors(set)
	delete(c.ruleSets, set.id)
	delete(c.unfilled, set)
	c.edited[set.id] = true
}
