package analyze

import (
	"cmp"
	"context"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// ruleUse is what the other side does with the connections that a rule accepts.
type ruleUse struct {
	works bool
	// The pairs of which nothing gets through are in named if the rule selects
	// the peer by its labels, and in blocked if it selects a whole namespace.
	blocked, named []blockedPair
}

type blockedPair struct {
	sample
	ports Ports
	by    *side
}

// oneSidedRules finds rules whose connections the other end's policy denies.
// A rule for whole namespaces is reported only if none of its connections works.
func (l *linter) oneSidedRules(ctx context.Context) error {
	peerSets := map[string]endSet{}
	for at := range rulesOf(l.policies...) {
		rule := at.rule()
		if rule.Action != model.Accept || !slices.ContainsFunc(rule.Peers, func(p model.Peer) bool { return p.Pods != nil }) {
			continue
		}
		key, peers := appendInts(nil, int(at.dir)), [][]*boundMember{}
		for i := range rule.Peers {
			set := l.matching(&rule.Peers[i])
			key, peers = appendInts(key, set.id), append(peers, set.members)
		}
		if _, known := peerSets[string(key)]; !known {
			peerSets[string(key)] = l.workloadsOf(1-at.dir, slices.Concat(peers...))
		}
		var sets [2]endSet
		sets[at.dir], sets[1-at.dir] = l.workloadsOf(at.dir, l.subjects[at.policy]), peerSets[string(key)]
		if !slices.ContainsFunc(sets[:], l.coversAny) {
			continue
		}
		var use ruleUse
		if err := l.grouping.eachSample(ctx, sets[model.Egress], sets[model.Ingress], func(s sample) { l.recordUse(&use, at, s) }); err != nil {
			return err
		}
		if len(use.named) > 0 {
			l.reportBlocked(at, use.named)
		} else if !use.works && len(use.blocked) > 0 {
			l.reportBlocked(at, use.blocked)
		}
	}
	return nil
}

func (l *linter) workloadsOf(dir model.Direction, members []*boundMember) endSet {
	var ends []int
	for _, b := range members {
		if own := l.grouping.endsOf[b.member]; b.isPod() && len(own) > 0 {
			ends = append(ends, own[0])
		}
	}
	return l.grouping.setOf(dir, ends)
}

func (l *linter) coversAny(set endSet) bool {
	return slices.ContainsFunc(set.groups, func(group []int) bool { return l.opts.covers(l.ends[group[0]].Namespace) })
}

func (l *linter) recordUse(use *ruleUse, at ruleAt, s sample) {
	from, to := l.ends[s.from], l.ends[s.to]
	for _, pair := range pairs(from, to) {
		both, allowed := l.between(pair)
		own := both[at.dir].decisions
		i := slices.IndexFunc(own, func(r portDecision) bool { return r.Reason == policy.ByRule && r.at() == at })
		if i < 0 {
			continue
		}
		if len(allowed.intersect(own[i].ports)) > 0 {
			use.works = true
			continue
		}
		if !l.opts.covers(from.Namespace) && !l.opts.covers(to.Namespace) || from == to {
			continue
		}
		_, other := query(l.bound[pair[0]], l.bound[pair[1]]).Ends(at.dir)
		for _, peer := range at.rule().Peers {
			switch {
			case peer.Pods == nil || !peer.Pods.Matches(l.Namespace(other.Pod.Namespace), other.Pod):
			case !peer.Pods.Pods.Empty():
				use.named = append(use.named, blockedPair{s, own[i].ports, both[1-at.dir]})
			default:
				use.blocked = append(use.blocked, blockedPair{s, own[i].ports, both[1-at.dir]})
			}
		}
	}
}

func (l *linter) reportBlocked(at ruleAt, blocked []blockedPair) {
	slices.SortStableFunc(blocked, func(a, b blockedPair) int { return cmp.Or(a.from-b.from, a.to-b.to) })
	var names []string
	total := 0
	for _, s := range slices.CompactFunc(blocked, func(a, b blockedPair) bool { return a.sample == b.sample }) {
		names, total = append(names, l.ends[s.from].Name+" -> "+l.ends[s.to].Name), total+s.count
	}
	first := blocked[0]
	l.report(CheckOneSided, at.policy, at.path(), "it allows %s, but the other side denies %s: %s",
		someOf(names, total), first.ports, some(first.by.reasons(first.ports)))
}
