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

// identify describes a party in i, whose slices it reuses. An external address has no id.
// It reports whether the answer holds at any address.
func (c *Compiler) identify(state *model.State, party model.Party, i *identity) (anywhere bool) {
	*i = identity{selectors: i.selectors[:0], ports: i.ports[:0]}
	switch pod := party.Pod; {
	case pod != nil:
		i.id, anywhere = tables.AnyPod, true
		ns := state.Namespace(pod.Namespace)
		steps := 0
		c.tested = c.tested[:0]
		c.index.candidates(ns, pod, func(s *selector) {
			if !s.bound {
				return
			}
			c.tested, steps = append(c.tested, s), steps+s.weight
			anywhere = anywhere && s.peer.Block == nil
			if s.selects(ns, pod, party.Addr) {
				i.selectors = append(i.selectors, s)
			}
		})
		c.work += steps
		if steps > freeSteps {
			c.chargeTests(c.tested, freeSteps+freeStepsPerLabel*pod.Labels.Len())
		}
		for _, port := range pod.Ports {
			if slices.ContainsFunc(i.selectors, func(s *selector) bool { return s.names(port) }) {
				i.ports = append(i.ports, port)
			}
		}
	case party.Node != nil:
		for _, s := range c.index.nodes {
			if s.bound && party.IsNode(s.peer.Nodes, s.deniesNodes) {
				i.selectors = append(i.selectors, s)
			}
		}
	default:
		return false
	}
	slices.SortFunc(i.selectors, func(a, b *selector) int { return cmp.Compare(a.id, b.id) })
	h := c.hasher("answers")
	h.namedPorts(i.ports)
	for _, s := range i.selectors {
		h.number(s.id)
	}
	i.id |= tables.Identity(h.sum())
	return anywhere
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
