// Package compile turns the model into tables, and changes of the model into
// changes of the tables. It does no I/O.
package compile

import (
	"maps"
	"net/netip"

	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/tables"
)

// Compiler keeps the tables for one node's sandboxes. Within its budget, what it
// holds depends only on the present state, never on the changes that led there.
type Compiler struct {
	salt       Salt
	vocabulary vocabulary
	digests    map[cluster.Key][2]uint64 // of each policy's sides

	bindings    map[netip.Addr]tables.Binding
	identities  map[tables.Identity]*identity
	byNamespace map[string]map[*identity]bool // nodes are under ""

	subjects   map[cluster.PodID]*subject
	ruleSets   map[tables.RuleSet]*ruleSet
	portTables map[tables.PortTable]*portTable
	retired    retired

	budget, rows int
	tenantRows   map[string]int
	refused      map[cluster.Key]bool

	change tables.Tables // of the update under way
}

// New returns a compiler for an empty cluster, which keeps its rules within a budget of rows.
func New(salt Salt, budget int) *Compiler {
	return &Compiler{
		budget:      budget,
		tenantRows:  map[string]int{},
		refused:     map[cluster.Key]bool{},
		salt:        salt,
		vocabulary:  vocabulary{},
		digests:     map[cluster.Key][2]uint64{},
		bindings:    map[netip.Addr]tables.Binding{},
		identities:  map[tables.Identity]*identity{},
		byNamespace: map[string]map[*identity]bool{},
		subjects:    map[cluster.PodID]*subject{},
		ruleSets:    map[tables.RuleSet]*ruleSet{},
		portTables:  map[tables.PortTable]*portTable{},
	}
}

// Update takes the state's changes and returns those of the tables, except for
// Endpoints and Locals, which depend on interfaces. Always pass the same state.
func (c *Compiler) Update(state *cluster.State) tables.Tables {
	changes := state.TakeChanges()
	c.change = tables.New()

	c.readPolicies(state, changes)
	born := c.rebind(state, changes.Addrs)
	c.assign(state, changes)
	for _, set := range c.ruleSets {
		if set.filled {
			for _, i := range born {
				c.addPeer(set, i)
			}
		}
	}
	c.fillWithinBudget(state)
	c.learn(state, changes.Resolved)

	change := c.change
	c.change = tables.Tables{}
	return change
}

// readPolicies notes the changed policies, and adds to changes the addresses
// whose identity depends on a word that has come into use or gone out of it.
func (c *Compiler) readPolicies(state *cluster.State, changes cluster.Changes) {
	flipped := vocabulary{}
	for key, before := range changes.Policies {
		now := state.Policy(key)
		c.vocabulary.replace(before, now, flipped)
		delete(c.digests, key)
		delete(c.refused, key)
		if now != nil {
			c.digests[key] = [2]uint64{c.digest(now, cluster.Ingress), c.digest(now, cluster.Egress)}
		}
	}
	if len(flipped) == 0 {
		return
	}
	for addr := range c.bindings {
		if flipped.touches(state, state.Owner(addr)) {
			changes.Addrs[addr] = true
		}
	}
}

// Tables returns what all updates so far add up to.
func (c *Compiler) Tables() tables.Tables {
	t := tables.New()
	maps.Copy(t.Addresses, c.bindings)
	for _, table := range c.portTables {
		maps.Copy(t.Ports, table.rows)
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
