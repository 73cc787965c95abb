package compile

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Overload has two rules, and both fail closed.
//
//  1. A namespace past its cap has its largest policies replaced, for its own pods. A
//     NetworkPolicy then only isolates. A cluster policy accepts nothing, and denies
//     everything in each direction where it could deny or pass.
//  2. A peer that does not fit gets tables.Overflow. See overflow.go and addresses.go.
//
// When the node is past its budget, they apply to the namespace with most rows.
// Audited policies are dropped before either applies.
type overload struct {
	// replaced has, by namespace, the policies that its pods do not have as written, and why.
	replaced map[string]map[model.ObjectID]string
	// overflowing has the namespaces with a group that has the overflow identity.
	overflowing map[string]bool
	// unchecked has the namespaces that may be past the identity cap.
	unchecked map[string]bool
	// overflowPods and overflowNodes count the addresses that have the overflow identity.
	overflowPods, overflowNodes int

	// retries has the namespaces that Retry has yet to try, of those overloaded at the last change.
	retries   []string
	retryNext bool
}

const (
	pastCap    = "its namespace's rules need more rows or work than latchd's --max-rows leaves room for"
	pastBudget = "the node's rules need more rows than latchd's --max-rows leaves room for"
)

// enforceCaps applies the first rule to the accounts that are past their caps, if there are any.
func (c *Compiler) enforceCaps(state *model.State) bool {
	if len(c.over) == 0 {
		return false
	}
	for _, account := range slices.Sorted(maps.Keys(c.over)) {
		if !c.over[account] {
			continue
		}
		sizes := map[string]int{}
		for set, namespaces := range c.replaceableSets() {
			for namespace := range namespaces {
				if set.account == account {
					sizes[namespace] += 1 + set.cost.work()
				}
			}
		}
		charged := func(set *ruleSet) bool { return set.account == account }
		if !c.dropAudited(state, pastCap, charged) {
			namespace := largest(sizes)
			c.replaceLargest(state, namespace, pastCap, c.policySizes(namespace, charged))
		}
	}
	return true
}

// enforceBudget makes room if the node is past its budget, and reports whether it could.
func (c *Compiler) enforceBudget(state *model.State) bool {
	if c.rows <= c.budget {
		return false
	}
	byPolicies, byPods := c.rowsByNamespace()
	// Where one namespace's audited policies are enough, the others keep theirs.
	subjects, peers := largest(byPolicies), largest(byPods)
	all := func(*ruleSet) bool { return true }
	switch {
	case c.dropAudited(state, pastBudget, func(set *ruleSet) bool { return set.account == subjects }):
	case c.dropAudited(state, pastBudget, all):
	case byPods[peers] > byPolicies[subjects]:
		if !c.replaceSplitting(state, peers) {
			c.evicted[peers] = true
			c.evict(state, peers, func(left int) bool { return left <= c.fewIdentities() || c.hasSpareRows() })
		}
	case len(byPolicies) > 0:
		c.replaceLargest(state, subjects, pastBudget, c.policySizes(subjects, all))
	default:
		return false
	}
	return true
}

// replaceableSets returns the rule sets that can shrink, each with the namespaces that use it.
func (c *Compiler) replaceableSets() map[*ruleSet]map[string]bool {
	sets := map[*ruleSet]map[string]bool{}
	for id, s := range c.subjects {
		for _, set := range s.sets {
			if !set.replaceable {
				continue
			}
			if sets[set] == nil {
				sets[set] = map[string]bool{}
			}
			sets[set][id.Namespace] = true
		}
	}
	return sets
}

// rowsByNamespace divides the rows between namespaces' policies and namespaces' pods.
// Rows by identity are a product of rule sets and identities, so they count
// against the side that has unusually many.
func (c *Compiler) rowsByNamespace() (byPolicies, byPods map[string]int) {
	byPolicies, byPods = map[string]int{}, map[string]int{}
	sets, setsOf := c.replaceableSets(), map[string]int{}
	for set := range sets {
		setsOf[set.account]++
	}
	owners := c.identityOwners()
	for set, namespaces := range sets {
		rows := set.cost.rows + set.peers.Len()
		// A namespace that had too many rule sets in an earlier round still answers for those that are left.
		if len(owners) > 0 && c.rounds[set.account] == 0 {
			for id := range set.peers.Keys() {
				if owner := owners[id]; owner != nil && len(owner.admitted) > 4*setsOf[set.account] {
					byPods[owner.name]++
					rows--
				}
			}
			c.work += set.peers.Len()
		}
		for namespace := range namespaces {
			byPolicies[namespace] += rows / len(namespaces)
		}
	}
	return byPolicies, byPods
}

// policySizes returns the size of each policy that a namespace's pods have in some rule sets.
func (c *Compiler) policySizes(namespace string, counts func(*ruleSet) bool) map[model.ObjectID]int {
	sizes, selectors := map[model.ObjectID]int{}, map[*selector]bool{}
	for set, namespaces := range c.replaceableSets() {
		if !namespaces[namespace] || !counts(set) {
			continue
		}
		for _, p := range set.parts {
			if p.replaceable() {
				sizes[p.ObjectID()] += p.steps
			}
		}
		for _, s := range set.selectors {
			selectors[s] = true
		}
	}
	for s := range selectors {
		for key := range s.policies(func(r *rule) bool { return r.origin.Policy.Namespace == namespace }) {
			if sizes[key] > 0 {
				sizes[key] += s.steps
			}
		}
	}
	return sizes
}

// replaceLargest replaces policies until half their total size is gone.
func (c *Compiler) replaceLargest(state *model.State, namespace, why string, sizes map[model.ObjectID]int) {
	// Each round takes as long as the cap allows, so there are three at most for the same policies.
	divisor := []int{2, 16, math.MaxInt}[min(c.rounds[namespace], 2)]
	c.rounds[namespace]++
	left := 0
	for _, size := range sizes {
		left += size
	}
	enough := left / divisor
	for _, key := range slices.SortedFunc(maps.Keys(sizes), func(a, b model.ObjectID) int {
		return cmp.Or(cmp.Compare(sizes[b], sizes[a]), b.Compare(a))
	}) {
		c.replace(namespace, key, why)
		left -= sizes[key]
		if left <= enough {
			break
		}
	}
	c.reassignIn(state, namespace)
}

func (c *Compiler) replace(namespace string, key model.ObjectID, why string) {
	if c.replaced[namespace] == nil {
		c.replaced[namespace] = map[model.ObjectID]string{}
	}
	c.replaced[namespace][key] = why
}

// dropAudited drops the audited policies of some rule sets, and reports whether there were any.
func (c *Compiler) dropAudited(state *model.State, why string, from func(*ruleSet) bool) bool {
	return c.dropAuditedParts(state, why, func(set *ruleSet, _ part) bool { return from(set) })
}

func (c *Compiler) dropAuditedParts(state *model.State, why string, drops func(*ruleSet, part) bool) bool {
	changed := map[string]bool{}
	for set, namespaces := range c.replaceableSets() {
		for _, p := range set.parts {
			if !p.audited || !drops(set, p) {
				continue
			}
			for namespace := range namespaces {
				c.replace(namespace, p.ObjectID(), why)
				c.droppedAudit[namespace] = append(c.droppedAudit[namespace], p.ObjectID())
				changed[namespace] = true
			}
		}
	}
	if len(changed) == 0 {
		return false
	}
	c.assign(state, model.Changes{Namespaces: changed})
	return true
}

// restoreAudit gives audited policies a second try if enforced ones had to go
// as well, so that one tenant's excess does not end the others' audits.
func (c *Compiler) restoreAudit(state *model.State) bool {
	if len(c.droppedAudit) == 0 || len(c.rounds) == 0 || c.auditRestored {
		return false
	}
	c.auditRestored = true
	for namespace, keys := range c.droppedAudit {
		for _, key := range keys {
			delete(c.replaced[namespace], key)
		}
	}
	c.reassignIn(state, slices.Collect(maps.Keys(c.droppedAudit))...)
	return true
}

// restoreEdited gives namespaces their policies back if those or their labels have
// changed. It adds the namespaces to changes.
func (c *Compiler) restoreEdited(changes model.Changes) {
	edited := maps.Clone(changes.Namespaces)
	for key := range changes.Policies {
		edited[key.Namespace] = true
	}
	for namespace := range c.replaced {
		if edited[namespace] || edited[cluster] {
			delete(c.replaced, namespace)
			changes.Namespaces[namespace] = true
		}
	}
}

// Retry makes the next update compile again what did not fit, if anything has
// changed since it was last tried. Call it at intervals: what takes away the cause
// may be any pod or policy in the cluster, and to try at each change would cost too much.
// It reports whether there is anything to try.
func (c *Compiler) Retry() bool {
	c.retryNext = len(c.retries) > 0
	return c.retryNext
}

// retryOverload tries one namespace after another, until the update is costly.
func (c *Compiler) retryOverload(state *model.State, changed bool) {
	if changed {
		c.queueRetries()
	}
	if !c.retryNext {
		return
	}
	c.retryNext = false
	for len(c.retries) > 0 {
		c.retrying = c.retriedWith(c.retries[0])
		c.retries = slices.DeleteFunc(c.retries, func(namespace string) bool { return c.retrying[namespace] })
		clear(c.rounds)
		clear(c.evicted)
		clear(c.droppedAudit)
		c.auditRestored = false
		for namespace := range c.retrying {
			c.unchecked[namespace] = true
			delete(c.replaced, namespace)
			c.repriceSelectors(namespace)
		}
		c.assign(state, model.Changes{Namespaces: c.retrying})
		c.fill(state, nil)
		if c.Costly() {
			return
		}
	}
}

// retriedWith returns a namespace, and if it lacks a cluster policy, all others that
// do. They share those policies' rows only once they have the same ones again.
func (c *Compiler) retriedWith(first string) map[string]bool {
	namespaces := map[string]bool{}
	for namespace, keys := range c.replaced {
		for key := range keys {
			if key.Namespace == cluster {
				namespaces[namespace] = true
			}
		}
	}
	if namespaces[first] {
		return namespaces
	}
	return map[string]bool{first: true}
}

func (c *Compiler) queueRetries() {
	overloaded := maps.Clone(c.overflowing)
	for namespace := range c.replaced {
		overloaded[namespace] = true
	}
	c.retries = slices.DeleteFunc(c.retries, func(namespace string) bool { return !overloaded[namespace] })
	for _, namespace := range c.retries {
		delete(overloaded, namespace)
	}
	c.retries = append(c.retries, slices.Sorted(maps.Keys(overloaded))...)
}

// largest returns the key with the highest count, or "" if there is none.
func largest(counts map[string]int) (best string) {
	for key, n := range counts {
		if best == "" || cmp.Or(cmp.Compare(n, counts[best]), cmp.Compare(key, best)) > 0 {
			best = key
		}
	}
	return best
}
