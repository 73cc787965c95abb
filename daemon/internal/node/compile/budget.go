package compile

import (
	"cmp"
	"maps"
	"math"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// A full map, or a long compile, would hold up every change on the node. So a
// namespace has a share of the rows and of the work, and all together have the
// budget of rows. Past either, NetworkPolicies are refused: from then on they
// isolate but allow nothing. Cluster policies, which can deny, are stripped instead.

// cost is what something takes. A step is about one test of a label.
type cost struct{ rows, steps int }

func (a cost) plus(b cost) cost { return cost{a.rows + b.rows, a.steps + b.steps} }
func (a cost) back() cost       { return cost{-a.rows, -a.steps} }
func (a cost) effort() int      { return max(a.steps, 0) + stepsPerWrite*max(a.rows, -a.rows) }

const (
	stepsPerRule  = 4 // and for each of its peers
	stepsPerMatch = 2
	// A selector that the index cannot keep from later pods pays for so many tests beforehand.
	prepaidTests = 1024
	// So does each of a namespace's that a pod is tested against, if they take more steps than this.
	freeSteps, freeStepsPerLabel = 256, 32
	stepsPerPort                 = 16
	// For Costly, a write to the kernel counts as this many steps.
	stepsPerWrite, costlySteps = 32, 1 << 19
	minSteps                   = 1 << 23
)

func shareOf(budget int) cost { return cost{rows: budget / 2, steps: max(32*budget, minSteps)} }

// Refused returns the policies that did not fit. Each stays so until it changes, or its namespace's labels do.
func (c *Compiler) Refused() []model.Key {
	return slices.SortedFunc(maps.Keys(c.refused), compareKeys)
}

// Costly reports whether the last update did about 16,000 writes' worth of work or more.
func (c *Compiler) Costly() bool {
	total := 0
	for _, steps := range c.effort {
		total += steps
	}
	return total > costlySteps
}

func compareKeys(a, b model.Key) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

func (c *Compiler) spend(set *ruleSet, amount cost) {
	set.cost = set.cost.plus(amount)
	c.rows += amount.rows
	if c.charge(set.tenant, amount); set.tenant == "" {
		c.effort[set.maker] += amount.effort()
	}
}

func (c *Compiler) charge(tenant string, amount cost) {
	if tenant == "" {
		return
	}
	c.effort[tenant] += amount.effort()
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
func (c *Compiler) fillWithinBudget(state *model.State, stale map[netip.Addr]bool) {
	for rounds := map[round]int{}; ; {
		for set := range c.unfilled {
			if !set.hasNets && c.layOut(set) {
				c.fillNets(set)
				set.hasNets = !c.over[set.tenant]
			}
		}
		if selected, ok := c.settle(state); ok {
			for namespace := range c.unbound {
				for _, addr := range state.Members(namespace).Claims() {
					selected = append(selected, addr)
				}
			}
			clear(c.unbound)
			stale = c.rebind(state, slices.AppendSeq(selected, maps.Keys(stale)))
			for set := range c.unfilled {
				if c.fillPeers(set); set.hasNets && !c.over[set.tenant] {
					delete(c.unfilled, set)
				}
			}
		}
		payers, eased := c.ease(state, stale, rounds)
		if payers == nil && !eased && len(c.unfilled)+len(stale)+len(c.unbound) == 0 {
			return
		}
		again := model.Changes{Namespaces: map[string]bool{}}
		for _, namespace := range payers {
			again.Namespaces[namespace] = true
		}
		c.assign(state, again)
	}
}

// ease takes one step against what is past a limit, and what is audited always goes first.
// It returns the namespaces that have lost policies, or whether identities will be fewer.
func (c *Compiler) ease(state *model.State, stale map[netip.Addr]bool, rounds map[round]int) (payers []string, thinned bool) {
	if len(stale) == 0 { // or it is too early to say who is unknown
		// A namespace stays in crowding while blindness helps, since its unknown pods may be split in further ways.
		maps.DeleteFunc(c.crowding, func(namespace string, _ bool) bool {
			return c.waiting[namespace] == nil || !c.blind(state, namespace, stale)
		})
		if len(c.crowding) > 0 {
			return nil, true
		}
	}
	for _, tenant := range slices.Collect(maps.Keys(c.over)) {
		if rows := c.spent[tenant].rows; !c.shedAudit(state, tenant, rounds) {
			others := func(set *ruleSet, home string) bool { return set.tenant == tenant && home != tenant }
			if rows > c.share.rows && (c.thin(state, others, rows/2, stale) || c.spare(state, tenant, stale)) {
				return payers, true
			}
			c.refuse(tenant, rounds)
		}
		payers = append(payers, tenant)
	}
	if payers != nil || c.rows <= c.budget {
		return payers, false
	}
	return c.easeNode(state, stale, rounds)
}

// easeNode is ease for the rows of all namespaces together. Whoever has most of them pays.
func (c *Compiler) easeNode(state *model.State, stale map[netip.Addr]bool, rounds map[round]int) (payers []string, thinned bool) {
	if payer, _ := c.heaviest(func(_ string, _ *ruleSet, p part) bool { return p.audited }); c.shedAudit(state, payer, rounds) {
		return []string{payer}, false
	}
	rows, all := map[string]int{}, 0
	for tenant, spent := range c.spent {
		if all += spent.rows; spent.rows > 0 {
			rows[tenant] = spent.rows
		}
	}
	payer := most(rows)
	// Pods that number a named port differently each have a copy of the cluster policies, which has no tenant.
	copier, copied := c.heaviest(func(namespace string, set *ruleSet, _ part) bool {
		return set.tenant == "" && c.stripped[namespace] != Closed
	})
	peersFull, othersFull := c.overflows(func(set *ruleSet) bool { return set.tenant == "" })
	// Rows in the payer's own rule sets are not held against another.
	notPayers := func(set *ruleSet, _ string) bool { return payer == "" || set.tenant != payer }
	if !othersFull && c.thin(state, notPayers, max(rows[payer], copied/2), stale) {
		return nil, true
	}
	// Where cluster policies alone take nearly all, anyone pays only to keep a table from filling.
	if peers, others := c.overflows(func(*ruleSet) bool { return true }); c.rows-all > c.budget-c.budget/8 && !peers && !others {
		return nil, false
	}
	if copier != "" && (peersFull || othersFull || copied > rows[payer]) {
		c.strip(state, copier, Closed)
		return []string{copier}, false
	}
	if payer == "" {
		return nil, false
	}
	if c.spare(state, payer, stale) {
		return nil, true
	}
	c.refuse(payer, rounds)
	return []string{payer}, false
}

// round counts the tries at a namespace's audited policies apart from those at its others.
type round struct {
	tenant  string
	audited bool
}

// refuse takes out a namespace's largest policies, audited ones before any other.
func (c *Compiler) refuse(tenant string, rounds map[round]int) {
	weights, audited, wasOver := map[model.Key]int{}, map[model.Key]bool{}, c.over[tenant]
	for _, set := range c.ruleSets {
		if set.tenant != tenant {
			continue
		}
		for _, p := range set.parts {
			if p.Namespace != "" && !p.refused && p.steps > 0 {
				weights[p.Key] += p.steps
				audited[p.Key] = p.audited
			}
		}
	}
	for _, s := range c.selectors {
		if s.payer != tenant || len(s.users) == 0 {
			continue
		}
		var asker model.Key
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
	}
	if wasOver && !c.over[tenant] {
		return
	}
	if len(weights) == 0 {
		c.merging[tenant] = true
		return
	}
	r, total := round{tenant, slices.Contains(slices.Collect(maps.Values(audited)), true)}, 0
	maps.DeleteFunc(weights, func(key model.Key, _ int) bool { return audited[key] != r.audited })
	for _, weight := range weights {
		total += weight
	}
	// Each try takes as long as the share allows, so the weight must shrink ever faster.
	factor := []int{2, 16, math.MaxInt}[min(rounds[r], 2)]
	rounds[r]++
	gone := 0
	for _, key := range slices.SortedFunc(maps.Keys(weights), func(a, b model.Key) int {
		return cmp.Or(cmp.Compare(weights[b], weights[a]), compareKeys(b, a))
	}) {
		c.refused[key], c.limitsChanged = true, true
		if gone += weights[key]; total-gone <= total/factor {
			return
		}
	}
}
