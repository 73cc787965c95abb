package analyze

import (
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// shadowedRules finds rules that can all be removed without changing a
// verdict. It reasons from the selectors, so that holds for future pods too.
func (l *linter) shadowedRules() {
	shadowed, lifted, wider := map[ruleAt]bool{}, map[ruleAt][]string{}, l.widerPolicies()
	// Backwards, so that of two equal rules the first one stays.
	for _, at := range slices.Backward(slices.Collect(rulesOf(l.policies...))) {
		var over []ruleAt
		// What an earlier rule passes on can still reach a later tier.
		var passed Ports
		earlier := true
		for other := range rulesOf(wider[at.policy]...) {
			earlier = earlier && other != at
			if other == at || other.dir != at.dir || shadowed[other] {
				continue
			}
			rule, sameTier := other.rule(), other.policy.Tier == at.policy.Tier
			precedes := sameTier && (earlier || at.policy.Tier == model.TierNetworkPolicy)
			switch {
			case sameTier || other.policy.Tier != model.TierAdmin:
			case rule.Action == model.Pass:
				passed = passed.union(possiblePorts(rule))
			default:
				precedes = len(passed.intersect(possiblePorts(at.rule()))) == 0
			}
			onlyAudited := l.Audited(other.policy) && !l.Audited(at.policy)
			switch {
			case !precedes || onlyAudited || !l.podsWithin(&at.policy.Subject, &other.policy.Subject):
			case !allowsAll(rule) || allowsAll(at.rule()):
				over = append(over, other)
			case l.lifts(other, at.rule()):
				// The mistake is the rule that allows everything, and this one should stay.
				lifted[other] = append(lifted[other], at.String())
			}
		}
		if by := l.covering(at.rule(), over); len(by) > 0 {
			shadowed[at] = true
			l.report(CheckShadowed, at.policy, at.path(), "it has no effect: all that it matches is %s", some(by))
		}
	}
	l.reportAllowsAll(lifted)
}

// widerPolicies lists for each policy, in order of evaluation, itself and
// all that may select every pod that it can. Those include all cluster policies.
func (l *linter) widerPolicies() map[*model.Policy][]*model.Policy {
	// A wider policy must select a pod that is made up for the narrower one.
	examples, exampleOf := newCluster(model.NewState()), map[*model.Pod]*model.Policy{}
	var clusterWide []*model.Policy
	for _, p := range l.policies {
		if p.Namespace == "" {
			clusterWide = append(clusterWide, p)
			continue
		}
		pod := &model.Pod{Key: p.Key, Labels: model.LabelsOf(labelsFor(p.Subject.Pods))}
		exampleOf[pod] = p
		examples.index(pod)
	}
	wider := map[*model.Policy][]*model.Policy{}
	for _, p := range l.policies {
		wider[p] = append(wider[p], clusterWide...)
		if p.Namespace != "" {
			wider[p] = append(wider[p], p)
			for _, pod := range examples.selected(&p.Subject) {
				wider[exampleOf[pod]] = append(wider[exampleOf[pod]], p)
			}
		}
	}
	for p, list := range wider {
		slices.SortFunc(list, func(a, b *model.Policy) int { return l.order[a] - l.order[b] })
		wider[p] = slices.Compact(list)
	}
	return wider
}

// possiblePorts returns what a rule may cover on some destination.
func possiblePorts(rule *model.Rule) Ports {
	if namesPorts(rule) {
		return allPorts
	}
	return numberedPorts(rule)
}

// covering names those of the others that together match all that rule does, if they do.
func (l *linter) covering(rule *model.Rule, others []ruleAt) []string {
	peers := rule.Peers
	if rule.AnyPeer {
		peers = []model.Peer{{}}
	}
	var by []string
	for _, peer := range peers {
		numbers := numberedPorts(rule)
		names := slices.DeleteFunc(slices.Clone(rule.Ports), func(p model.Port) bool { return p.Name == "" })
		for _, at := range others {
			other := at.rule()
			if !other.AnyPeer && !slices.ContainsFunc(other.Peers, func(outer model.Peer) bool { return l.peerWithin(peer, outer) }) {
				continue
			}
			rest, namesBefore := numbers.minus(numberedPorts(other)), len(names)
			names = slices.DeleteFunc(names, func(p model.Port) bool { return other.AnyPort || slices.Contains(other.Ports, p) })
			if !slices.Equal(rest, numbers) || len(names) < namesBefore {
				verb := [...]string{model.Deny: "denied", model.Accept: "allowed", model.Pass: "passed on"}[other.Action]
				by = appendNew(by, verb+" by "+at.String())
			}
			numbers = rest
		}
		if len(numbers)+len(names) > 0 {
			return nil
		}
	}
	return by
}

func (l *linter) peerWithin(inner, outer model.Peer) bool {
	switch {
	case inner.Pods != nil && outer.Pods != nil:
		return l.podsWithin(inner.Pods, outer.Pods)
	case inner.Service != nil && outer.Service != nil:
		return *inner.Service == *outer.Service
	case inner.Nodes != nil && outer.Nodes != nil:
		return implies(inner.Nodes, outer.Nodes)
	case inner.Block != nil && outer.Block != nil:
		return within(inner.Block.Net, outer.Block.Net) && !slices.ContainsFunc(outer.Block.Except, func(except netip.Prefix) bool {
			return except.Overlaps(inner.Block.Net) && !slices.ContainsFunc(inner.Block.Except, func(own netip.Prefix) bool { return within(except, own) })
		})
	default:
		return inner.Domain != "" && outer.MatchesDomain(inner.Domain)
	}
}

func (l *linter) podsWithin(inner, outer *model.PodSelector) bool {
	if outer.Namespace != "" {
		return inner.Namespace == outer.Namespace && implies(inner.Pods, outer.Pods)
	}
	if inner.Namespace != "" {
		return outer.Covers(l.Namespace(inner.Namespace)) && implies(inner.Pods, outer.Pods)
	}
	return implies(inner.Namespaces, outer.Namespaces) && implies(inner.Pods, outer.Pods)
}

// implies reports whether all that matches inner is sure to match outer.
func implies(inner, outer labels.Selector) bool {
	given, _ := inner.Requirements()
	needed, selectable := outer.Requirements()
	for _, need := range needed {
		if !slices.ContainsFunc(given, func(have labels.Requirement) bool { return ensures(have, need) }) {
			return false
		}
	}
	return selectable
}

func ensures(have, need labels.Requirement) bool {
	switch {
	case have.Key() != need.Key():
		return false
	case isOneOf(have):
		return !slices.ContainsFunc(have.ValuesUnsorted(), func(value string) bool { return !need.Matches(labels.Set{have.Key(): value}) })
	case have.Operator() == selection.DoesNotExist:
		return need.Matches(labels.Set{})
	default:
		return have.Equal(need)
	}
}

func isOneOf(r labels.Requirement) bool {
	return r.Operator() == selection.In || r.Operator() == selection.Equals || r.Operator() == selection.DoubleEquals
}
