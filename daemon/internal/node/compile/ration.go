package compile

import (
	"maps"
	"net/netip"
	"sort"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// ration decides which addresses the kernel's map lists, while it is nearly full.
// An unlisted one would pass for a stranger and so escape a Deny, were it not for nets.
type ration struct {
	groups           map[string]*group
	groupOf          map[model.Packed]*group
	listed, unlisted int
	nets             map[netip.Prefix]int // how many unlisted addresses each has
	coarseness       int                  // the eighths of an address that nets leave out
}

// A group has one namespace's addresses on other nodes, or is one of these two, which come first.
const localPods, nodes = "this node's pods", "the nodes"

type group struct {
	name             string
	listed, unlisted map[model.Packed]bool
}

func (g *group) size() int { return len(g.listed) + len(g.unlisted) }

// Unlisted returns the namespaces, or other groups, with addresses that did not fit.
func (c *Compiler) Unlisted() (names []string) {
	if c.ration != nil {
		for name, g := range c.ration.groups {
			if len(g.unlisted) > 0 {
				names = append(names, name)
			}
		}
	}
	sort.Strings(names)
	return names
}

// Tight reports whether the last update's new addresses fit only once its old ones have gone.
func (c *Compiler) Tight() bool { return c.tight }

// startRationing comes before an update that may bring so many new addresses.
func (c *Compiler) startRationing(state *model.State, arrivals int) {
	if c.ration != nil || len(c.bindings)+arrivals <= c.room {
		return
	}
	c.ration = &ration{groups: map[string]*group{}, groupOf: map[model.Packed]*group{}, nets: map[netip.Prefix]int{}}
	for packed := range c.bindings {
		c.ration.join(state, packed).listed[packed] = true
	}
	c.ration.listed = len(c.bindings)
}

func (r *ration) join(state *model.State, packed model.Packed) *group {
	name := nodes
	if pod := state.Owner(packed.Addr()).Pod; state.HasSandbox(pod) {
		name = localPods
	} else if pod != nil {
		name = pod.Namespace
	}
	if r.groups[name] == nil {
		r.groups[name] = &group{name, map[model.Packed]bool{}, map[model.Packed]bool{}}
	}
	r.groupOf[packed] = r.groups[name]
	return r.groups[name]
}

// rationAddresses takes out of the change what does not fit, and puts in what now does.
func (c *Compiler) rationAddresses(state *model.State, changed map[netip.Addr]bool) {
	r := c.ration
	if c.tight = false; r == nil {
		return
	}
	c.limitsChanged = c.limitsChanged || r.unlisted > 0
	fill := r.listed
	c.change.Former = nil // not all bindings are in force
	maps.DeleteFunc(c.change.Addresses, func(addr netip.Addr, _ tables.Binding) bool {
		g := r.groupOf[model.Pack(addr)]
		return g == nil || !g.listed[model.Pack(addr)]
	})
	for addr := range changed {
		c.regroup(state, model.Pack(addr))
	}
	for g, quota := range r.quotas(c.room) {
		for packed := range g.listed {
			if len(g.listed) <= quota {
				break
			}
			delete(g.listed, packed)
			g.unlisted[packed], c.change.Addresses[packed.Addr()] = true, tables.Binding{}
			r.listed--
			c.cover(packed, 1)
		}
		for packed := range g.unlisted {
			if len(g.listed) >= quota {
				break
			}
			delete(g.unlisted, packed)
			g.listed[packed], c.change.Addresses[packed.Addr()] = true, c.bindings[packed]
			r.listed, fill = r.listed+1, fill+1
			c.cover(packed, -1)
		}
	}
	c.tight, c.limitsChanged = fill > c.room, c.limitsChanged || r.unlisted > 0

	if r.coarseness > 0 && r.unlisted <= tables.MaxOverflowNets/2 {
		c.coverAnew(0)
	}
	for len(r.nets) > tables.MaxOverflowNets {
		c.coverAnew(r.coarseness + 1)
	}
	if len(c.bindings) < c.room-c.room/4 {
		c.ration = nil
	}
}

// regroup follows an address to its present owner. A new one starts unlisted.
func (c *Compiler) regroup(state *model.State, packed model.Packed) {
	r, listed := c.ration, false
	if g := r.groupOf[packed]; g != nil {
		if listed = g.listed[packed]; listed {
			r.listed--
		} else {
			c.cover(packed, -1)
		}
		delete(g.listed, packed)
		delete(g.unlisted, packed)
		if delete(r.groupOf, packed); g.size() == 0 {
			delete(r.groups, g.name)
		}
	}
	if _, bound := c.bindings[packed]; bound && listed {
		r.join(state, packed).listed[packed] = true
		r.listed++
	} else if bound {
		r.join(state, packed).unlisted[packed] = true
		c.cover(packed, 1)
	}
}

// quotas shares out the room, and returns the groups that have more or less than is theirs.
// Namespaces get equal shares, so only the largest go short.
func (r *ration) quotas(room int) map[*group]int {
	quotas := map[*group]int{}
	allot := func(g *group, quota int) {
		if room -= quota; quota != len(g.listed) {
			quotas[g] = quota
		}
	}
	for _, name := range []string{localPods, nodes} {
		if g := r.groups[name]; g != nil {
			allot(g, min(g.size(), room))
		}
	}
	var namespaces, short []*group
	for name, g := range r.groups {
		if name != localPods && name != nodes {
			namespaces = append(namespaces, g)
		}
	}
	share := sort.Search(room, func(share int) bool {
		need := 0
		for _, g := range namespaces {
			need += min(g.size(), share+1)
		}
		return need > room
	})
	for _, g := range namespaces {
		if g.size() <= share {
			allot(g, g.size())
		} else {
			short = append(short, g)
		}
	}
	// What does not divide evenly stays with those who have it.
	sort.Slice(short, func(i, j int) bool { return len(short[i].listed) < len(short[j].listed) })
	for i, g := range short {
		allot(g, room/(len(short)-i))
	}
	return quotas
}

// cover counts an address in or out of the unlisted.
func (c *Compiler) cover(packed model.Packed, n int) {
	r, addr := c.ration, packed.Addr()
	net := netip.PrefixFrom(addr, addr.BitLen()/8*(8-r.coarseness)).Masked()
	key := tables.NetKey{RuleSet: tables.OverflowNets, Net: net}
	if r.nets[net] == 0 {
		write(c.change.Nets, key, tables.PortTable(tables.Overflow))
	}
	if r.unlisted, r.nets[net] = r.unlisted+n, r.nets[net]+n; r.nets[net] == 0 {
		delete(r.nets, net)
		write(c.change.Nets, key, 0)
	}
}

func (c *Compiler) coverAnew(coarseness int) {
	all := func(n int) {
		for _, g := range c.ration.groups {
			for packed := range g.unlisted {
				c.cover(packed, n)
			}
		}
	}
	all(-1)
	c.ration.coarseness = coarseness
	all(1)
}

// strike takes the unlisted addresses out of t.
func (r *ration) strike(t tables.Tables) {
	for _, g := range r.groups {
		for packed := range g.unlisted {
			delete(t.Addresses, packed.Addr())
		}
	}
	for net := range r.nets {
		t.Nets[tables.NetKey{RuleSet: tables.OverflowNets, Net: net}] = tables.PortTable(tables.Overflow)
	}
}
