package compile

import (
	"cmp"
	"maps"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// A full map would hold up every change on the node. So when the rules need
// more rows than the budget, the namespace that needs most pays: its largest
// NetworkPolicy is refused, and from then on isolates but allows nothing.

// Refused returns the policies that did not fit. Each stays so until it is changed.
func (c *Compiler) Refused() []cluster.Key {
	return slices.SortedFunc(maps.Keys(c.refused), compareKeys)
}

func compareKeys(a, b cluster.Key) int { return cmp.Compare(a.String(), b.String()) }

func (c *Compiler) spend(set *ruleSet, rows int) {
	set.rows += rows
	c.rows += rows
	if c.tenantRows[set.tenant] += rows; c.tenantRows[set.tenant] == 0 {
		delete(c.tenantRows, set.tenant)
	}
}

// hopeless reports whether a rule set's namespace is sure to pay, so that filling can stop.
func (c *Compiler) hopeless(set *ruleSet) bool {
	return set.tenant != "" && c.tenantRows[set.tenant] > c.budget
}

// fillWithinBudget writes the rows of the new rule sets. All are filled before
// any policy is refused, so that it is clear who needs most.
func (c *Compiler) fillWithinBudget(state *cluster.State) {
	for {
		for _, set := range c.ruleSets {
			if !set.filled {
				c.fillNets(set)
				c.fillPeers(set)
				set.filled = !c.hopeless(set)
			}
		}
		key, over := c.overspender()
		if !over {
			return
		}
		c.refused[key] = true
		c.assign(state, cluster.Changes{Policies: map[cluster.Key]*cluster.Policy{key: nil}})
	}
}

// overspender returns the policy to refuse, if one must be and any can be.
func (c *Compiler) overspender() (cluster.Key, bool) {
	if c.rows <= c.budget {
		return cluster.Key{}, false
	}
	sets := slices.DeleteFunc(slices.Collect(maps.Values(c.ruleSets)), func(set *ruleSet) bool { return set.tenant == "" })
	if len(sets) == 0 {
		return cluster.Key{}, false
	}
	largest := slices.MaxFunc(sets, func(a, b *ruleSet) int {
		return cmp.Or(cmp.Compare(c.tenantRows[a.tenant], c.tenantRows[b.tenant]), cmp.Compare(a.rows, b.rows), cmp.Compare(a.id, b.id))
	})
	weights := map[cluster.Key]int{}
	for _, r := range largest.rules {
		if r.origin.Policy.Namespace != "" {
			weights[r.origin.Policy] += r.weight()
		}
	}
	return slices.MaxFunc(slices.Collect(maps.Keys(weights)), func(a, b cluster.Key) int {
		return cmp.Or(cmp.Compare(weights[a], weights[b]), compareKeys(a, b))
	}), true
}

func (r *rule) weight() int {
	weight := 1 + len(r.Peers) + len(r.Ports)
	for _, peer := range r.Peers {
		if peer.Block != nil {
			weight += len(peer.Block.Except)
		}
	}
	return weight
}
