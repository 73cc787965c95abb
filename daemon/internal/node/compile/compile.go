// Package compile turns the model into tables, and changes of the model into
// changes of the tables. It does no I/O.
package compile

import (
	"github.com/latch-policy/latch/daemon/internal/cow"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Compiler keeps the tables for one node's sandboxes. Within its limits, what it
// holds depends only on the present state, never on the changes that led there.
type Compiler struct {
	salt    Salt
	result  *Result
	retired []tables.RuleSet // gone, but still in result; oldest first
	digests map[*model.Policy]*[2]digest

	subjects   map[model.PodID]*subject
	ruleSets   map[tables.RuleSet]*ruleSet
	portTables cow.Map[tables.PortTable, *portTable]

	selectors  map[uint64]*selector
	index      *index // of those that are bound, and at most as many that once were
	identities map[tables.Identity]*identity
	namespaces map[string]*namespaceGroups
	bindings   bindings
	former     *model.State // as of the last update, to find an address whose owner has changed
	groupsMade int

	hostPorts hostPorts

	accounts
	overload
	room  int           // for addresses
	quota *addressQuota // nil while that is plenty

	update
}

// update is what the compiler holds only for one call of Update.
type update struct {
	change    tables.Tables
	unfilled  map[*ruleSet]bool
	edited    map[tables.RuleSet]bool // made, dropped, or given other rows
	unsettled map[*selector]bool      // may have come into use or gone out of it
	newTables []*portTable            // whose rows are not in change yet
	// Identities that have no rows yet, and those that may have no address any more.
	newIdentities, unused []*identity
	backends              map[model.Key]*backends // by Service

	rounds        map[string]int  // how often each namespace has had policies replaced
	evicted       map[string]bool // namespaces whose peers have made way for others' rows
	droppedAudit  map[string][]model.ObjectID
	auditRestored bool
	retrying      map[string]bool // the namespaces that are being tried again

	work int // in steps

	assigned                           bool // some subject has come, gone, or been given its rule sets again
	reassigned, overflowChanged, tight bool

	tested  []*selector // against the last pod
	scratch hasher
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
		selectors:  map[uint64]*selector{},
		index:      newIndex(),
		identities: map[tables.Identity]*identity{},
		namespaces: map[string]*namespaceGroups{},
		bindings:   bindings{edited: map[string]*bindingTable{}},
		former:     model.NewState(),
		accounts:   accounts{budget: budget, spent: map[string]cost{}, over: map[string]bool{}},
		overload:   overload{replaced: map[string]map[model.ObjectID]string{}, overflowing: map[string]bool{}, unchecked: map[string]bool{}},
		room:       room,
		hostPorts:  hostPorts{targets: map[tables.Target]*target{}, short: map[string]bool{}},
	}
}

// Update takes the state's changes and returns those of the tables, except for
// Endpoints, Locals and Names, which depend on interfaces and DNS. Always pass the same state.
func (c *Compiler) Update(state *model.State) tables.Tables {
	changes := state.TakeChanges()
	c.update = update{
		change: tables.New(), unfilled: map[*ruleSet]bool{}, edited: map[tables.RuleSet]bool{}, unsettled: map[*selector]bool{},
		rounds: map[string]int{}, evicted: map[string]bool{}, droppedAudit: map[string][]model.ObjectID{},
		backends: map[model.Key]*backends{}, tested: c.tested, scratch: c.scratch,
	}
	c.index.covering = nil
	for _, before := range changes.Policies {
		delete(c.digests, before)
	}

	reassign := changes.Sandboxes || len(changes.Policies)+len(changes.Namespaces) > 0
	if reassign {
		c.restoreEdited(changes)
		c.assign(state, changes)
	}
	c.startQuota(state, len(changes.Addrs))
	stale := make([]claim, 0, len(changes.Addrs))
	for addr := range changes.Addrs {
		stale = append(stale, claim{addr: addr})
	}
	c.fill(state, stale)
	c.retryOverload(state, reassign || len(changes.Addrs) > 0)

	c.dropUndoneBindings()
	c.applyQuota(state, changes.Addrs)
	c.writeNewTables()
	c.updateHostPorts(state, changes)
	c.publish(state)
	c.former = state.Clone()
	change := c.change
	c.change, c.newIdentities, c.unused = tables.Tables{}, nil, nil
	return change
}

// fill brings identities and rows up to date. Work stops once something is past
// a limit, and goes on when the overload rules have made room.
func (c *Compiler) fill(state *model.State, stale []claim) {
	for {
		for set := range c.unfilled {
			if !set.hasNets && c.layOut(state, set) {
				c.fillNets(set)
				set.hasNets = !c.blocked(set)
			}
		}
		// Addresses with new owners come first, so that a binding's pod is its owner for the others.
		stale = c.rebind(state, append(stale, c.settle(state)...))
		if c.enforceCaps(state) || c.enforceIdentityCap(state) {
			continue
		}
		c.fillPeers()
		c.admitOverflow()
		if c.enforceCaps(state) || c.enforceBudget(state) || c.restoreAudit(state) {
			continue
		}
		if len(c.unfilled) == 0 {
			return
		}
	}
}

// Reassigned reports whether the last update changed any Pod of the Result.
func (c *Compiler) Reassigned() bool { return c.reassigned }

// write puts a row in a change, or with a zero value its removal. A row's key
// decides its value, so the second of two writes can only undo the first.
func write[K, V comparable](change map[K]V, key K, value V) {
	if _, undoes := change[key]; undoes {
		delete(change, key)
	} else {
		change[key] = value
	}
}

// add changes a count, and keeps none that is zero.
func add[K comparable](counts map[K]int, key K, n int) {
	counts[key] += n
	if counts[key] == 0 {
		delete(counts, key)
	}
}
