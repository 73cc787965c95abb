package compile

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// identity is all that this node's rules can tell about a pod or a node.
type identity struct {
	id        tables.Identity
	selectors []*selector       // that select it
	ports     []model.NamedPort // that those name
	groups    int               // how many are admitted to it
}

// A group is the addresses in one namespace that are due one identity. Only
// admitted groups have it, and so have rows. The others have tables.Overflow.
type group struct {
	*identity
	overflow  bool // never changes, since Results read it
	namespace *namespaceGroups
	serial    int // higher is newer
	size      int

	overflowAddrs map[netip.Addr]bool
}

type namespaceGroups struct {
	name               string
	admitted, overflow map[tables.Identity]*group
}

// uncapped stands for a namespace in the groups of nodes, and of pods that nothing selects.
const uncapped = ""

// binding is a tables.Binding that also says which identity an overflow peer is due.
type binding struct {
	group *group
	owner tables.Owner
}

func (b binding) compiled() tables.Binding {
	switch {
	case b.group == nil:
		return tables.Binding{}
	case b.group.overflow:
		return tables.Binding{Identity: tables.Overflow, Owner: b.owner}
	}
	return tables.Binding{Identity: b.group.id, Owner: b.owner}
}

// identify describes a party in i, whose slices it reuses. An external address has no id.
func (c *Compiler) identify(state *model.State, party model.Party, i *identity) tables.Owner {
	*i = identity{selectors: i.selectors[:0], ports: i.ports[:0]}
	var owner model.PodID
	switch pod := party.Pod; {
	case pod != nil:
		i.id, owner = tables.AnyPod, pod.ID()
		ns := state.Namespace(pod.Namespace)
		steps := 0
		c.tested = c.tested[:0]
		c.index.candidates(ns, pod, func(s *selector) {
			if !s.bound {
				return
			}
			c.tested, steps = append(c.tested, s), steps+s.weight
			if s.selects(ns, pod, party.Addr) {
				i.selectors = append(i.selectors, s)
			}
		})
		c.work += steps
		if free := freeSteps + freeStepsPerLabel*len(pod.Labels); steps > free {
			c.chargeTests(c.tested, free)
		}
		for _, port := range pod.Ports {
			if slices.ContainsFunc(i.selectors, func(s *selector) bool { return s.names(port) }) {
				i.ports = append(i.ports, port)
			}
		}
	case party.Node != nil:
		owner.Name = party.Node.Name
		for _, s := range c.index.nodes {
			if s.bound && party.IsNode(s.peer.Nodes, s.deniesNodes) {
				i.selectors = append(i.selectors, s)
			}
		}
	default:
		return 0
	}
	slices.SortFunc(i.selectors, func(a, b *selector) int { return cmp.Compare(a.id, b.id) })
	h := c.hasher("answers")
	h.namedPorts(i.ports)
	for _, s := range i.selectors {
		h.number(s.id)
	}
	i.id |= tables.Identity(h.sum())
	return c.hasher("pod").owner(owner)
}

// rebind points addresses at their owners' identities, and drops those that no
// address has any more. It stops, and returns the rest, once an account is past its cap.
func (c *Compiler) rebind(state *model.State, addrs []netip.Addr) (rest []netip.Addr) {
	if len(c.change.Addresses) == 0 && len(addrs) > 0 {
		c.change.Addresses = make(map[netip.Addr]tables.Binding, len(addrs))
		c.change.Former = make([]tables.Former, 0, len(addrs))
	}
	var scratch identity
	for len(addrs) > 0 && len(c.over) == 0 {
		c.bind(state, addrs[0], &scratch)
		addrs = addrs[1:]
	}
	c.dropUnusedIdentities()
	return addrs
}

func (c *Compiler) bind(state *model.State, addr netip.Addr, scratch *identity) {
	party, before := state.Owner(addr), c.bindings.Get(model.Pack(addr))
	now := binding{owner: c.identify(state, party, scratch)}
	if scratch.id != 0 {
		name := uncapped
		if party.Pod != nil && len(scratch.selectors) > 0 {
			name = party.Pod.Namespace
		}
		n := c.namespaces[name]
		if n == nil {
			n = &namespaceGroups{name: name, admitted: map[tables.Identity]*group{}}
			c.namespaces[name] = n
		}
		now.group = cmp.Or(n.admitted[scratch.id], n.overflow[scratch.id])
		if now.group == nil {
			// New pods queue behind those that wait. A change of selectors takes no pod's place.
			hadPlace := before.owner == now.owner && !before.group.overflow
			now.group = c.newGroup(n, scratch, len(n.overflow) > 0 && !hadPlace)
		}
	}
	c.setBinding(addr, before, now)
}

func (c *Compiler) newGroup(n *namespaceGroups, like *identity, overflow bool) *group {
	c.groupsMade++
	g := &group{identity: c.identities[like.id], overflow: overflow, namespace: n, serial: c.groupsMade}
	isNew := g.identity == nil
	if isNew {
		g.identity = &identity{id: like.id, selectors: slices.Clone(like.selectors), ports: slices.Clone(like.ports)}
	}
	if overflow {
		if n.overflow == nil {
			n.overflow = map[tables.Identity]*group{}
		}
		g.overflowAddrs, n.overflow[g.id], c.overflowing[n.name] = map[netip.Addr]bool{}, g, true
		return g
	}
	if isNew {
		c.identities[g.id], c.newIdentities = g.identity, append(c.newIdentities, g.identity)
		for _, s := range g.selectors {
			s.identities[g.identity] = true
		}
	}
	g.groups++
	n.admitted[g.id] = g
	if n.name != uncapped && len(n.admitted) > maxIdentities {
		c.unchecked[n.name] = true
	}
	return g
}

func (c *Compiler) dropGroup(g *group) {
	n := g.namespace
	if g.overflow {
		delete(n.overflow, g.id)
	} else {
		delete(n.admitted, g.id)
		g.groups--
		c.unused = append(c.unused, g.identity)
	}
	if len(n.overflow) == 0 {
		delete(c.overflowing, n.name)
	}
	if len(n.admitted)+len(n.overflow) == 0 {
		delete(c.namespaces, n.name)
	}
}

func (c *Compiler) setBinding(addr netip.Addr, before, now binding) {
	if now == before {
		return
	}
	if now.group == nil {
		c.bindings.Delete(model.Pack(addr))
	} else {
		c.bindings.Set(model.Pack(addr), now)
	}
	if now.group != before.group {
		c.resize(now.group, addr, 1)
		c.resize(before.group, addr, -1)
	}
	if c.quota != nil {
		c.quota.rebound[addr] = true
	}
	c.work += stepsPerWrite
	c.change.Addresses[addr] = now.compiled()
	if len(c.change.Addresses) > len(c.change.Former) {
		c.change.Former = append(c.change.Former, tables.Former{Addr: addr, Binding: before.compiled()})
	}
}

// resize counts an address in or out of a group.
func (c *Compiler) resize(g *group, addr netip.Addr, n int) {
	if g == nil {
		return
	}
	if g.overflow {
		c.countOverflow(g, n)
		if n > 0 {
			g.overflowAddrs[addr] = true
		} else {
			delete(g.overflowAddrs, addr)
		}
	}
	g.size += n
	if g.size == 0 {
		c.dropGroup(g)
	}
}

// dropUndoneBindings takes out of the change the addresses that overload has bound back to what they had.
func (c *Compiler) dropUndoneBindings() {
	if len(c.rounds)+len(c.droppedAudit) == 0 && c.retrying == nil && !c.overflowChanged {
		return
	}
	kept := c.change.Former[:0]
	for _, former := range c.change.Former {
		if c.change.Addresses[former.Addr] == former.Binding {
			delete(c.change.Addresses, former.Addr)
		} else {
			kept = append(kept, former)
		}
	}
	c.change.Former = kept
}

func (c *Compiler) dropUnusedIdentities() {
	for _, i := range c.unused {
		if i.groups > 0 || c.identities[i.id] != i {
			continue
		}
		delete(c.identities, i.id)
		for _, s := range i.selectors {
			delete(s.identities, i)
			for set := range s.users {
				c.dropPeer(set, i.id)
			}
		}
	}
	c.unused = c.unused[:0]
}
