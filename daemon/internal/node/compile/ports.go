package compile

import (
	"math/bits"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// portTable is what some rules of a rule set say about every protocol and port.
type portTable struct {
	rows    []portRow // never change once written, since Results read them
	written bool
	set     *ruleSet
	users   int
	// Each user costs a step for each rule, and the table some for each port.
	rules, ports int
	charged      int // how many of its rows count against the rule set's account
}

type portRow struct {
	key tables.PortKey
	row tables.Row
}

// span is a half-open range of points, a point being protocol<<16 | port.
type span struct {
	start, end uint32
	row        tables.Row
}

const pointBits = 24

// smallTable is a number of rows.
const smallTable = 8

func namesPorts(ports []model.Port) bool {
	return slices.ContainsFunc(ports, func(p model.Port) bool { return p.Name != "" })
}

// resolve returns the destination's ports that a named port stands for.
func resolve(port model.Port, destination []model.NamedPort) []model.NamedPort {
	var found []model.NamedPort
	for _, d := range destination {
		if d.Name == port.Name && (port.Protocol == 0 || port.Protocol == d.Protocol) {
			found = append(found, d)
		}
	}
	return found
}

func (c *Compiler) tableID(set *ruleSet, rules []int, destination []model.NamedPort) tables.PortTable {
	h := c.hasher("ports")
	h.number(uint64(set.id))
	h.namedPorts(destination)
	for _, i := range rules {
		h.number(uint64(i))
	}
	return tables.PortTable(h.sum())
}

func countPorts(set *ruleSet, rules []int, destination []model.NamedPort) (n int) {
	for _, i := range rules {
		n += len(set.rules[i].Ports) * max(1, len(set.rules[i].Within)) * (1 + len(destination)/8)
	}
	return n
}

// acquire returns a reference to the table for some rules and a destination's named ports.
func (c *Compiler) acquire(set *ruleSet, rules []int, destination []model.NamedPort) tables.PortTable {
	id := c.tableID(set, rules, destination)
	table := c.portTables.Get(id)
	if table == nil {
		table = &portTable{rows: portRows(id, set, rules, destination), set: set, rules: len(rules), ports: countPorts(set, rules, destination)}
		// Peers decide how many small tables their named ports make, so no account is charged for those rows.
		if set.direction == model.Ingress || destination == nil || len(table.rows) > smallTable {
			table.charged = len(table.rows)
		}
		c.portTables.Set(id, table)
		c.spend(set, cost{table.charged, stepsPerPort * table.ports})
		c.count(cost{rows: len(table.rows) - table.charged})
		c.newTables = append(c.newTables, table)
	}
	table.users++
	c.spend(set, cost{steps: table.rules})
	return id
}

func (c *Compiler) release(id tables.PortTable) {
	table := c.portTables.Get(id)
	c.spend(table.set, cost{steps: -table.rules})
	table.users--
	if table.users > 0 {
		return
	}
	c.portTables.Delete(id)
	c.spend(table.set, cost{table.charged, stepsPerPort * table.ports}.negated())
	c.count(cost{rows: table.charged - len(table.rows)})
	if !table.written {
		table.rows = nil
	}
	for _, r := range table.rows {
		write(c.change.Ports, r.key, tables.Row{})
	}
}

// writeNewTables comes last in an update, since overload discards many tables.
func (c *Compiler) writeNewTables() {
	for _, table := range c.newTables {
		table.written = true
		for _, r := range table.rows {
			write(c.change.Ports, r.key, r.row)
		}
	}
	c.newTables = nil
}

func portRows(id tables.PortTable, set *ruleSet, rules []int, destination []model.NamedPort) []portRow {
	base := tables.EmptyRow
	spans := make([]span, 0, countPorts(set, rules, nil))
	for _, i := range rules {
		r := &set.rules[i]
		if r.AnyPort {
			base = base.Merge(r.row)
		}
		if r.Within == nil {
			spans = appendSpans(spans, r.Ports, destination, r.row)
			continue
		}
		limits := appendSpans(nil, r.Within, destination, r.row)
		for _, s := range appendSpans(nil, r.Ports, destination, r.row) {
			for _, limit := range limits {
				if both := (span{max(s.start, limit.start), min(s.end, limit.end), r.row}); both.start < both.end {
					spans = append(spans, both)
				}
			}
		}
	}

	flat := flatten(spans, base)
	rows := make([]portRow, 0, 1+len(flat)/2)
	if base != tables.EmptyRow {
		rows = append(rows, portRow{tables.PortKey{Table: id}, base})
	}
	for _, s := range flat {
		for s.row != base && s.start < s.end {
			// The largest aligned block that starts here and fits.
			free := min(bits.TrailingZeros32(s.start), bits.Len32(s.end-s.start)-1)
			key := tables.PortKey{Table: id, Protocol: uint8(s.start >> 16), Port: uint16(s.start), Bits: uint8(pointBits - free)}
			rows = append(rows, portRow{key, s.row})
			s.start += 1 << free
		}
	}
	return rows
}

func appendSpans(spans []span, ports []model.Port, destination []model.NamedPort, row tables.Row) []span {
	add := func(protocol model.Protocol, first, last uint16) {
		spans = append(spans, span{uint32(protocol)<<16 + uint32(first), uint32(protocol)<<16 + uint32(last) + 1, row})
	}
	for _, port := range ports {
		if port.Name == "" {
			add(port.Protocol, port.First, port.Last)
		}
		for _, d := range resolve(port, destination) {
			add(d.Protocol, d.Port, d.Port)
		}
	}
	return spans
}

// flatten resolves overlaps: it returns disjoint spans, each with the merged rows over it.
func flatten(spans []span, base tables.Row) []span {
	edges := make([]uint32, 0, 2*len(spans))
	for _, s := range spans {
		edges = append(edges, s.start, s.end)
	}
	slices.Sort(edges)
	edges = slices.Compact(edges)

	// A segment tree, whose leaves are the gaps between edges: spans can nest deeply.
	n := len(edges)
	tree := slices.Repeat([]tables.Row{base}, 2*n)
	for _, s := range spans {
		from, _ := slices.BinarySearch(edges, s.start)
		to, _ := slices.BinarySearch(edges, s.end)
		for from, to = from+n, to+n; from < to; from, to = (from+1)/2, to/2 {
			if from%2 == 1 {
				tree[from] = tree[from].Merge(s.row)
			}
			if to%2 == 1 {
				tree[to-1] = tree[to-1].Merge(s.row)
			}
		}
	}
	for i := 2; i < 2*n; i++ {
		tree[i] = tree[i].Merge(tree[i/2])
	}
	rows := tree[n:]
	flat := make([]span, 0, n)
	for i := 1; i < len(edges); i++ {
		if last := len(flat) - 1; last >= 0 && flat[last].row == rows[i-1] {
			flat[last].end = edges[i]
		} else {
			flat = append(flat, span{edges[i-1], edges[i], rows[i-1]})
		}
	}
	return flat
}
