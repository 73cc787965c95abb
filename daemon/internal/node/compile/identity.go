package compile

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// identity is how a pod or a node answers all that this node's rules ask.
type identity struct {
	id        tables.Identity
	selectors []*selector       // that select it
	ports     []model.NamedPort // that those name
	home      string            // the namespace that it counts against; none for nodes
	addresses int               // how many are bound to it
}

// unknownPod is the identity of a pod whose namespace may have no more. No
// selector accepts it, and every one that might deny it does.
const unknownPod = 2 | tables.AnyPod

// identify describes a party in i, whose slices it reuses. A stranger has no id.
func (c *Compiler) identify(state *model.State, party model.Party, i *identity) tables.Owner {
	*i = identity{selectors: i.selectors[:0], ports: i.ports[:0]}
	var owner model.PodID
	switch pod := party.Pod; {
	case pod != nil:
		i.id, i.home, owner = tables.AnyPod, pod.Namespace, pod.ID()
		ns := state.Namespace(pod.Namespace)
		blind, steps := c.blinded[pod.Namespace].askers, 0
		c.tested = c.tested[:0]
		c.index.candidates(ns, pod, func(s *selector) {
			if !s.bound {
				return
			}
			c.tested, steps = append(c.tested, s), steps+s.weight
			if blind[s] == "" && s.selects(ns, pod, party.Addr) {
				i.selectors = append(i.selectors, s)
			}
		})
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
			if s.bound && s.peer.Nodes.Matches(party.Node.Labels) {
				i.selectors = append(i.selectors, s)
			}
		}
	default:
		return 0
	}
	if len(i.selectors) == 0 {
		i.home = "" // all such pods share one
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

// rebind points addresses at their owners' identities, writes the rows of
// those that are new, and collects those that no address has any more.
// It stops, and returns the rest, once a namespace is over its share.
func (c *Compiler) rebind(state *model.State, addrs []netip.Addr) (rest map[netip.Addr]bool) {
	rest = map[netip.Addr]bool{}
	touched := map[*identity]bool{} // true if new
	var scratch identity
	if len(c.change.Addresses) == 0 {
		c.change.Addresses = make(map[netip.Addr]tables.Binding, len(addrs))
		c.change.Former = make([]tables.Former, 0, len(addrs))
	}
	for _, addr := range addrs {
		if len(c.over) > 0 {
			rest[addr] = true
		} else {
			c.bind(state, addr, &scratch, touched)
		}
	}
	for namespace, addrs := range c.waiting {
		for addr := range addrs {
			if c.full(namespace) {
				break
			}
			c.bind(state, addr, &scratch, touched)
		}
	}
	for i := range touched {
		if i.addresses == 0 {
			c.dropIdentity(i)
		}
	}
	for i, born := range touched {
		if born && i.addresses > 0 {
			c.addRows(i)
		}
	}
	return rest
}

func (c *Compiler) bind(state *model.State, addr netip.Addr, scratch *identity, touched map[*identity]bool) {
	owner := c.identify(state, state.Owner(addr), scratch)
	now, before := tables.Binding{Identity: scratch.id, Owner: owner}, c.bindings[model.Pack(addr)]
	if now == before {
		return
	}
	if old := c.identities[before.Identity]; old != nil {
		if old.addresses--; old.addresses == 0 {
			add(c.headcount, old.home, -1)
			if !touched[old] {
				touched[old] = false
			}
		}
	} else if before.Identity == unknownPod {
		c.stopWaiting(addr)
	}

	switch i := c.identities[now.Identity]; {
	case now.Identity == 0:
	case i != nil && i.addresses > 0:
		i.addresses++
	case c.full(scratch.home):
		now.Identity = unknownPod
		c.wait(scratch.home, addr)
	default:
		if i == nil {
			i = &identity{id: scratch.id, selectors: slices.Clone(scratch.selectors), ports: slices.Clone(scratch.ports)}
			c.identities[i.id], touched[i] = i, true
			for _, s := range i.selectors {
				s.identities[i] = true
			}
		}
		i.home, i.addresses = scratch.home, 1
		add(c.headcount, i.home, 1)
	}

	if now != before {
		c.setBinding(addr, before, now)
	}
}

func (c *Compiler) setBinding(addr netip.Addr, before, now tables.Binding) {
	if c.change.Addresses[addr] = now; len(c.change.Addresses) > len(c.change.Former) {
		c.change.Former = append(c.change.Former, tables.Former{Addr: addr, Binding: before})
	}
	if now == (tables.Binding{}) {
		delete(c.bindings, model.Pack(addr))
	} else {
		c.bindings[model.Pack(addr)] = now
	}
}

func (c *Compiler) boundTo(identities map[*identity]bool) (addrs []netip.Addr) {
	if len(identities) == 0 {
		return nil
	}
	for packed, binding := range c.bindings {
		if identities[c.identities[binding.Identity]] {
			addrs = append(addrs, packed.Addr())
		}
	}
	return addrs
}

func (c *Compiler) dropIdentity(i *identity) {
	delete(c.identities, i.id)
	for _, s := range i.selectors {
		delete(s.identities, i)
		for set := range s.users {
			c.dropPeer(set, i.id)
		}
	}
}

// add changes a count, and keeps none that is zero.
func add(counts map[string]int, key string, n int) {
	if counts[key] += n; counts[key] == 0 {
		delete(counts, key)
	}
}
