package analyze

import (
	"context"
	"fmt"
	"iter"
	"reflect"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Effect is what a change does to some ports.
type Effect string

// The effects.
const (
	Opens  Effect = "opens"
	Closes Effect = "closes"
)

// Change is a set of ports that opens or closes between two ends.
type Change struct {
	Effect Effect `json:"effect"`
	From   string `json:"from"`
	To     string `json:"to"`
	Ports  Ports  `json:"ports"`
	// Partial are those of the ports that change for only some pods, nodes, backends or IP families.
	Partial Ports `json:"partial,omitempty"`
	// Because says, for people, what decides them afterwards.
	Because []string `json:"because"`
}

// Difference is all that a change does to new connections.
type Difference struct {
	Ends  []*End
	Notes []string

	was, will *evaluator
	answers   *answers
	// samePolicy caches the comparison of two versions of a policy.
	samePolicy map[[2]*model.Policy]bool
}

// Diff compares what is enforced before with what is enforced after. AfterAudit
// applies to after alone, so the end of audit mode is a change like any other.
func Diff(ctx context.Context, before, after *model.State, opts Options) (d *Difference, err error) {
	was, will := newCluster(before), newCluster(after)
	assumeReplicas(was, will)
	placeholders := assumeSelected(was, will)
	ends := endsOf(was, will)
	d = &Difference{
		Ends: ends, Notes: notesOn(will, ends, opts), samePolicy: map[[2]*model.Policy]bool{},
		was: newEvaluator(was, ends, false), will: newEvaluator(will, ends, opts.AfterAudit),
	}
	scopeOf := func(end *End) scope {
		if d.touches(end) {
			return opts.scopeOf(end) | changed
		}
		return opts.scopeOf(end)
	}
	var assumptions []string
	d.answers, err = newAnswers(ctx, newGrouping(ends, scopeOf, inChosenNamespace|changed, opts.narrowUpTo(ends), d.was, d.will), func(from, to *End) answer {
		opens, closes := d.compare(from, to, false)
		if len(opens.Ports)+len(closes.Ports) > 0 && (from.Kind == KindSelector || to.Kind == KindSelector) {
			assumptions = appendNew(assumptions, "a name in parentheses stands for what a selector could match: a pod or namespace with just those labels, and without an address")
		}
		if to.Kind == KindSelector {
			assumptions = appendNew(assumptions, slices.Concat(placeholderNotes(opens.Ports, placeholders), placeholderNotes(closes.Ports, placeholders))...)
		}
		return answer{portsText(opens.Ports, opens.Partial), portsText(closes.Ports, closes.Partial)}
	})
	slices.Sort(assumptions)
	d.Notes = append(d.Notes, assumptions...)
	return d, err
}

// Empty reports whether nothing opens or closes.
func (d *Difference) Empty() bool { return d.answers.count == 0 }

// Opens reports whether any port opens.
func (d *Difference) Opens() bool { return d.answers.opens }

// Table has a row for each pair, or each two sets of ends, and each effect.
func (d *Difference) Table() Table { return d.answers.table(Opens) }

// Changes yields what opens and closes, by sender, then by receiver.
func (d *Difference) Changes() iter.Seq[Change] {
	return func(yield func(Change) bool) {
		for from, to := range d.answers.pairs() {
			opens, closes := d.compare(from, to, true)
			if len(opens.Ports) > 0 && !yield(opens) || len(closes.Ports) > 0 && !yield(closes) {
				return
			}
		}
	}
}

// touches reports whether anything about an end that policy reads has changed.
func (d *Difference) touches(end *End) bool {
	backends := end.backends[d.will.cluster]
	return slices.ContainsFunc(end.members, d.touchesMember) || !slices.EqualFunc(end.backends[d.was.cluster], backends, (*backend).equal) ||
		slices.ContainsFunc(backends, func(b *backend) bool { return d.touchesMember(b.member) })
}

func (d *Difference) touchesMember(m *member) bool {
	was, will := d.was.bound[m], d.will.bound[m]
	switch {
	case was == nil || will == nil:
		return was != will
	case m.onNode:
		return was.receiver.Node.Labels != will.receiver.Node.Labels
	case !m.isPod():
		return false
	default:
		return was.receiver.Pod.Labels != will.receiver.Pod.Labels || was.namedPorts != will.namedPorts ||
			d.was.Namespace(m.pod.Namespace).Labels != d.will.Namespace(m.pod.Namespace).Labels ||
			!slices.EqualFunc(was.policies, will.policies, d.sameRules)
	}
}

func (d *Difference) sameRules(a, b *model.Policy) bool {
	same, known := d.samePolicy[[2]*model.Policy{a, b}]
	if !known {
		same = a == b || a.Tier == b.Tier && reflect.DeepEqual(a.Sides, b.Sides)
		d.samePolicy[[2]*model.Policy{a, b}] = same
	}
	return same
}

// compare returns what opens and what closes between two ends, and if explain is set, why.
func (d *Difference) compare(from, to *End, explain bool) (Change, Change) {
	opens := changeBuilder{Change{Effect: Opens, From: from.Name, To: to.Name}, allPorts}
	closes := changeBuilder{Change{Effect: Closes, From: from.Name, To: to.Name}, allPorts}
	for _, pair := range pairs(from, to) {
		oldSides, oldPorts := d.was.between(pair)
		newSides, newPorts := d.will.between(pair)
		opened, closed := newPorts.minus(oldPorts), oldPorts.minus(newPorts)
		opens.add(opened, opened)
		closes.add(closed, closed)
		if explain {
			opens.explain(opened, oldSides, newSides)
			closes.explain(closed, oldSides, newSides)
		}
	}
	for _, sender := range from.members {
		if to.Kind != KindService {
			break
		}
		// Backends come and go, so a Service is compared by whether none, some or all of them are allowed.
		was, will := newCell(d.was.appendCases(nil, from, sender, to)), newCell(d.will.appendCases(nil, from, sender, to))
		if len(was.cases)+len(will.cases) == 0 {
			continue
		}
		opened, closed := opens.addGain(was, will), closes.addGain(will, was)
		if explain {
			opens.explainService(opened, will)
			closes.explainService(closed, will)
		}
	}
	return opens.done(), closes.done()
}

// changeBuilder gathers a Change from each pair of members.
type changeBuilder struct {
	Change
	// everywhere are the ports that have changed wholly for all of them so far.
	everywhere Ports
}

func (t *changeBuilder) add(ports, wholly Ports) {
	if len(ports) > 0 {
		t.Ports = t.Ports.union(ports)
	}
	t.everywhere = t.everywhere.intersect(wholly)
}

// addGain adds and returns the ports on which more reaches more of a Service's backends than less does.
func (t *changeBuilder) addGain(less, more cell) Ports {
	gained := more.ports.minus(less.ports).union(more.everywhere().minus(less.everywhere()))
	t.add(gained, more.everywhere().minus(less.ports))
	return gained
}

func (t *changeBuilder) done() Change {
	if len(t.Ports) > 0 {
		t.Partial = t.Ports.minus(t.everywhere)
	}
	return t.Change
}

func (t *changeBuilder) explain(ports Ports, before, after sides) {
	for _, dir := range directions {
		switch {
		case len(ports) == 0:
		case before[dir] == nil:
			t.Because = appendNew(t.Because, "one end is new")
		case after[dir] == nil:
			t.Because = appendNew(t.Because, "one end is gone")
		case t.Effect == Opens:
			t.Because = appendNew(t.Because, after[dir].reasons(ports.minus(before[dir].allowed))...)
		default:
			t.Because = appendNew(t.Because, after[dir].reasons(ports.minus(after[dir].allowed))...)
		}
	}
}

func (t *changeBuilder) explainService(ports Ports, after cell) {
	unserved := ports
	for _, one := range after.cases {
		unserved = unserved.minus(one.backend.dialled(allPorts))
		for _, dir := range directions {
			targets := one.backend.targets(ports.intersect(one.ports))
			if t.Effect == Closes {
				targets = one.backend.targets(ports).minus(one.sides[dir].allowed)
			}
			for _, reason := range one.sides[dir].reasons(targets) {
				t.Because = appendNew(t.Because, fmt.Sprintf("to %s on %s: %s", one.backend.member, targets, reason))
			}
		}
	}
	if len(unserved) > 0 {
		t.Because = appendNew(t.Because, "no backend serves "+unserved.String())
	}
}
