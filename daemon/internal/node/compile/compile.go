// Package compile turns the model into tables, and changes of the model into
// changes of the tables. It does no I/O.
package compile

import (
	"maps"
	"net/netip"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Compiler keeps the tables for one node's sandboxes. Within its budget, what it
// holds depends only on the present state, never on the changes that led there.
type Compiler struct {
	salt    Salt
	result  *Result
	digests map[*model.Policy]*[2]digest

	subjects   map[model.PodID]*subject
	ruleSets   map[tables.RuleSet]*ruleSet
	portTables map[tables.PortTable]*portTable
	retired    retired

	selectors  map[uint64]*selector
	index      *index // of those that are bound, and at most as many that once were
	identities map[tables.Identity]*identity
	bindings   map[model.Packed]tables.Binding

	room   int     // for addresses
	ration *ration // nil while that is plenty

	budget, rows int
	share        cost
	refused      map[model.Key]bool
	// These are by namespace.
	spent      map[string]cost
	over       map[string]bool // its share
	merging    map[string]bool // has its policies that only isolate taken as one
	headcount  map[string]int  // of identities
	lowered    map[string]int  // limits on that, where rows ran out
	waiting    map[string]map[netip.Addr]bool
	blinded    map[string]blindness
	stripped   map[string]Strip
	strippedAt map[string]int // so many pods here

	// These belong to the update under way.
	change                    tables.Tables
	unfilled                  map[*ruleSet]bool
	unsettled                 map[*selector]bool // may have come into use or gone out of it
	unbound                   map[string]bool    // namespaces whose addresses must all be bound again
	crowding                  map[string]bool    // namespaces that have many more unknown pods
	reassigned, limitsChanged bool
	tight                     bool
	effort                    map[string]int // in steps, by namespace
	fresh                     []*portTable   // whose rows are not in change yet
	tested                    []*selector    // against the last pod
	scratch                   hasher
}

// New returns a compiler for an empty cluster, which keeps its rules within a budget of rows
// and its addresses within room.
func New(salt Salt, budget, room int) *Compiler {
	return &Compiler{
		salt:       salt,
		result:     &Result{},
		digests:    map[*model.Policy]*[2]digest{},
		subjects:   map[model.PodID]*subject{},
		ruleSets:   map[tables.RuleSet]*ruleSet{},
		portTables: map[tables.PortTable]*portTable{},
		selectors:  map[uint64]*selector{},
		index:      newIndex(),
		identities: map[tables.Identity]*identity{},
		bindings:   map[model.Packed]tables.Binding{},
		room:       room,
		budget:     budget,
		share:      shareOf(budget),
		refused:    map[model.Key]bool{},
		spent:      map[string]cost{},
		over:       map[string]bool{},
		merging:    map[string]bool{},
		headcount:  map[string]int{},
		lowered:    map[string]int{},
		waiting:    map[string]map[netip.Addr]bool{},
		blinded:    map[string]blindness{},
		stripped:   map[string]Strip{},
		strippedAt: map[string]int{},
		unbound:    map[string]bool{},
		crowding:   map[string]bool{},
		effort:     map[string]int{},
		unfilled:   map[*ruleSet]bool{},
		unsettled:  map[*selector]bool{},
	}
}

// Update takes the state's changes and returns those of the tables, except for
// Endpoints and Locals, which depend on interfaces. Always pass the same state.
func (c *Compiler) Update(state *model.State) tables.Tables {
	changes := state.TakeChanges()
	c.change, c.reassigned, c.limitsChanged = tables.New(), false, false
	clear(c.effort)
	c.index.covering = nil

	for key, before := range changes.Policies {
		delete(c.digests, before)
		c.limitsChanged = c.limitsChanged || c.refused[key]
		delete(c.refused, key)
	}
	if refused := len(c.refused); len(changes.Namespaces) > 0 {
		// A label may end the audit for which they went first.
		maps.DeleteFunc(c.refused, func(key model.Key, _ bool) bool { return changes.Namespaces[key.Namespace] })
		c.limitsChanged = c.limitsChanged || len(c.refused) < refused
	}
	c.unstrip(state, changes)
	c.unblindShrunk(state)
	if changes.Sandboxes || len(changes.Policies)+len(changes.Namespaces) > 0 {
		c.assign(state, changes)
	}
	c.startRationing(state, len(changes.Addrs))
	c.fillWithinBudget(state, changes.Addrs)
	c.rationAddresses(state, changes.Addrs)
	c.learn(state, changes.Resolved)
	maps.DeleteFunc(c.lowered, func(namespace string, _ int) bool { return c.waiting[namespace] == nil })

	c.writeFresh()
	change := c.change
	c.change = tables.Tables{}
	c.publish(state, change)
	return change
}

// Reassigned reports whether the last update gave any pod other rule sets.
func (c *Compiler) Reassigned() bool { return c.reassigned }

// LimitsChanged reports whether the last update may have changed what is past a limit.
func (c *Compiler) LimitsChanged() bool { return c.limitsChanged }

// write puts a row in a change, or with a zero value its removal. A row's key
// decides its value, so the second of two writes can only undo the first.
func write[K, V comparable](change map[K]V, key K, value V) {
	if _, undoes := change[key]; undoes {
		delete(change, key)
	} else {
		change[key] = value
	}
}

// Tables returns what all updates so far add up to.
func (c *Compiler) Tables() tables.Tables {
	t := tables.New()
	t.Addresses = make(map[netip.Addr]tables.Binding, len(c.bindings))
	for packed, binding := range c.bindings {
		t.Addresses[packed.Addr()] = binding
	}
	if c.ration != nil {
		c.ration.strike(t)
	}
	for _, table := range c.portTables {
		for _, r := range table.rows {
			t.Ports[r.key] = r.row
		}
	}
	for _, set := range c.ruleSets {
		for id, table := range set.peers {
			t.Peers[tables.PeerKey{RuleSet: set.id, Identity: id}] = table
		}
		for net, table := range set.nets {
			t.Nets[tables.NetKey{RuleSet: set.id, Net: net}] = table
		}
	}
	for _, s := range c.subjects {
		for addr, names := range s.names {
			t.Names[s.nameKey(addr)] = names
		}
	}
	return t
}
