package compile

import (
	"fmt"
	"maps"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/cow"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// hostPorts keeps the two tables by which this node applies the Admin Deny rules behind the cluster's hostPorts.
type hostPorts struct {
	byNode  cow.Map[string, map[tables.HostPort]tables.Target] // its values never change, since Results read them
	count   int
	targets map[tables.Target]*target
	denials map[tables.Denial]bool // replaced, never changed

	short        map[string]bool // nodes that have hostPorts for which there was no room
	denialsShort bool
}

// A target stands for all hostPorts that have the same rules behind them, as a DaemonSet's do.
type target struct {
	id    tables.Target
	rules []*model.Rule // the enforced Admin ingress rules for the port, up to the last that denies
	users int
}

func (c *Compiler) targetOf(state *model.State, to model.Forward, protocol model.Protocol) *target {
	covers := func(p model.Port) bool {
		if p.Name == "" {
			return p.Protocol == protocol && p.First <= to.Port && to.Port <= p.Last
		}
		return (p.Protocol == 0 || p.Protocol == protocol) && slices.Contains(to.Pod.Ports, model.NamedPort{Name: p.Name, Protocol: protocol, Port: to.Port})
	}
	var t target
	var rules []*model.Rule
	h := c.salt.hasher("target")
	for _, p := range slices.DeleteFunc(state.AdminPoliciesFor(to.Pod), state.Audited) {
		for i := range p.Sides[model.Ingress].Rules {
			r := &p.Sides[model.Ingress].Rules[i]
			if !r.AnyPort && !slices.ContainsFunc(r.Ports, covers) {
				continue
			}
			rules = append(rules, r)
			h.number(c.digestOf(state, p, model.Ingress).sum, uint64(i))
			if r.Action == model.Deny {
				t = target{id: tables.Target(h.sum()), rules: rules}
			}
		}
	}
	return &t
}

func (t *target) denies(ns *model.Namespace, pod *model.Pod) bool {
	selects := func(p model.Peer) bool { return p.Pods != nil && p.Pods.Matches(ns, pod) }
	first := slices.IndexFunc(t.rules, func(r *model.Rule) bool { return r.AnyPeer || slices.ContainsFunc(r.Peers, selects) })
	return first >= 0 && t.rules[first].Action == model.Deny
}

// updateHostPorts comes after assign, whose subjects are the senders.
func (c *Compiler) updateHostPorts(state *model.State, changes model.Changes) {
	h, wasFull := &c.hostPorts, c.hostPorts.full()
	stale := changes.HostPorts
	clusterWide := slices.ContainsFunc(slices.Collect(maps.Keys(changes.Policies)), func(id model.ObjectID) bool { return id.Namespace == cluster })
	if clusterWide || len(changes.Namespaces) > 0 {
		relabelled := func(pod *model.Pod) bool { return changes.Namespaces[pod.Namespace] }
		for node, pods := range state.HostPortPods() {
			if clusterWide || slices.ContainsFunc(pods, relabelled) {
				stale[node] = true
			}
		}
	}
	for node := range stale {
		c.compileHostPorts(state, node)
	}
	for _, node := range slices.Sorted(maps.Keys(h.short)) {
		if h.count < tables.MaxHostPorts {
			c.compileHostPorts(state, node)
		}
	}
	if len(stale) > 0 || c.assigned {
		c.compileDenials(state)
	}
	c.overflowChanged = c.overflowChanged || h.full() != wasFull
}

func (c *Compiler) compileHostPorts(state *model.State, node string) {
	h := &c.hostPorts
	have, want := h.byNode.Get(node), map[tables.HostPort]tables.Target{}
	h.count -= len(have)
	delete(h.short, node)
	for socket, to := range state.HostPorts(node) {
		t := c.targetOf(state, to, socket.Protocol)
		if t.rules == nil {
			continue
		}
		if h.count == tables.MaxHostPorts {
			h.short[node] = true
			break
		}
		if h.targets[t.id] == nil {
			h.targets[t.id] = t
		}
		h.targets[t.id].users++
		h.count++
		owner := c.salt.Owner(model.PodID{Key: model.Key{Name: node}})
		want[tables.HostPort{Node: owner, Addr: socket.Addr, Protocol: uint8(socket.Protocol), Port: socket.Port}] = t.id
	}
	for _, id := range have {
		h.targets[id].users--
	}
	maps.Copy(c.change.HostPorts, tables.DiffMap(have, want))
	if len(want) == 0 {
		h.byNode.Delete(node)
	} else {
		h.byNode.Set(node, want)
	}
}

func (c *Compiler) compileDenials(state *model.State) {
	h, want := &c.hostPorts, map[tables.Denial]bool{}
	maps.DeleteFunc(h.targets, func(_ tables.Target, t *target) bool { return t.users == 0 })
	h.denialsShort = false
	for id, t := range h.targets {
		for pod, s := range c.subjects {
			denies := t.denies(state.Namespace(pod.Namespace), s.pod)
			if denies && len(want) == tables.MaxHostPorts {
				h.denialsShort = true
			} else if denies {
				want[tables.Denial{Target: id, Sender: c.salt.Owner(pod)}] = true
			}
		}
	}
	c.change.Denials, h.denials = tables.DiffMap(h.denials, want), want
}

func (h *hostPorts) full() bool { return len(h.short) > 0 || h.denialsShort }

func (h *hostPorts) problems() []string {
	if !h.full() {
		return nil
	}
	return []string{fmt.Sprintf("Admin Deny rules cover too many hostPorts for %d entries: pods here can reach some of them if they are masqueraded on the way; "+
		"use fewer hostPorts, or deny egress to those ports of the nodes", tables.MaxHostPorts)}
}
