package compile

import (
	"cmp"
	"maps"
	"math"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// A full map, or a long compile, would hold up every change on the node. So a
// namespace has a share of the rows and of the work, and all together have the
// budget of rows. Past either, NetworkPolicies are refused: from then on they
// isolate but allow nothing. Cluster policies, which can deny, never are.

// cost is what something takes. A step is about one test of a label.
type cost struct{ rows, steps int }

func (a cost) plus(b cost) cost { return cost{a.rows + b.rows, a.steps + b.steps} }
func (a cost) back() cost       { return cost{-a.rows, -a.steps} }

const (
	stepsPerRule  = 4 // and for each of its peers
	stepsPerMatch = 2
	stepsPerPort  = 16
	// For Costly, a write to the kernel counts as this many steps.
	stepsPerWrite, costlySteps = 32, 1 << 19
	minSteps                   = 1 << 23
)

func shareOf(budget int) cost { return cost{rows: budget / 2, steps: max(32*budget, minSteps)} }

// Refused returns the policies that did not fit. Each stays so until it is changed.
func (c *Compiler) Refused() []cluster.Key {
	return slices.SortedFunc(maps.Keys(c.refused), compareKeys)
}

// Costly returns the namespaces for which the last update took much work.
func (c *Compiler) Costly() (namespaces []string) {
	for namespace, steps := range c.effort {
		if namespace != "" && steps > costlySteps {
			namespaces = append(namespaces, namespace)
		}
	}
	return namespaces
}

func compareKeys(a, b cluster.Key) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

func (c *Compiler) spend(set *ruleSet, amount cost) {
	set.cost = set.cost.plus(amount)
	c.rows += amount.rows
	c.charge(set.tenant, amount)
}

func (c *Compiler) charge(tenant string, amount cost) {
	if tenant == "" {
		return
	}
	c.effort[tenant] += max(amount.steps, 0) + stepsPerWrite*max(amount.rows, -amount.rows)
	sum := c.spent[tenant].plus(amount)
	if c.spent[tenant] = sum; sum == (cost{}) {
		delete(c.spent, tenant)
	}
	if sum.rows > c.share.rows || sum.steps > c.share.steps {
		c.over[tenant] = true
	} else {
		delete(c.over, tenant)
	}
}

// fillWithinBudget brings identities and rows up to date. Work for a namespace
// stops once it is over its share, and starts again with fewer policies.
func (c *Compiler) fillWithinBudget(state *cluster.State, stale map[netip.Addr]bool) {
	for rounds := map[string]int{}; ; {
		for set := range c.unfilled {
			if c.layOut(set) {
				c.fillNets(set)
			}
		}
		if selected, ok := c.settle(state); ok {
			c.rebind(state, slices.AppendSeq(selected, maps.Keys(stale)))
			stale = map[netip.Addr]bool{}
			for set := range c.unfilled {
				if c.fillPeers(set); !c.over[set.tenant] {
					delete(c.unfilled, set)
				}
			}
		}
		payers := slices.Collect(maps.Keys(c.over))
		if payers == nil && c.rows > c.budget {
			rows := map[string]int{}
			for tenant, spent := range c.spent {
				if spent.rows > 0 {
					rows[tenant] = spent.rows
				}
			}
			payer := most(rows)
			if c.thin(payer, stale) {
				continue
			} else if payer != "" {
				payers = append(payers, payer)
			}
		}
		if payers == nil {
			return
		}
		again := cluster.Changes{Namespaces: map[string]bool{}}
		for _, tenant := range payers {
			// Each try takes as long as the share allows, so few are made.
			c.refuse(tenant, []int{2, 16, math.MaxInt}[min(rounds[tenant], 2)])
			rounds[tenant]++
			again.Namespaces[tenant] = true
		}
		c.assign(state, again)
	}
}

// refuse takes out a namespace's largest policies, until their weight has shrunk by a factor.
func (c *Compiler) refuse(tenant string, factor int) {
	weights, total := map[cluster.Key]int{}, 0
	for _, set := range c.ruleSets {
		if set.tenant != tenant {
			continue
		}
		for _, p := range set.parts {
			if p.Namespace != "" && !p.refused && p.steps > 0 {
				weights[p.Key] += p.steps
				total += p.steps
			}
		}
	}
	for _, s := range c.selectors {
		if s.payer != tenant || len(s.users) == 0 {
			continue
		}
		var asker cluster.Key
		for set, rules := range s.users {
			for _, i := range rules {
				if key := set.rules[i].origin.Policy; key.Namespace == tenant && compareKeys(key, asker) > 0 {
					asker = key
				}
			}
		}
		if asker.Name == "" { // only others still ask it
			c.charge(tenant, cost{steps: -s.steps})
			s.payer = ""
			continue
		}
		weights[asker] += s.steps
		total += s.steps
	}
	gone := 0
	for _, key := range slices.SortedFunc(maps.Keys(weights), func(a, b cluster.Key) int {
		return cmp.Or(cmp.Compare(weights[b], weights[a]), compareKeys(b, a))
	}) {
		c.refused[key], c.limitsChanged = true, true
		if gone += weights[key]; total-gone <= total/factor {
			return
		}
	}
}
