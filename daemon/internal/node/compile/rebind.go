package compile

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// A claim is an address to bind again. Its pod, if known, lists it and most likely owns it.
type claim struct {
	addr netip.Addr
	pod  *model.Pod
}

// rebind points addresses at their owners' identities, and drops those that no
// address has any more. It stops, and returns the rest, once an account is past its cap.
func (c *Compiler) rebind(state *model.State, claims []claim) (rest []claim) {
	if len(c.change.Addresses) == 0 && len(claims) > 0 {
		c.change.Addresses = make(map[netip.Addr]tables.Binding, len(claims))
		c.change.Former = make([]tables.Former, 0, len(claims))
	}
	b := binder{Compiler: c, state: state, replicas: map[model.Labels]binding{}}
	for len(claims) > 0 && len(c.over) == 0 {
		b.bind(claims[0])
		claims = claims[1:]
	}
	c.dropUnusedIdentities()
	return claims
}

// A binder lasts while the selectors stay as they are.
type binder struct {
	*Compiler
	state   *model.State
	scratch identity
	// replicas has pods of the namespace last seen, so that one of each workload is tested.
	namespace string
	replicas  map[model.Labels]binding
}

func (b *binder) bind(cl claim) {
	party := model.Party{Addr: cl.addr, Pod: cl.pod}
	var before binding
	if cl.pod != nil {
		before = b.bindings.get(cl.pod.Namespace, cl.addr)
	}
	now := before
	if cl.pod == nil || before.pod != cl.pod {
		party = b.state.Owner(cl.addr)
		before, now = b.bindings.get(namespaceOf(party.Pod), cl.addr), binding{owner: b.ownerOf(party), pod: party.Pod}
		if before.group == nil {
			before = b.bindings.get(namespaceOf(b.former.Owner(cl.addr).Pod), cl.addr)
		}
	}
	now.group = b.groupOf(party, before.group != nil && before.owner == now.owner && !before.group.overflow)
	b.setBinding(cl.addr, before, now)
}

func (c *Compiler) ownerOf(party model.Party) tables.Owner {
	switch {
	case party.Pod != nil:
		return c.hasher("pod").owner(party.Pod.ID())
	case party.Node != nil:
		return c.hasher("pod").owner(model.PodID{Key: model.Key{Name: party.Node.Name}})
	}
	return 0
}

// groupOf returns nil for an external address.
func (b *binder) groupOf(party model.Party, hadPlace bool) *group {
	pod := party.Pod
	ordinary := pod != nil && len(pod.Labels) <= maxReplicaLabels
	if namespaceOf(pod) != b.namespace {
		b.namespace = namespaceOf(pod)
		clear(b.replicas)
	} else if ordinary {
		if like := b.replicas[pod.Labels]; like.group != nil && like.group.size > 0 && slices.Equal(like.pod.Ports, pod.Ports) {
			return like.group
		}
	}
	anywhere := b.identify(b.state, party, &b.scratch)
	if b.scratch.id == 0 {
		return nil
	}
	name := uncapped
	if pod != nil && len(b.scratch.selectors) > 0 {
		name = pod.Namespace
	}
	n := b.namespaces[name]
	if n == nil {
		n = &namespaceGroups{name: name, admitted: map[tables.Identity]*group{}}
		b.namespaces[name] = n
	}
	g := cmp.Or(n.admitted[b.scratch.id], n.overflow[b.scratch.id])
	if g == nil {
		// New pods queue behind those that wait. A change of selectors takes no pod's place.
		g = b.newGroup(n, &b.scratch, len(n.overflow) > 0 && !hadPlace)
	}
	if anywhere && ordinary && len(b.replicas) < maxReplicas {
		b.replicas[pod.Labels] = binding{group: g, pod: pod}
	}
	return g
}

// These keep the map of replicas quick to clear, and its keys quick to hash.
const maxReplicas, maxReplicaLabels = 256, 2048

func (c *Compiler) setBinding(addr netip.Addr, before, now binding) {
	if now == before {
		return
	}
	c.bindings.replace(addr, before, now)
	if now.group == before.group && now.owner == before.owner {
		return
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
