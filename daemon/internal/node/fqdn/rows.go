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

// maxTenantRows keeps one namespace's policies from taking the rows of others.
const maxTenantRows = tables.MaxLearnedRows / 16

var errNoRows = errors.New("the learned addresses need more rows of ports than the node or their namespace has for them, so further ones are denied")

// rows keeps the kernel's table of names, and the port tables that it leads to.
type rows struct {
	datapath   *datapath.Datapath
	names      map[tables.NameKey]tables.NameTables
	portTables map[tables.PortTable]*portTable
	portRows   int
	tenantRows map[string]int
	// tooLarge has the tables that did not fit since room was last freed, and denied the names that lack one of them.
	tooLarge  map[tables.PortTable]bool
	denied    map[tables.NameKey]request
	unwritten tables.Tables
	// inherited is set while the kernel may have rows of an earlier daemon that are no longer in force.
	inherited, tookOver bool
}

// request has the arguments of a call of set.
type request struct {
	rules *compile.Domains
	pod   model.PodID
	names *model.Names
}

type portTable struct {
	rows     map[tables.PortKey]tables.Row
	tenant   string
	users    int
	lastUsed time.Time
}

func newRows(dp *datapath.Datapath) *rows {
	return &rows{
		datapath: dp, unwritten: tables.New(),
		names: map[tables.NameKey]tables.NameTables{}, portTables: map[tables.PortTable]*portTable{},
		tooLarge: map[tables.PortTable]bool{}, denied: map[tables.NameKey]request{}, tenantRows: map[string]int{},
	}
}

// set gives an address the rows for the names that led to it, or with nil takes them away.
func (r *rows) set(rules *compile.Domains, pod model.PodID, addr netip.Addr, names *model.Names) {
	key := tables.NameKey{RuleSet: rules.RuleSet, Owner: compile.Salt(r.datapath.Salt()).Owner(pod), Addr: addr}
	before, now := r.names[key], tables.NameTables{}
	delete(r.denied, key)
	if names != nil {
		opening, openingFits := r.acquire(rules, names.Fresh)
		ongoing, ongoingFits := r.acquire(rules, slices.Concat(names.Fresh, names.Expired))
		if !ongoingFits {
			ongoing = before.Ongoing // open connections keep what they had
			r.use(ongoing, 1)
		}
		if !openingFits || !ongoingFits {
			r.denied[key] = request{rules, pod, names}
		}
		now = tables.NameTables{Opening: opening, Ongoing: ongoing}
	}
	r.use(before.Opening, -1)
	r.use(before.Ongoing, -1)
	if now == before {
		return
	}
	r.names[key], r.unwritten.Names[key] = now, now
	if now == (tables.NameTables{}) {
		delete(r.names, key)
		if !r.tookOver {
			// Until a commit succeeds, these may be the rules that an earlier daemon left in force.
			delete(r.unwritten.Names, key)
		}
	}
}

func (r *rows) acquire(rules *compile.Domains, names []string) (_ tables.PortTable, fits bool) {
	id, makeRows := rules.Table(names)
	if r.tooLarge[id] {
		return 0, false
	}
	if id != 0 && r.portTables[id] == nil {
		table := &portTable{rows: makeRows(), tenant: rules.Tenant}
		if r.portRows+len(table.rows) > tables.MaxLearnedRows || table.tenant != "" && r.tenantRows[table.tenant]+len(table.rows) > maxTenantRows {
			r.tooLarge[id] = true
			return 0, false
		}
		r.portTables[id] = table
		r.count(table, 1)
		maps.Copy(r.unwritten.Ports, table.rows)
	}
	r.use(id, 1)
	return id, true
}

func (r *rows) count(table *portTable, n int) {
	r.portRows += n * len(table.rows)
	r.tenantRows[table.tenant] += n * len(table.rows)
	if r.tenantRows[table.tenant] == 0 {
		delete(r.tenantRows, table.tenant)
	}
}

func (r *rows) use(id tables.PortTable, users int) {
	if table := r.portTables[id]; table != nil {
		table.users += users
		table.lastUsed = time.Now()
	}
}

// collect frees the port tables that have gone unused, and gives their room to addresses that were denied it. It fails while any still is.
func (r *rows) collect() error {
	before := r.portRows
	for id, table := range r.portTables {
		if table.users == 0 && time.Since(table.lastUsed) > unusedFor {
			delete(r.portTables, id)
			r.count(table, -1)
			for key := range table.rows {
				r.unwritten.Ports[key] = tables.Row{}
			}
		}
	}
	if r.portRows < before || len(r.denied) == 0 {
		clear(r.tooLarge)
		for key, q := range maps.Clone(r.denied) {
			r.set(q.rules, q.pod, key.Addr, q.names)
		}
	}
	if len(r.denied) > 0 {
		return errNoRows
	}
	return nil
}

// takeOver has write delete the rows of an earlier daemon that this one has not set again. Only the first call counts.
func (r *rows) takeOver() {
	if !r.tookOver {
		r.inherited, r.tookOver = true, true
	}
}

// write keeps a change that fails, for the next call.
func (r *rows) write() error {
	if r.inherited {
		have, err := r.datapath.ReadNames()
		if err != nil {
			return err
		}
		r.unwritten, r.inherited = tables.Diff(have, r.tables()), false
	}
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
