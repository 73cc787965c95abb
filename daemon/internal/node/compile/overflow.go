package compile

import (
	"cmp"
	"hash/maphash"
	"maps"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Each identity costs a row in every rule set that selects it. So one
// namespace's pods may have only so many, and its newest get tables.Overflow.
const maxIdentities = 4096

// fewIdentities is how many a namespace's pods keep however full the node is, and
// how many of them another namespace may tell apart without being held to account.
func (c *Compiler) fewIdentities() int { return min(1+c.budget/64, 256) }

// hasSpareRows leaves a margin, so that a full node need not evict at every change.
func (c *Compiler) hasSpareRows() bool { return c.rows < c.budget-c.budget/8 }

// enforceIdentityCap reports whether it has replaced policies, so that addresses must be bound again.
func (c *Compiler) enforceIdentityCap(state *model.State) bool {
	for name := range c.unchecked {
		if n := c.namespaces[name]; n != nil && len(n.admitted)+len(n.overflow) > maxIdentities {
			if c.replaceSplitting(state, name) {
				return true
			}
			c.evict(state, name, func(left int) bool { return left <= maxIdentities })
		}
		delete(c.unchecked, name)
	}
	return false
}

// replaceSplitting holds a namespace's identities against the policies that tell its
// pods apart, if those are audited or another namespace's. It reports whether they are.
func (c *Compiler) replaceSplitting(state *model.State, name string) bool {
	n := c.namespaces[name]
	groups := slices.AppendSeq(slices.Collect(maps.Values(n.admitted)), maps.Values(n.overflow))
	selected := map[*selector]int{} // how many groups
	for _, g := range groups {
		for _, s := range g.selectors {
			selected[s]++
		}
	}
	enforced, byNamespace := map[*selector]bool{}, map[string]map[*selector]bool{name: {}}
	for s := range selected {
		for key := range s.policies((*rule).enforced) {
			namespace := cmp.Or(key.Namespace, name)
			if byNamespace[namespace] == nil {
				byNamespace[namespace] = map[*selector]bool{}
			}
			enforced[s], byNamespace[namespace][s] = true, true
		}
	}
	why := "its selectors tell too many pods of namespace " + name + " apart"

	if len(enforced) < len(selected) && c.distinct(groups, enforced, true) < len(groups) {
		audited := map[model.ObjectID]bool{}
		for s := range selected {
			if !enforced[s] {
				maps.Copy(audited, s.policies(func(*rule) bool { return true }))
			}
		}
		return c.dropAuditedParts(state, why, func(_ *ruleSet, p part) bool { return audited[p.ObjectID()] })
	}

	counts := map[string]int{}
	for namespace, selectors := range byNamespace {
		if namespace != name && 1<<min(len(selectors), 16) > c.fewIdentities() {
			counts[namespace] = c.distinct(groups, selectors, false)
		}
	}
	other := largest(counts)
	if counts[other] <= c.fewIdentities() || c.distinct(groups, byNamespace[name], true) == len(groups) {
		return false
	}
	sizes := map[model.ObjectID]int{}
	for s := range byNamespace[other] {
		for key := range s.policies(func(r *rule) bool { return r.origin.Policy.Namespace == other }) {
			// A selector tells most apart when it selects half.
			sizes[key] += min(selected[s], len(groups)-selected[s])
		}
	}
	c.replaceLargest(state, other, why, sizes)
	return true
}

var portSeed = maphash.MakeSeed()

// distinct returns how many groups there would be with only some selectors, and perhaps the ports that they name.
func (c *Compiler) distinct(groups []*group, selectors map[*selector]bool, withPorts bool) int {
	sums := map[uint64]bool{}
	for _, g := range groups {
		var sum uint64
		for _, s := range g.selectors {
			if !selectors[s] {
				continue
			}
			sum += s.id
			for _, port := range g.ports {
				if withPorts && s.names(port) {
					sum += maphash.Comparable(portSeed, port)
				}
			}
		}
		sums[sum] = true
		c.work += len(g.selectors)
	}
	return len(sums)
}

// identityOwners returns, for the identities of namespaces that have many, the namespace that has most.
func (c *Compiler) identityOwners() map[tables.Identity]*namespaceGroups {
	owners := map[tables.Identity]*namespaceGroups{}
	for _, n := range c.namespaces {
		if n.name == uncapped || len(n.admitted) <= c.fewIdentities() {
			continue
		}
		for id := range n.admitted {
			if other := owners[id]; other == nil || len(n.admitted) > len(other.admitted) {
				owners[id] = n
			}
		}
	}
	return owners
}

// evict gives a namespace's newest groups the overflow identity, until enough says so.
func (c *Compiler) evict(state *model.State, name string, enough func(left int) bool) {
	n := c.namespaces[name]
	if enough(len(n.admitted)) {
		return
	}
	addrs := map[*group][]netip.Addr{}
	for _, addr := range state.Members(name).Claims() {
		g := c.bindings.get(name, addr).group
		addrs[g] = append(addrs[g], addr)
		c.work += stepsPerMatch
	}
	for _, g := range slices.Backward(oldestFirst(n.admitted)) {
		c.regroup(g, addrs[g])
		if enough(len(n.admitted)) {
			return
		}
	}
}

// admitOverflow gives groups their own identities again, as far as there is room.
func (c *Compiler) admitOverflow() {
	for name := range c.overflowing {
		n := c.namespaces[name]
		fits := func() bool {
			spare := c.hasSpareRows() || c.retrying[name] && c.peerRows <= 2*c.budget
			return len(n.admitted) < c.fewIdentities() || len(n.admitted) < maxIdentities && spare && !c.evicted[name]
		}
		if !fits() {
			continue
		}
		c.work += stepsPerRule * len(n.overflow)
		for _, g := range oldestFirst(n.overflow) {
			c.regroup(g, slices.Collect(maps.Keys(g.overflowAddrs)))
			c.fillPeers()
			if !fits() {
				break
			}
		}
	}
}

func oldestFirst(groups map[tables.Identity]*group) []*group {
	return slices.SortedFunc(maps.Values(groups), func(a, b *group) int { return cmp.Compare(a.serial, b.serial) })
}

// regroup moves a group's addresses to the overflow identity, or back from it.
func (c *Compiler) regroup(from *group, addrs []netip.Addr) {
	to := c.newGroup(from.namespace, from.identity, !from.overflow)
	to.serial = from.serial
	for _, addr := range addrs {
		before := c.bindings.get(from.namespace.name, addr)
		c.setBinding(addr, before, binding{to, before.owner, before.pod})
	}
	c.dropUnusedIdentities()
}

// countOverflow counts an address of a group in or out of those that have the overflow identity.
func (c *Compiler) countOverflow(g *group, n int) {
	c.overflowChanged = true
	if g.id&tables.AnyPod != 0 {
		c.overflowPods += n
	} else {
		c.overflowNodes += n
	}
	for _, s := range g.selectors {
		s.overflow += n
	}
}
