package compile

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Each identity costs a row in every rule set that selects it, whoever's that
// is. So a namespace may have only so many. Its further pods wait as unknownPod.
const maxIdentities = 4096

// fewIdentities are as many as a namespace can have and never be blamed for a full map.
func (c *Compiler) fewIdentities() int { return min(1+c.budget/64, 64) }

// Crowded returns the namespaces that have pods without an identity of their own.
func (c *Compiler) Crowded() []string { return slices.Sorted(maps.Keys(c.waiting)) }

func (c *Compiler) full(namespace string) bool {
	return namespace != "" && c.headcount[namespace] >= cmp.Or(c.lowered[namespace], maxIdentities)
}

func (c *Compiler) wait(namespace string, addr netip.Addr) {
	if c.waiting[namespace] == nil {
		c.waiting[namespace], c.limitsChanged = map[netip.Addr]bool{}, true
	}
	c.waiting[namespace][addr] = true
	if n := len(c.waiting[namespace]); n&(n-1) == 0 {
		c.crowding[namespace] = true
	}
}

func (c *Compiler) stopWaiting(addr netip.Addr) {
	for namespace, addrs := range c.waiting {
		if delete(addrs, addr); len(addrs) == 0 {
			delete(c.waiting, namespace)
			c.limitsChanged = true
		}
	}
}

// bulkiest returns the namespace whose pods take most of the rows that count, and how many.
func (c *Compiler) bulkiest(counts func(set *ruleSet, home string) bool) (string, int) {
	rows := map[string]int{}
	for _, set := range c.ruleSets {
		for id := range set.peers {
			if i := c.identities[id]; i != nil && i.home != "" && counts(set, i.home) && c.headcount[i.home] > c.fewIdentities() {
				rows[i.home]++
			}
		}
	}
	worst := most(rows)
	return worst, rows[worst]
}

// spare makes others' selectors blind to a tenant, if most of its rows are for its own pods.
func (c *Compiler) spare(state *model.State, tenant string, stale map[netip.Addr]bool) bool {
	_, rows := c.bulkiest(func(set *ruleSet, home string) bool { return set.tenant == tenant && home == tenant })
	return rows > c.spent[tenant].rows/2 && c.blind(state, tenant, stale)
}

// thin halves the identities of the bulkiest namespace, if it takes more rows
// than least. Where others split them, those become blind instead.
func (c *Compiler) thin(state *model.State, counts func(set *ruleSet, home string) bool, least int, stale map[netip.Addr]bool) bool {
	worst, rows := c.bulkiest(counts)
	if rows <= least {
		return false
	}
	if c.blind(state, worst, stale) {
		return true
	}
	c.lowered[worst] = max(c.headcount[worst]/2, c.fewIdentities())
	evicted := map[*identity]bool{}
	for _, i := range c.identities {
		if i.home == worst && c.headcount[worst]-len(evicted) > c.lowered[worst] {
			evicted[i] = true
		}
	}
	c.evict(evicted, stale)
	return true
}

// evict frees identities' rows at once, and leaves their addresses to be bound again.
func (c *Compiler) evict(evicted map[*identity]bool, stale map[netip.Addr]bool) {
	// Pods of other namespaces may share one. Bound anew, they have it on their own account.
	for _, addr := range c.boundTo(evicted) {
		before := c.bindings[model.Pack(addr)]
		c.setBinding(addr, before, tables.Binding{Owner: before.Owner})
		stale[addr] = true
	}
	for i := range evicted {
		c.dropIdentity(i)
		add(c.headcount, i.home, -1)
	}
}

// most returns the key with the highest count, or "" if there is none.
func most(counts map[string]int) (best string) {
	for key, n := range counts {
		if best == "" || cmp.Or(cmp.Compare(n, counts[best]), cmp.Compare(key, best)) > 0 {
			best = key
		}
	}
	return best
}
