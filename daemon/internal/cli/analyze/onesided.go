package analyze

import (
	"context"
	"slices"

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
	from, to *End
	ports    Ports
	by       *side
}

// oneSidedRules finds rules whose connections the other end's policy denies.
// A rule for whole namespaces is reported only if none of its connections works.
func (l *linter) oneSidedRules(ctx context.Context) error {
	uses := map[ruleAt]*ruleUse{}
	// A rule can be of use outside the chosen namespaces.
	everywhere := Options{Progress: l.opts.Progress}
	err := everywhere.eachPair(ctx, l.workloads, func(from, to int, members [][2]*member) {
		for _, pair := range members {
			both, allowed := l.evaluator.between(pair)
			for dir, s := range both {
				for _, r := range s.decisions {
					if !r.Allowed || r.Reason != policy.ByRule {
						continue
					}
					if uses[r.at()] == nil {
						uses[r.at()] = &ruleUse{}
					}
					l.recordUse(uses[r.at()], r, pair, allowed, blockedPair{l.workloads[from], l.workloads[to], r.ports, both[1-dir]})
				}
			}
		}
	})
	for at := range rulesOf(l.policies...) {
		if f := uses[at]; f != nil && len(f.named) > 0 {
			l.reportBlocked(at, f.named)
		} else if f != nil && !f.works && len(f.blocked) > 0 {
			l.reportBlocked(at, f.blocked)
		}
	}
	return err
}

func (l *linter) recordUse(f *ruleUse, r portDecision, pair [2]*member, allowed Ports, s blockedPair) {
	if len(allowed) > 0 && len(allowed.intersect(r.ports)) > 0 {
		f.works = true
		return
	}
	if !l.opts.covers(s.from.Namespace) && !l.opts.covers(s.to.Namespace) || s.from == s.to {
		return
	}
	_, other := query(l.evaluator.bind(pair[0]), l.evaluator.bind(pair[1])).Ends(r.dir)
	for _, peer := range r.at().rule().Peers {
		switch {
		case peer.Pods == nil || !peer.Pods.Matches(l.state.Namespace(other.Pod.Namespace), other.Pod.Labels):
		case !peer.Pods.Pods.Empty():
			f.named = append(f.named, s)
		case !f.works:
			f.blocked = append(f.blocked, s)
		}
	}
}

func (l *linter) reportBlocked(at ruleAt, blocked []blockedPair) {
	var names []string
	for _, s := range blocked {
		names = append(names, s.from.Name+" -> "+s.to.Name)
	}
	first := blocked[0]
	l.report(CheckOneSided, at.policy, at.path(), "it allows %s, but the other side denies %s: %s",
		some(slices.Compact(names)), first.ports, some(first.by.reasons(first.ports)))
}
