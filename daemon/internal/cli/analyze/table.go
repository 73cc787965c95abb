package analyze

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Table is a matrix or a difference, shortened for people.
type Table struct {
	Rows []Row
	// Groups are those that the rows name. A row for two ends takes precedence over one for their groups.
	Groups []Group
}

// Row is one line of a table. Only a difference has effects. A row without ports
// takes a pair out of what is said of its groups.
type Row struct {
	From, To string
	Effect   Effect
	Ports    string
}

// Group names many ends that have the same rows.
type Group struct {
	Name    string
	Members []string
}

// A table names groups only if it would have too many pairs or rows otherwise.
const (
	mostPairs     = 50_000
	mostRows      = 1000
	smallestGroup = 8
)

func (a *answers) table(opens Effect) Table {
	if a.count <= mostPairs {
		if t := a.tableWith(opens, len(a.ends)+1); len(t.Rows) <= mostRows {
			return t
		}
	}
	return a.tableWith(opens, smallestGroup)
}

// tableWith names the groups that have at least smallest ends. It numbers them on from the last end.
func (a *answers) tableWith(opens Effect, smallest int) Table {
	var groups [][]int
	// named is indexed by direction, then by group. It holds the group's number, or those of its ends.
	named := [2]map[int][]int{{}, {}}
	for _, dir := range directions {
		for _, alike := range a.alikeGroups(dir) {
			var ends []int
			for _, group := range alike {
				ends = append(ends, a.members[dir][group]...)
			}
			slices.Sort(ends)
			named[dir][alike[0]] = ends
			if len(ends) >= smallest {
				i := slices.IndexFunc(groups, func(other []int) bool { return slices.Equal(other, ends) })
				if i < 0 {
					i, groups = len(groups), append(groups, ends)
				}
				named[dir][alike[0]] = []int{len(a.ends) + i}
			}
		}
	}
	cells := a.cells(named)
	n := newNamer(a.ends)
	name := func(i int) string {
		if i < len(a.ends) {
			return a.ends[i].Name
		}
		return fmt.Sprint("@", i-len(a.ends)+1)
	}
	var t Table
	for _, pair := range slices.SortedFunc(maps.Keys(cells), func(a, b [2]int) int { return cmp.Or(a[0]-b[0], a[1]-b[1]) }) {
		from, to, found := name(pair[0]), name(pair[1]), cells[pair]
		if found.open != "" {
			t.Rows = append(t.Rows, Row{from, to, opens, found.open})
		}
		if found.closed != "" {
			t.Rows = append(t.Rows, Row{from, to, Closes, found.closed})
		}
		if found == (answer{}) {
			t.Rows = append(t.Rows, Row{From: from, To: to})
		}
	}
	t.Rows = n.fold(t.Rows)
	for i, ends := range groups {
		group := Group{Name: name(len(a.ends) + i)}
		var rows []Row
		for _, end := range ends {
			rows = append(rows, Row{From: name(end)})
		}
		for _, row := range n.fold(rows) {
			group.Members = append(group.Members, row.From)
		}
		t.Groups = append(t.Groups, group)
	}
	return t
}

// alikeGroups gathers the groups of one kind that have the same answers. It leaves out those that have none.
func (a *answers) alikeGroups(dir model.Direction) [][]int {
	keys, texts := map[int][]byte{}, numbering{}
	for _, from := range slices.Sorted(maps.Keys(a.byGroup)) {
		for _, to := range slices.Sorted(maps.Keys(a.byGroup[from])) {
			pair, found := [2]int{model.Egress: from, model.Ingress: to}, a.byGroup[from][to]
			keys[pair[dir]] = appendInts(keys[pair[dir]], pair[1-dir], texts.of([]byte(found.open)), texts.of([]byte(found.closed)))
		}
	}
	var alike [][]int
	numbers := numbering{}
	for _, group := range slices.Sorted(maps.Keys(keys)) {
		i := numbers.of(append(keys[group], a.ends[a.members[dir][group][0]].Kind...)) - 1
		if i == len(alike) {
			alike = append(alike, nil)
		}
		alike[i] = append(alike[i], group)
	}
	return alike
}

// cells returns the answers between the ends and groups in named, and then the pairs that differ.
func (a *answers) cells(named [2]map[int][]int) map[[2]int]answer {
	cells := map[[2]int]answer{}
	for senders, row := range a.byGroup {
		for receivers, found := range row {
			for _, from := range named[model.Egress][senders] {
				for _, to := range named[model.Ingress][receivers] {
					cells[[2]int{from, to}] = found
				}
			}
		}
	}
	for from, row := range a.byEnd {
		for to, found := range row {
			_, listed := cells[[2]int{from, to}]
			if found == (answer{}) && (listed || a.onlyItself(from, to)) {
				delete(cells, [2]int{from, to})
			} else {
				cells[[2]int{from, to}] = found
			}
		}
	}
	return cells
}

// onlyItself reports whether a pair is a standalone pod with itself, or with a Service that has no other backend.
func (a *answers) onlyItself(from, to int) bool {
	sender, receiver := a.ends[from], a.ends[to]
	for _, backends := range receiver.backends {
		if slices.ContainsFunc(backends, func(b *backend) bool { return !slices.Contains(sender.members, b.member) }) {
			return false
		}
	}
	return sender.Workload == "" && (from == to || receiver.Kind == KindService)
}

// namer shortens the names in rows.
type namer struct {
	byName map[string]*End
	// size counts the ends under each wildcard.
	size map[string]int
}

func newNamer(ends []*End) namer {
	n := namer{map[string]*End{}, map[string]int{}}
	for _, end := range ends {
		n.byName[end.Name] = end
		n.size[end.wildcard()]++
	}
	return n
}

// wildcard returns the name for all ends of this kind in the namespace, if there is one.
func (e *End) wildcard() string {
	switch {
	case e != nil && e.Kind == KindWorkload:
		return e.Namespace + "/*"
	case e != nil && e.Kind == KindService:
		return servicePrefix + e.Namespace + "/*"
	default:
		return ""
	}
}

// fold joins rows that differ only in naming every workload, or every Service, of a namespace.
func (n namer) fold(rows []Row) []Row {
	rows = n.foldColumn(rows, func(r *Row) (name, other *string) { return &r.To, &r.From })
	rows = n.foldColumn(rows, func(r *Row) (name, other *string) { return &r.From, &r.To })
	for i := range rows {
		for _, name := range []*string{&rows[i].From, &rows[i].To} {
			if end := n.byName[*name]; end != nil && len(end.Except) > 0 {
				*name = "rest of " + *name
			}
		}
	}
	return rows
}

func (n namer) foldColumn(rows []Row, column func(*Row) (name, other *string)) (kept []Row) {
	const fewest = 3
	folded, count := slices.Clone(rows), map[Row]int{}
	for i := range folded {
		name, _ := column(&folded[i])
		*name = n.byName[*name].wildcard()
		count[folded[i]]++
	}
	done := map[Row]bool{}
	for i, row := range folded {
		wildcard, other := column(&folded[i])
		complete := n.size[*wildcard]
		if end := n.byName[*other]; end.wildcard() == *wildcard && end != nil && end.Kind == KindWorkload && end.Workload == "" {
			complete-- // a standalone pod has no row for itself
		}
		if *wildcard == "" || n.size[*wildcard] < fewest || count[row] != complete {
			kept = append(kept, rows[i])
		} else if !done[row] {
			done[row], kept = true, append(kept, row)
		}
	}
	return kept
}
