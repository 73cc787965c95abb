package compile

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// ruleSet is one direction of a pod's policies, laid end to end. Its rules never change.
type ruleSet struct {
	id       tables.RuleSet
	parts    []part
	tenant   string // the namespace that pays for it: that of its NetworkPolicies
	maker    string // that of its first pod, whose effort it is if it has no tenant
	subjects int    // how many use it
	// subjectPorts resolve named ports on ingress. On egress the peer's do.
	subjectPorts []model.NamedPort
	direction    model.Direction

	rules     []rule // a rule's rank is its index plus one; the doubts come last
	everyPod  []int  // the rules that select every pod
	doubts    []int  // the rules for unknownPod
	unlisted  []int  // and for tables.Overflow
	selectors []*selector

	hasNets bool // all of them
	cost    cost // its port tables' too
	peers   map[tables.Identity]tables.PortTable
	nets    map[netip.Prefix]tables.PortTable
}

// part is one side of a policy, as it enters a rule set.
type part struct {
	*model.Policy
	*digest
	audited, refused bool
}

type rule struct {
	*model.Rule
	origin Origin
	row    tables.Row // what it says where it matches
}

// everything stands for isolation, and for the allowance when no rule matches.
var everything = &model.Rule{AnyPeer: true, AnyPort: true}

// ruleSetFor returns the rule set for one direction of a pod. A new one has no rules yet.
func (c *Compiler) ruleSetFor(state *model.State, pod *model.Pod, policies []*model.Policy, direction model.Direction) *ruleSet {
	set := &ruleSet{maker: pod.Namespace, direction: direction, parts: make([]part, 0, len(policies))}
	h := c.salt.hasher("rules")
	h.flag(direction == model.Egress)
	var merged [2]bool // enforced, audited
	for _, policy := range policies {
		side := &policy.Sides[direction]
		if !side.Isolates && len(side.Rules) == 0 {
			continue
		}
		p := part{policy, c.digestOf(policy, direction), state.Audited(policy), c.refused[policy.Key]}
		if strip := c.stripped[pod.Namespace]; strip != 0 && policy.Namespace == "" {
			if p.audited {
				continue
			} else if strip == Closed {
				p = c.closed(policy, direction)
			}
		}
		if policy.Namespace != "" && c.merging[pod.Namespace] && (p.refused || len(side.Rules) == 0) {
			// All that only isolate become one, so that their pods share a rule set.
			view := &merged[0]
			if p.audited {
				view = &merged[1]
			}
			if *view {
				continue
			}
			*view = true
			nameless := &model.Policy{Key: model.Key{Namespace: pod.Namespace, Name: "*"}, Tier: model.TierNetworkPolicy}
			nameless.Sides[direction].Isolates = true
			p = part{nameless, new(c.digest(nameless, direction)), p.audited, true}
		} else {
			set.tenant = cmp.Or(set.tenant, p.Namespace)
		}
		set.parts = append(set.parts, p)
		h.number(p.sum)
		h.flag(p.audited, p.refused)
		if !p.audited && (side.Isolates || p.denies) {
			set.id |= tables.Restricts
		}
		if p.refused || len(side.Rules) == 0 {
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
	set.peers, set.nets = map[tables.Identity]tables.PortTable{}, map[netip.Prefix]tables.PortTable{}
	c.ruleSets[set.id], c.unfilled[set] = set, true
	return set
}

// layOut gives a rule set its rules, unless its namespace is over its share.
func (c *Compiler) layOut(set *ruleSet) bool {
	if set.cost.steps == 0 && !c.over[set.tenant] {
		steps := 1
		for _, p := range set.parts {
			if !p.refused {
				steps += p.steps
			}
		}
		c.spend(set, cost{steps: steps})
	}
	if set.rules != nil || c.over[set.tenant] {
		return !c.over[set.tenant]
	}
	var isolating, enforcing []model.Key
	asking := map[int]bool{} // about pods
	for _, p := range set.parts {
		if p.Tier == model.TierBaseline {
			set.isolate(isolating, enforcing)
			isolating, enforcing = nil, nil
		}
		if first := len(set.rules); !p.refused {
			set.addPolicy(p.Policy, set.direction, p.audited)
			for i, questions := range p.questions {
				for _, q := range questions {
					c.ask(set, first+i, q)
				}
				if slices.ContainsFunc(questions, func(q question) bool { return q.peer.Nodes == nil }) {
					asking[first+i] = true
				}
			}
		}
		if p.Sides[set.direction].Isolates {
			isolating = append(isolating, p.Key)
			if !p.audited {
				enforcing = append(enforcing, p.Key)
			}
		}
	}
	set.isolate(isolating, enforcing)
	set.add(everything, Origin{Tier: model.TierBaseline}, tables.Accept, false)
	set.everyPod = set.matching(func(r *rule) bool { return slices.ContainsFunc(r.Peers, isEveryPod) })
	set.addDoubts(asking)
	return !c.over[set.tenant]
}

func (s *ruleSet) addPolicy(p *model.Policy, direction model.Direction, audited bool) {
	for i := range p.Sides[direction].Rules {
		r := &p.Sides[direction].Rules[i]
		action := tables.Deny
		switch {
		case r.Action == model.Pass && p.Tier == model.TierAdmin:
			action = tables.Pass
		case r.Action != model.Deny: // what passes the last tier is allowed
			action = tables.Accept
		}
		s.add(r, Origin{Tier: p.Tier, Policy: p.Key, Index: i, Name: r.Name}, action, audited)
	}
}

// isolate ends the NetworkPolicy tier, once for each view that has its own isolating policies.
func (s *ruleSet) isolate(all, enforced []model.Key) {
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
	for id := range set.peers {
		c.dropPeer(set, id)
	}
	for net, table := range set.nets {
		write(c.change.Nets, tables.NetKey{RuleSet: set.id, Net: net}, 0)
		c.release(table)
	}
	c.spend(set, set.cost.back())
	c.stopAsking(set)
	delete(c.ruleSets, set.id)
	if !c.unfilled[set] {
		c.retired.add(set)
	}
	delete(c.unfilled, set)
}
