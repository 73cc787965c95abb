package analyze

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// answer is what a table says of a pair: the ports that are open or that open, and those that close.
type answer struct{ open, closed string }

func portsText(ports, partial Ports) string {
	switch {
	case len(ports) == 0:
		return ""
	case len(partial) == 0:
		return ports.String()
	case slices.Equal(ports, partial):
		return fmt.Sprintf("%s (partly)", ports)
	default:
		return fmt.Sprintf("%s (partly: %s)", ports, partial)
	}
}

// answers holds the answer for every pair of ends, in far less space than there are pairs.
type answers struct {
	*grouping
	// byGroup is indexed by the sender's group, then by the receiver's. It lacks empty answers.
	byGroup map[int]map[int]answer
	// byEnd is indexed by ends, and has the pairs that differ from their groups.
	byEnd map[int]map[int]answer
	// members lists each group's ends.
	members [2]map[int][]int
	// count is how many pairs have an answer, and opens whether any has open ports.
	count int
	opens bool
}

func newAnswers(ctx context.Context, g *grouping, evaluate func(from, to *End) answer) (*answers, error) {
	a := &answers{grouping: g, byGroup: map[int]map[int]answer{}, byEnd: map[int]map[int]answer{}, members: [2]map[int][]int{{}, {}}}
	var all []int
	for end := range g.ends {
		all = append(all, end)
		for _, dir := range directions {
			a.members[dir][g.groupOf[dir][end]] = append(a.members[dir][g.groupOf[dir][end]], end)
		}
	}
	err := g.eachSample(ctx, g.setOf(model.Egress, all), g.setOf(model.Ingress, all), func(s sample) {
		found := evaluate(g.ends[s.from], g.ends[s.to])
		if found != (answer{}) {
			a.count, a.opens = a.count+s.count, a.opens || found.open != ""
		}
		if s.singled {
			put(a.byEnd, s.from, s.to, found)
		} else if groups := g.groupsOf(s.from, s.to); found != (answer{}) {
			put(a.byGroup, groups[0], groups[1], found)
		}
	})
	for from, row := range a.byEnd {
		maps.DeleteFunc(row, func(to int, own answer) bool {
			groups := g.groupsOf(from, to)
			return own == a.byGroup[groups[0]][groups[1]]
		})
	}
	return a, err
}

func put(table map[int]map[int]answer, from, to int, value answer) {
	if table[from] == nil {
		table[from] = map[int]answer{}
	}
	table[from][to] = value
}

// pairs yields each pair that has an answer, by sender and then by receiver.
func (a *answers) pairs() iter.Seq2[*End, *End] {
	return func(yield func(*End, *End) bool) {
		for from := range a.ends {
			receivers := slices.Collect(maps.Keys(a.byEnd[from]))
			for group := range a.byGroup[a.groupOf[model.Egress][from]] {
				receivers = append(receivers, a.members[model.Ingress][group]...)
			}
			slices.Sort(receivers)
			for _, to := range slices.Compact(receivers) {
				own, differs := a.byEnd[from][to]
				if (!differs || own != answer{}) && !yield(a.ends[from], a.ends[to]) {
					return
				}
			}
		}
	}
}
