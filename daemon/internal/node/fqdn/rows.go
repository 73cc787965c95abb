package fqdn

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// unusedFor is how long a port table outlives its last user. No epoch tells a
// program that has just found it to start again, so it must still be there.
const unusedFor = time.Second

var errNoRows = errors.New("the learned addresses need more rows of ports than the node has for them, so further ones are denied")

// rows keeps the kernel's table of names, and the port tables that it leads to.
type rows struct {
	datapath   *datapath.Datapath
	names      map[tables.NameKey]tables.NameTables
	portTables map[tables.PortTable]*portTable
	portRows   int
	full       bool // a table did not fit since the last collection
	unwritten  tables.Tables
	tookOver   bool
}

type portTable struct {
	rows     map[tables.PortKey]tables.Row
	users    int
	lastUsed time.Time
}

func newRows(dp *datapath.Datapath) *rows {
	return &rows{
		datapath: dp, unwritten: tables.New(),
		names: map[tables.NameKey]tables.NameTables{}, portTables: map[tables.PortTable]*portTable{},
	}
}

// set gives an address the rows for the names that led to it, or with nil takes them away.
func (r *rows) set(rules *compile.Domains, pod model.PodID, addr netip.Addr, names *model.Names) {
	key := tables.NameKey{RuleSet: rules.RuleSet, Owner: compile.Salt(r.datapath.Salt()).Owner(pod), Addr: addr}
	before, now := r.names[key], tables.NameTables{}
	if names != nil {
		now.Opening = r.acquire(rules, names.Fresh)
		now.Ongoing = r.acquire(rules, slices.Concat(names.Fresh, names.Expired))
		if now.Ongoing == 0 && r.full {
			now.Ongoing = before.Ongoing // open connections keep what they had
			r.use(now.Ongoing, 1)
		}
	}
	r.use(before.Opening, -1)
	r.use(before.Ongoing, -1)
	if now == before {
		return
	}
	r.names[key], r.unwritten.Names[key] = now, now
	if now == (tables.NameTables{}) {
		delete(r.names, key)
	}
}

func (r *rows) acquire(rules *compile.Domains, names []string) tables.PortTable {
	id, makeRows := rules.Table(names)
	if id != 0 && r.portTables[id] == nil {
		table := &portTable{rows: makeRows()}
		if r.portRows+len(table.rows) > tables.MaxLearnedRows {
			r.full = true
			return 0
		}
		r.portTables[id] = table
		r.portRows += len(table.rows)
		maps.Copy(r.unwritten.Ports, table.rows)
	}
	r.use(id, 1)
	return id
}

func (r *rows) use(id tables.PortTable, users int) {
	if table := r.portTables[id]; table != nil {
		table.users += users
		table.lastUsed = time.Now()
	}
}

// collect frees the port tables that have gone unused, and fails if any has been refused since it last ran.
func (r *rows) collect() error {
	for id, table := range r.portTables {
		if table.users == 0 && time.Since(table.lastUsed) > unusedFor {
			delete(r.portTables, id)
			r.portRows -= len(table.rows)
			for key := range table.rows {
				r.unwritten.Ports[key] = tables.Row{}
			}
		}
	}
	if r.full {
		r.full = false
		return errNoRows
	}
	return nil
}

// takeOver deletes the rows of an earlier daemon that this one has not written again. It does so once.
func (r *rows) takeOver() {
	if r.tookOver {
		return
	}
	have, err := r.datapath.ReadNames()
	if err != nil {
		return
	}
	r.unwritten, r.tookOver = tables.Diff(have, r.tables()), true
	_ = r.write()
}

// write keeps a change that fails, for the next call.
func (r *rows) write() error {
	if r.unwritten.Len() == 0 {
		return nil
	}
	err := r.datapath.ApplyNames(r.unwritten)
	if err == nil {
		r.unwritten = tables.New()
	}
	return err
}

func (r *rows) tables() tables.Tables {
	t := tables.New()
	maps.Copy(t.Names, r.names)
	for _, table := range r.portTables {
		maps.Copy(t.Ports, table.rows)
	}
	return t
}
