package analyze

import (
	"context"
	"iter"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Options are what the analyses have in common.
type Options struct {
	// Namespaces, if any, keeps only what concerns one of them.
	Namespaces []string
	// AfterAudit counts the policies in audit mode as enforced.
	AfterAudit bool
	// Running is set if the objects are a cluster's own. Observed is then its reports, if it has any.
	Running  bool
	Observed []Observed

	// narrow, if set, replaces the bound that narrowUpTo chooses. No answer depends on it.
	narrow *int
}

func (o Options) covers(namespace string) bool {
	return len(o.Namespaces) == 0 || slices.Contains(o.Namespaces, namespace)
}

func (o Options) scopeOf(end *End) scope {
	if o.covers(end.Namespace) {
		return inChosenNamespace
	}
	return 0
}

// narrowUpTo balances the two costs: a narrow peer adds its pairs, and a wide one may add a group.
func (o Options) narrowUpTo(ends []*End) int {
	if o.narrow != nil {
		return *o.narrow
	}
	return max(len(ends)/4, 1000)
}

// Matrix says who can reach whom, on which ports.
type Matrix struct {
	Ends []*End
	// Notes say what was assumed or left out.
	Notes []string

	opts      Options
	evaluator *evaluator
	answers   *answers
}

// NewMatrix finds the ports that are open between each two ends.
func NewMatrix(ctx context.Context, s *model.State, opts Options) (m *Matrix, err error) {
	c := newCluster(s)
	ends := endsOf(c)
	e := newEvaluator(c, ends, opts.AfterAudit)
	m = &Matrix{Ends: ends, Notes: notesOn(c, ends, opts), opts: opts, evaluator: e}
	m.answers, err = newAnswers(ctx, newGrouping(ends, opts.scopeOf, inChosenNamespace, opts.narrowUpTo(ends), e), func(from, to *End) answer {
		found := e.cell(from, to)
		return answer{open: portsText(found.ports, found.partial)}
	})
	return m, err
}

// Table has a row for each pair, or each two sets of ends, between which any port is open.
func (m *Matrix) Table() Table { return m.answers.table("") }

// Reach is what one end may open to another.
type Reach struct {
	From  string `json:"from"`
	To    string `json:"to"`
	Ports Ports  `json:"ports"`
	// Partial are those of the ports that only some pods, nodes, backends or IP families have.
	Partial Ports `json:"partial,omitempty"`
	// Egress and Ingress say, for people, why each side allows it.
	Egress  []string `json:"egress"`
	Ingress []string `json:"ingress"`
}

// Reaches yields the pairs between which any port is open.
func (m *Matrix) Reaches() iter.Seq[Reach] {
	return func(yield func(Reach) bool) {
		for from, to := range m.answers.pairs() {
			if !yield(m.evaluator.reach(from, to)) {
				return
			}
		}
	}
}

func (e *evaluator) reach(from, to *End) Reach {
	c := e.cell(from, to)
	r := Reach{From: from.Name, To: to.Name, Ports: c.ports, Partial: c.partial}
	for _, one := range c.cases {
		targets := one.backend.targets(one.ports)
		r.Egress = appendNew(r.Egress, one.sides[model.Egress].reasons(targets)...)
		r.Ingress = appendNew(r.Ingress, one.sides[model.Ingress].reasons(targets)...)
	}
	return r
}

func appendNew[T comparable](list []T, more ...T) []T {
	for _, item := range more {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}
