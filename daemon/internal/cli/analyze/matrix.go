package analyze

import (
	"context"
	"fmt"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Options are what the analyses have in common.
type Options struct {
	// Namespaces, if any, keeps only what concerns one of them.
	Namespaces []string
	// AfterAudit counts the policies in audit mode as enforced.
	AfterAudit bool
	// Progress, if set, is told how many senders have been looked at.
	Progress func(done, total int)
}

func (o Options) covers(namespace string) bool {
	return len(o.Namespaces) == 0 || slices.Contains(o.Namespaces, namespace)
}

// eachPair calls f with the indexes of each pair of ends that o covers and that can connect.
func (o Options) eachPair(ctx context.Context, ends []*End, f func(from, to int, members [][2]*member)) error {
	for i, from := range ends {
		if err := ctx.Err(); err != nil {
			return err
		}
		for k, to := range ends {
			if !o.covers(from.Namespace) && !o.covers(to.Namespace) {
				continue
			}
			if members := pairs(from, to); len(members) > 0 {
				f(i, k, members)
			}
		}
		if o.Progress != nil {
			o.Progress(i+1, len(ends))
		}
	}
	return nil
}

// Matrix says who can reach whom, on which ports.
type Matrix struct {
	Ends []*End
	// Notes say what was assumed or left out.
	Notes []string
	// grid is indexed by sender, then receiver. It is zero for a pair that was not evaluated.
	grid [][]compactCell
}

// compactCell is the compact form of a cell, and can be a map key.
type compactCell struct {
	// One of these is set: sides if all members are evaluated alike.
	sides sides
	mixed *cell
}

func (s compactCell) open() bool {
	return s.mixed != nil && len(s.mixed.ports) > 0 || s.sides != sides{} && len(s.sides.allowed()) > 0
}

func (s compactCell) cell() *cell {
	if s.mixed != nil {
		return s.mixed
	}
	return newCell([]cellCase{{sides: s.sides, ports: s.sides.allowed()}})
}

// cell is the answer for two ends.
type cell struct {
	// ports are open between some of their members, and partial ones not between all.
	ports, partial Ports
	cases          []cellCase
}

// cellCase is one way in which members are evaluated. Most cells have just one.
type cellCase struct {
	example [2]*member
	sides   sides
	ports   Ports
}

// NewMatrix evaluates every pair of ends.
func NewMatrix(ctx context.Context, s *model.State, opts Options) (*Matrix, error) {
	m := &Matrix{Ends: endsOf(s), Notes: notesOn(s, opts)}
	for range m.Ends {
		m.grid = append(m.grid, make([]compactCell, len(m.Ends)))
	}
	e := newEvaluator(s, opts.AfterAudit)
	var cases []cellCase
	return m, opts.eachPair(ctx, m.Ends, func(from, to int, members [][2]*member) {
		cases = cases[:0]
		for _, pair := range members {
			both, ports := e.between(pair)
			if !slices.ContainsFunc(cases, func(c cellCase) bool { return c.sides == both }) {
				cases = append(cases, cellCase{pair, both, ports})
			}
		}
		if len(cases) > 1 {
			m.grid[from][to].mixed = newCell(slices.Clone(cases))
		} else {
			m.grid[from][to].sides = cases[0].sides
		}
	})
}

func newCell(cases []cellCase) *cell {
	c, everywhere := &cell{cases: cases}, allPorts
	for _, one := range cases {
		c.ports, everywhere = c.ports.union(one.ports), everywhere.intersect(one.ports)
	}
	c.partial = c.ports.minus(everywhere)
	return c
}

// Reach is what one end may open to another.
type Reach struct {
	From  string `json:"from"`
	To    string `json:"to"`
	Ports Ports  `json:"ports"`
	// Partial are those of the ports that only some pods, nodes or IP families have.
	Partial Ports `json:"partial,omitempty"`
	// Egress and Ingress say, for people, why each side allows it.
	Egress  []string `json:"egress"`
	Ingress []string `json:"ingress"`
}

// Reaches lists the pairs between which any port is open.
func (m *Matrix) Reaches() []Reach {
	reaches, made := []Reach{}, map[compactCell]Reach{}
	for from, row := range m.grid {
		for to, s := range row {
			if !s.open() {
				continue
			}
			r, known := made[s]
			if !known {
				c := s.cell()
				r = Reach{Ports: c.ports, Partial: c.partial}
				for _, one := range c.cases {
					r.Egress = appendNew(r.Egress, one.sides[model.Egress].reasons(one.ports)...)
					r.Ingress = appendNew(r.Ingress, one.sides[model.Ingress].reasons(one.ports)...)
				}
				made[s] = r
			}
			r.From, r.To = m.Ends[from].Name, m.Ends[to].Name
			reaches = append(reaches, r)
		}
	}
	return reaches
}

func appendNew[T comparable](list []T, more ...T) []T {
	for _, item := range more {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

// notesOn returns the caveats that apply to any answer about s.
func notesOn(s *model.State, opts Options) []string {
	notes := []string{}
	audited := 0
	for p := range s.Policies() {
		if s.Audited(p) && (p.Namespace == "" || opts.covers(p.Namespace)) {
			audited++
		}
	}
	if audited > 0 && opts.AfterAudit {
		notes = append(notes, fmt.Sprintf("policies in audit mode (%d) count as enforced", audited))
	} else if audited > 0 {
		notes = append(notes, fmt.Sprintf("policies in audit mode (%d) are left out; --after-audit counts them as enforced", audited))
	}
	groups := podsByWorkload(s)
	if len(groups) == 0 {
		notes = append(notes, "there are no pods or workloads to evaluate")
	}
	narrow := false
	for net := range termsOf([]*model.State{s}).nets {
		narrow = narrow || net.Bits() > 0
	}
	for _, pods := range groups {
		if narrow && !slices.ContainsFunc(pods, func(p *model.Pod) bool { return len(s.AddrsOf(p)) > 0 }) {
			return append(notes, "some workloads have no address, so only a network of all addresses, without exceptions, is taken to match them")
		}
	}
	return notes
}
