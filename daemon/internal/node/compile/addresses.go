package compile

import (
	"maps"
	"net/netip"
	"slices"
	"sort"

	"github.com/latch-policy/latch/daemon/internal/cow"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// addressQuota decides which addresses the kernel's map holds, while it is nearly full.
// The others get tables.Overflow through nets, or they would count as external and escape a Deny.
type addressQuota struct {
	shares  map[string]*share
	shareOf map[model.Packed]*share
	mapped  int
	omitted cow.Map[model.Packed, *group]
	nets    cow.Map[netip.Prefix, int] // how many omitted addresses each has
	rebound map[netip.Addr]bool        // in the update under way
	// coarseness is the eighths of an address that nets leave out.
	coarseness int
}

// A share has one namespace's addresses on other nodes, or is one of these two, which come first.
const localPods, nodes = "this node's pods", "the nodes"

type share struct {
	name            string
	mapped, omitted map[model.Packed]bool
}

func (s *share) size() int { return len(s.mapped) + len(s.omitted) }

// short returns the names of the shares that have addresses omitted.
func (q *addressQuota) short() (names []string) {
	if q == nil {
		return nil
	}
	for name, s := range q.shares {
		if len(s.omitted) > 0 {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// Tight reports whether the last update's new addresses fit only once its old ones have gone.
func (c *Compiler) Tight() bool { return c.tight }

// startQuota comes before an update that may bring so many new addresses.
func (c *Compiler) startQuota(state *model.State, arrivals int) {
	if c.quota != nil || c.bindings.count+arrivals <= c.room {
		return
	}
	c.quota = &addressQuota{shares: map[string]*share{}, shareOf: map[model.Packed]*share{}, rebound: map[netip.Addr]bool{}}
	c.quota.mapped = c.bindings.count
	for packed := range c.bindings.snapshot().all() {
		c.quota.join(state, packed).mapped[packed] = true
	}
}

func (q *addressQuota) join(state *model.State, packed model.Packed) *share {
	name := nodes
	if pod := state.Owner(packed.Addr()).Pod; state.HasSandbox(pod) {
		name = localPods
	} else if pod != nil {
		name = pod.Namespace
	}
	if q.shares[name] == nil {
		q.shares[name] = &share{name, map[model.Packed]bool{}, map[model.Packed]bool{}}
	}
	q.shareOf[packed] = q.shares[name]
	return q.shares[name]
}

// applyQuota takes out of the change what does not fit, and puts in what has room again.
func (c *Compiler) applyQuota(state *model.State, changed map[netip.Addr]bool) {
	q := c.quota
	if q == nil {
		return
	}
	peak := q.mapped
	c.change.Former = nil // not all bindings are in force
	maps.DeleteFunc(c.change.Addresses, func(addr netip.Addr, _ tables.Binding) bool {
		s := q.shareOf[model.Pack(addr)]
		return s == nil || !s.mapped[model.Pack(addr)]
	})
	maps.Copy(q.rebound, changed)
	for addr := range q.rebound {
		c.moveToShare(state, model.Pack(addr))
	}
	q.rebound = map[netip.Addr]bool{}
	for s, quota := range q.divide(c.room) {
		for packed := range s.mapped {
			if len(s.mapped) <= quota {
				break
			}
			delete(s.mapped, packed)
			q.mapped--
			c.omit(state, s, packed)
			c.change.Addresses[packed.Addr()] = tables.Binding{}
		}
		for packed := range s.omitted {
			if len(s.mapped) >= quota {
				break
			}
			c.stopOmitting(s, packed)
			s.mapped[packed], q.mapped, peak = true, q.mapped+1, peak+1
			c.change.Addresses[packed.Addr()] = c.bindings.of(state, packed.Addr()).compiled()
		}
	}
	c.tight = peak > c.room

	if q.coarseness > 0 && q.omitted.Len() <= tables.MaxOverflowNets/2 {
		c.setCoarseness(0)
	}
	for q.nets.Len() > tables.MaxOverflowNets {
		c.setCoarseness(q.coarseness + 1)
	}
	if c.bindings.count < c.room-c.room/4 {
		c.quota = nil
	}
}

// moveToShare follows an address to its present owner. A new one starts omitted.
func (c *Compiler) moveToShare(state *model.State, packed model.Packed) {
	q, mapped := c.quota, false
	if s := q.shareOf[packed]; s != nil {
		mapped = s.mapped[packed]
		if mapped {
			delete(s.mapped, packed)
			q.mapped--
		} else {
			c.stopOmitting(s, packed)
		}
		delete(q.shareOf, packed)
		if s.size() == 0 {
			delete(q.shares, s.name)
		}
	}
	switch bound := c.bindings.of(state, packed.Addr()).group != nil; {
	case bound && mapped:
		q.join(state, packed).mapped[packed] = true
		q.mapped++
	case bound:
		c.omit(state, q.join(state, packed), packed)
	}
}

// divide shares out the room, and returns the shares that have more or less than is theirs.
// Namespaces get equal parts, so only the largest go short.
func (q *addressQuota) divide(room int) map[*share]int {
	quotas := map[*share]int{}
	allot := func(s *share, quota int) {
		room -= quota
		if quota != len(s.mapped) {
			quotas[s] = quota
		}
	}
	for _, name := range []string{localPods, nodes} {
		if s := q.shares[name]; s != nil {
			allot(s, min(s.size(), room))
		}
	}
	var namespaces, short []*share
	for name, s := range q.shares {
		if name != localPods && name != nodes {
			namespaces = append(namespaces, s)
		}
	}
	each := sort.Search(room, func(each int) bool {
		need := 0
		for _, s := range namespaces {
			need += min(s.size(), each+1)
		}
		return need > room
	})
	for _, s := range namespaces {
		if s.size() <= each {
			allot(s, s.size())
		} else {
			short = append(short, s)
		}
	}
	// What does not divide evenly stays with those who have it.
	slices.SortFunc(short, func(a, b *share) int { return len(a.mapped) - len(b.mapped) })
	for i, s := range short {
		allot(s, room/(len(short)-i))
	}
	return quotas
}

func (c *Compiler) omit(state *model.State, s *share, packed model.Packed) {
	g := c.bindings.of(state, packed.Addr()).group
	s.omitted[packed] = true
	c.quota.omitted.Set(packed, g)
	c.countOverflow(g, 1)
	c.cover(packed, 1)
}

func (c *Compiler) stopOmitting(s *share, packed model.Packed) {
	c.countOverflow(c.quota.omitted.Get(packed), -1)
	c.cover(packed, -1)
	c.quota.omitted.Delete(packed)
	delete(s.omitted, packed)
}

// cover counts an address in or out of its overflow net.
func (c *Compiler) cover(packed model.Packed, n int) {
	q, addr := c.quota, packed.Addr()
	net := netip.PrefixFrom(addr, addr.BitLen()/8*(8-q.coarseness)).Masked()
	key, before := tables.NetKey{RuleSet: tables.OverflowNets, Net: net}, q.nets.Get(net)
	if before == 0 {
		write(c.change.Nets, key, tables.PortTable(tables.Overflow))
	}
	if before+n == 0 {
		q.nets.Delete(net)
		write(c.change.Nets, key, 0)
	} else {
		q.nets.Set(net, before+n)
	}
}

func (c *Compiler) setCoarseness(coarseness int) {
	for packed := range c.quota.omitted.Keys() {
		c.cover(packed, -1)
	}
	c.quota.coarseness = coarseness
	for packed := range c.quota.omitted.Keys() {
		c.cover(packed, 1)
	}
}
