package analyze

import (
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// allowsAll reports whether a rule accepts every port of everyone, of all addresses of a family, or of every pod.
func allowsAll(rule *model.Rule) bool {
	return rule.Action == model.Accept && rule.AnyPort && (rule.AnyPeer || slices.ContainsFunc(rule.Peers, func(p model.Peer) bool {
		return policy.IsWholeFamily(p) || p.IsEveryPod()
	}))
}

// lifts reports whether wide, which allows everything, takes away the limits of a rule.
// All addresses of one family do not cover a selector, but include its pods.
func (l *linter) lifts(wide ruleAt, rule *model.Rule) bool {
	if len(l.covering(rule, []ruleAt{wide})) > 0 {
		return true
	}
	for i := range wide.rule().Peers {
		peer := &wide.rule().Peers[i]
		if policy.IsWholeFamily(*peer) && slices.ContainsFunc(l.matching(peer).members, (*boundMember).isPod) {
			return slices.ContainsFunc(rule.Peers, func(p model.Peer) bool { return p.Block == nil })
		}
	}
	return false
}

// reportAllowsAll reports the rules that allow everything, if that lifts stricter rules.
// On its own, such a rule is the usual way to leave one direction open. lifted has those
// that the selectors show, and this adds those that today's pods do.
func (l *linter) reportAllowsAll(lifted map[ruleAt][]string) {
	for _, p := range l.policies {
		for _, dir := range directions {
			if !p.Sides[dir].Isolates || slices.ContainsFunc(p.Sides[dir].Rules, func(r model.Rule) bool { return allowsAll(&r) }) {
				continue
			}
			for _, wide := range l.openingAllOf(p, dir) {
				// A default deny is often left open in one direction, or to the cluster or the outside alone.
				if len(p.Sides[dir].Rules) == 0 && dir == model.Ingress && wide.rule().AnyPeer {
					lifted[wide] = append(lifted[wide], "the isolation by "+policyName(p))
				}
				for i := range p.Sides[dir].Rules {
					if at := (ruleAt{p, dir, i}); l.lifts(wide, at.rule()) {
						lifted[wide] = append(lifted[wide], at.String())
					}
				}
			}
		}
	}
	for at := range rulesOf(l.policies...) {
		if names := lifted[at]; len(names) > 0 {
			slices.Sort(names)
			l.report(CheckAllowsAll, at.policy, at.path(), "it allows every port %s %s, which lifts %s",
				policy.PeersField(at.dir), peersText(at.rule()), some(slices.Compact(names)))
		}
	}
}

// openingAllOf returns the NetworkPolicy rules that allow everything to every pod that p selects.
func (l *linter) openingAllOf(p *model.Policy, dir model.Direction) (rules []ruleAt) {
	subjects := l.subjects[p]
	if len(subjects) == 0 {
		return nil
	}
	for at := range rulesOf(subjects[0].policies...) {
		// A default deny is not lifted by an exception for the only workload that it has so far.
		exception := p.Subject.Pods.Empty() && !at.policy.Subject.Pods.Empty()
		if at.dir == dir && at.policy.Tier == model.TierNetworkPolicy && allowsAll(at.rule()) && !exception &&
			!slices.ContainsFunc(subjects, func(b *boundMember) bool { return !slices.Contains(b.policies, at.policy) }) {
			rules = append(rules, at)
		}
	}
	return rules
}

func peersText(rule *model.Rule) string {
	if rule.AnyPeer {
		return "anywhere"
	}
	var texts []string
	for _, peer := range rule.Peers {
		texts = append(texts, peerText(peer))
	}
	return some(texts)
}
