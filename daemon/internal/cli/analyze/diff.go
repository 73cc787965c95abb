package analyze

import (
	"context"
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
	// Partial are those of the ports that change for only some pods, nodes or IP families.
	Partial Ports `json:"partial,omitempty"`
	// Because says, for people, what decides them afterwards.
	Because []string `json:"because"`
}

// Difference is all that a change does to new connections.
type Difference struct {
	Ends    []*End   `json:"ends"`
	Changes []Change `json:"changes"`
	Notes   []string `json:"notes"`
}

// Diff compares what is enforced before with what is enforced after. AfterAudit
// applies to after alone, so the end of audit mode is a change like any other.
func Diff(ctx context.Context, before, after *model.State, opts Options) (*Difference, error) {
	d := &Difference{Ends: endsOf(before, after), Changes: []Change{}, Notes: notesOn(after, opts)}
	was, will := newEvaluator(before, false), newEvaluator(after, opts.AfterAudit)
	return d, opts.eachPair(ctx, d.Ends, func(from, to int, members [][2]*member) {
		opens, closes := changeBuilder{Change: Change{Effect: Opens}}, changeBuilder{Change: Change{Effect: Closes}}
		for _, pair := range members {
			oldSides, oldPorts := was.between(pair)
			newSides, newPorts := will.between(pair)
			var opened, closed Ports
			if !slices.Equal(oldPorts, newPorts) {
				opened, closed = newPorts.minus(oldPorts), oldPorts.minus(newPorts)
			}
			opens.add(opened, oldSides, newSides)
			closes.add(closed, oldSides, newSides)
		}
		for _, t := range []changeBuilder{opens, closes} {
			if len(t.Ports) > 0 {
				t.From, t.To = d.Ends[from].Name, d.Ends[to].Name
				for _, ports := range t.each {
					t.Partial = t.Partial.union(t.Ports.minus(ports))
				}
				d.Changes = append(d.Changes, t.Change)
			}
		}
	})
}

// changeBuilder gathers a Change from each pair of members.
type changeBuilder struct {
	Change
	each []Ports
}

func (t *changeBuilder) add(ports Ports, before, after sides) {
	t.each = append(t.each, ports)
	if len(ports) == 0 {
		return
	}
	t.Ports = t.Ports.union(ports)
	for _, dir := range directions {
		switch {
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
