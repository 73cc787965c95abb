package compile

import (
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// digest is what one side of a policy brings to a rule set.
type digest struct {
	sum   uint64
	rules []flatRule
	steps int // to lay its rules out

	denies, passes, namesDomains, namesPorts bool
}

// flatRule is a rule of a policy, or what one of its service peers stands for.
type flatRule struct {
	*model.Rule
	index   int // in the policy
	queries []query
}

// flatRules gives each service peer rules of its own, since it has its own ports.
func flatRules(state *model.State, side *model.Side) (flat []flatRule) {
	for i := range side.Rules {
		r := &side.Rules[i]
		flat = append(flat, flatRule{Rule: r, index: i})
		for _, backends := range state.BackendRules(r) {
			flat = append(flat, flatRule{Rule: &backends, index: i})
		}
	}
	return flat
}

// digestOf does its work once for each version of a policy, and only for one that has a pod here.
func (c *Compiler) digestOf(state *model.State, p *model.Policy, direction model.Direction) *digest {
	if c.digests[p] == nil {
		c.digests[p] = &[2]digest{c.digest(state, p, model.Ingress), c.digest(state, p, model.Egress)}
	}
	return &c.digests[p][direction]
}

func (c *Compiler) digest(state *model.State, p *model.Policy, direction model.Direction) (d digest) {
	side := &p.Sides[direction]
	d.rules = flatRules(state, side)
	h := c.salt.hasher("policy")
	h.text(p.Namespace, p.Name)
	if p.Kind != model.KindNetworkPolicy && p.Kind != model.KindClusterPolicy { // pinned rule sets of those two derive from the name alone
		h.text(p.Kind)
	}
	h.number(uint64(p.Tier))
	h.flag(side.Isolates)
	for i, r := range d.rules {
		if p.Kind == model.KindLatchPolicy {
			h.number(uint64(r.index), uint64(len(r.Within)))
		}
		ports := slices.Concat(r.Ports, r.Within)
		h.text(r.Name)
		h.flag(r.AnyPeer, r.AnyPort)
		h.number(uint64(r.Action), uint64(len(r.Peers)), uint64(len(r.Ports)))
		d.steps += stepsPerRule*(1+len(r.Peers)) + len(ports)
		for _, peer := range r.Peers {
			h.peer(peer)
			d.namesDomains = d.namesDomains || peer.Domain != ""
			if peer.Block != nil {
				d.steps += stepsPerRule * len(peer.Block.Except)
			}
		}
		for _, port := range ports {
			h.text(port.Name)
			h.number(uint64(port.Protocol), uint64(port.First), uint64(port.Last))
		}
		d.denies = d.denies || r.Action == model.Deny
		d.passes = d.passes || r.Action == model.Pass
		d.namesPorts = d.namesPorts || namesPorts(ports)
		d.rules[i].queries = c.queries(r.Rule, ports, direction)
	}
	d.sum = h.sum()
	return d
}

func (c *Compiler) queries(r *model.Rule, ports []model.Port, direction model.Direction) (queries []query) {
	var names []string
	for _, port := range ports {
		// Ingress resolves names on the subject, not on the peer.
		if port.Name != "" && direction == model.Egress {
			names = append(names, port.Name)
		}
	}
	slices.Sort(names)
	h := c.hasher("names")
	h.text(names...)
	namesSum := h.sum()
	add := func(peer model.Peer) {
		h := c.hasher("question") // pinned identities derive from this word
		h.number(namesSum)
		h.peer(peer)
		deniesNodes := peer.Nodes != nil && r.Action == model.Deny
		if deniesNodes {
			h.flag(true)
		}
		queries = append(queries, query{h.sum(), peer, names, deniesNodes})
	}
	// Rules by address, and for every pod, have rows that need no query. But
	// only a pod can resolve their named ports.
	if names != nil && (r.AnyPeer || slices.ContainsFunc(r.Peers, isEveryPod)) {
		add(model.Peer{})
	}
	for _, peer := range r.Peers {
		if peer.Nodes != nil || peer.Pods != nil && !isEveryPod(peer) || peer.Block != nil && names != nil {
			add(peer)
		}
	}
	return queries
}
