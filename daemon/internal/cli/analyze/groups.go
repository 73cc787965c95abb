package analyze

import (
	"context"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// grouping saves evaluating every pair of ends.
//
// Most peers in rules are narrow: they apply to few pairs, which are singled out
// and evaluated one by one. Only the wide peers decide about the other pairs. So
// ends that have the same rules with wide peers, and that the same wide peers match,
// form a group, and one pair answers for two groups. It gives their ports, but
// not their reasons, since equal rules may come from different policies.
//
// Arrays are indexed by direction: egress for senders, and ingress for receivers.
type grouping struct {
	ends    []*End
	groupOf [2][]int
	// singled lists for each end, in order, the other ends of its pairs that are singled out.
	singled [2][][]int
	scopes  []scope
	// needed is what a pair's ends must have between them for it to be evaluated.
	needed scope
	// endsOf lists the end that has a member, and the Services that it is a backend of.
	endsOf map[*member][]int
}

// scope says why an end is of interest. Ends of different scopes are never in one group.
type scope uint8

const (
	inChosenNamespace scope = 1 << iota
	changed
)

// newGrouping groups ends that none of the evaluators tells apart. A peer is
// narrow if it applies to at most narrow pairs.
func newGrouping(ends []*End, scopeOf func(*End) scope, needed scope, narrow int, evaluators ...*evaluator) *grouping {
	g := &grouping{ends: ends, needed: needed, endsOf: map[*member][]int{}}
	for i, end := range ends {
		g.scopes = append(g.scopes, scopeOf(end))
		for _, m := range end.members {
			g.endsOf[m] = append(g.endsOf[m], i)
		}
		for _, backends := range end.backends {
			for _, b := range backends {
				g.endsOf[b.member] = appendNew(g.endsOf[b.member], i)
			}
		}
	}
	g.singled = [2][][]int{make([][]int, len(ends)), make([][]int, len(ends))}
	for m := range g.endsOf {
		// A pod does not connect to itself, so these pairs are like no others.
		g.singleOut(m, m)
	}
	var classes [][2]map[*member]int
	for _, e := range evaluators {
		classes = append(classes, g.classify(e, narrow))
	}
	for _, dir := range directions {
		groups := numbering{}
		for i, end := range ends {
			slices.Sort(g.singled[dir][i])
			g.singled[dir][i] = slices.Compact(g.singled[dir][i])
			key := appendInts([]byte(end.Kind), int(g.scopes[i]))
			g.groupOf[dir] = append(g.groupOf[dir], groups.of(appendParts(key, end, dir, evaluators, classes)))
		}
	}
	return g
}

// numbering gives each distinct key a number, from 1.
type numbering map[string]int

func (n numbering) of(key []byte) int {
	if n[string(key)] == 0 {
		n[string(key)] = len(n) + 1
	}
	return n[string(key)]
}

// appendParts adds the classes of an end's members or backends to a key.
func appendParts(key []byte, end *End, dir model.Direction, evaluators []*evaluator, classes [][2]map[*member]int) []byte {
	var parts []string
	for _, m := range end.members {
		var part []byte
		for _, class := range classes {
			part = appendInts(part, class[dir][m])
		}
		parts = append(parts, string(appendInts(part, m.addr.BitLen())))
	}
	for i, e := range evaluators {
		for _, b := range end.backends[e.cluster] {
			part := appendInts(nil, i, classes[i][dir][b.member], b.addr.BitLen())
			for _, port := range b.ports {
				part = appendInts(part, port.dialled, port.target)
			}
			parts = append(parts, string(part))
		}
	}
	slices.Sort(parts)
	for _, part := range slices.Compact(parts) {
		key = append(appendInts(key, len(part)), part...)
	}
	return key
}

func (g *grouping) wanted(from, to int) bool {
	return g.ends[from].sends() && (g.scopes[from]|g.scopes[to])&g.needed == g.needed
}

func (g *grouping) singleOut(sender, receiver *member) {
	for _, from := range g.endsOf[sender] {
		for _, to := range g.endsOf[receiver] {
			if g.wanted(from, to) {
				g.singled[model.Egress][from] = append(g.singled[model.Egress][from], to)
				g.singled[model.Ingress][to] = append(g.singled[model.Ingress][to], from)
			}
		}
	}
}

func (g *grouping) isSingled(from, to int) bool {
	_, found := slices.BinarySearch(g.singled[model.Egress][from], to)
	return found
}

// endSet is some ends, in order, and the same by group.
type endSet struct {
	ends   []int
	groups [][]int
}

func (g *grouping) setOf(dir model.Direction, ends []int) endSet {
	slices.Sort(ends)
	set, position := endSet{ends: slices.Compact(ends)}, map[int]int{}
	for _, end := range set.ends {
		group := g.groupOf[dir][end]
		if _, known := position[group]; !known {
			position[group], set.groups = len(set.groups), append(set.groups, nil)
		}
		set.groups[position[group]] = append(set.groups[position[group]], end)
	}
	return set
}

// sample is a pair of ends that answers for count pairs.
type sample struct {
	from, to, count int
	singled         bool
}

// eachSample covers all wanted pairs of senders and receivers. It calls f for each that is
// singled out, and then for one of the others between each two groups.
func (g *grouping) eachSample(ctx context.Context, senders, receivers endSet, f func(sample)) error {
	singled := map[[2]int]int{}
	sets, dir := [2]endSet{model.Egress: senders, model.Ingress: receivers}, model.Egress
	if len(receivers.ends) < len(senders.ends) {
		dir = model.Ingress
	}
	for _, end := range sets[dir].ends {
		for _, other := range g.singled[dir][end] {
			var pair [2]int
			pair[dir], pair[1-dir] = end, other
			if _, found := slices.BinarySearch(sets[1-dir].ends, other); found {
				from, to := pair[model.Egress], pair[model.Ingress]
				singled[g.groupsOf(from, to)]++
				f(sample{from, to, 1, true})
			}
		}
	}
	for _, from := range senders.groups {
		if err := ctx.Err(); err != nil {
			return err
		}
		for _, to := range receivers.groups {
			if count := len(from)*len(to) - singled[g.groupsOf(from[0], to[0])]; count > 0 && g.wanted(from[0], to[0]) {
				f(g.sampleOf(from, to, count))
			}
		}
	}
	return nil
}

func (g *grouping) groupsOf(from, to int) [2]int {
	return [2]int{g.groupOf[model.Egress][from], g.groupOf[model.Ingress][to]}
}

// sampleOf returns the first of the count pairs that are not singled out.
func (g *grouping) sampleOf(senders, receivers []int, count int) sample {
	for i := 0; ; i++ {
		if from, to := senders[i/len(receivers)], receivers[i%len(receivers)]; !g.isSingled(from, to) {
			return sample{from, to, count, false}
		}
	}
}
