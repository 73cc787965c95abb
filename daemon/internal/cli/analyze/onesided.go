package analyze

import (
	"context"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/policy"
)

// fate is what the other side does with the connections that a rule accepts.
type fate struct {
	works bool
	// stopped are the pairs of which nothing gets through, and named those
	// among them whose peer the rule picks by its labels.
	stopped, named []stop
}

type stop struct {
	from, to *End
	ports    Ports
	by       *side
}

// oneSidedRules finds rules whose connections the other end's policy denies.
// A rule for whole namespaces is meant loosely, so it counts only if it is of no use at all.
func (l *linter) oneSidedRules(ctx context.Context) error {
	fates := map[ruleAt]*fate{}
	// A rule can be of use outside the chosen namespaces.
	everywhere := Options{Progress: l.opts.Progress}
	err := everywhere.eachPair(ctx, l.workloads, func(from, to int, members [][2]*member) {
		for _, pair := range members {
			both, allowed := l.judge.between(pair)
			for dir, s := range both {
				for _, r := range s.rulings {
					if !r.Allowed || r.Reason != policy.ByRule {
						continue
					}
					if fates[r.at()] == nil {
						fates[r.at()] = &fate{}
					}
					l.follow(fates[r.at()], r, pair, allowed, stop{l.workloads[from], l.workloads[to], r.ports, both[1-dir]})
				}
			}
		}
	})
	for at := range rulesOf(l.policies...) {
		if f := fates[at]; f != nil && len(f.named) > 0 {
			l.reportStops(at, f.named)
		} else if f != nil && !f.works && len(f.stopped) > 0 {
			l.reportStops(at, f.stopped)
		}
	}
	return err
}

func (l *linter) follow(f *fate, r ruling, pair [2]*member, allowed Ports, s stop) {
	if len(allowed) > 0 && len(allowed.intersect(r.ports)) > 0 {
		f.works = true
		return
	}
	if !l.opts.covers(s.from.Namespace) && !l.opts.covers(s.to.Namespace) || s.from == s.to {
		return
	}
	_, other := query(l.judge.actor(pair[0]), l.judge.actor(pair[1])).Ends(r.dir)
	for _, peer := range r.at().rule().Peers {
		switch {
		case peer.Pods == nil || !peer.Pods.Matches(l.state.Namespace(other.Pod.Namespace), other.Pod.Labels):
		case !peer.Pods.Pods.Empty():
			f.named = append(f.named, s)
		case !f.works:
			f.stopped = append(f.stopped, s)
		}
	}
}

func (l *linter) reportStops(at ruleAt, stops []stop) {
	var names []string
	for _, s := range stops {
		names = append(names, s.from.Name+" -> "+s.to.Name)
	}
	first := stops[0]
	l.report(CheckOneSided, at.policy, at.path(), "it allows %s, but the other side denies %s: %s",
		some(slices.Compact(names)), first.ports, some(first.by.reasons(first.ports)))
}
