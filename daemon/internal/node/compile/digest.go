package compile

import (
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// digest is what one side of a policy brings to a rule set.
type digest struct {
	sum     uint64
	queries [][]query // of each rule
	steps   int       // to lay its rules out

	denies, passes, namesDomains, namesPorts bool
}

// backends are the rules that a Service stands for.
type backends struct {
	rules []model.Rule
	sum   uint64
	steps int
}

// backendsOf does its work once in an update, however many peers name the Service.
func (c *Compiler) backendsOf(state *model.State, service model.Key) *backends {
	if c.backends[service] == nil {
		b, h := &backends{rules: state.ServiceRules(service)}, c.salt.hasher("service")
		for i := range b.rules {
			h.rule(&b.rules[i])
			b.steps += stepsOf(&b.rules[i])
		}
		b.sum, c.backends[service] = h.sum(), b
	}
	return c.backends[service]
}

// digestOf does its work once for each version of a policy, and only for one that has a pod here.
func (c *Compiler) digestOf(state *model.State, p *model.Policy, direction model.Direction) *digest {
	if c.digests[p] == nil {
		c.digests[p] = &[2]digest{c.digest(state, p, model.Ingress), c.digest(state, p, model.Egress)}
	}
	return &c.digests[p][direction]
}

// digest only counts the backends of a service peer. A small policy can name
// millions, so they wait for layOut, which keeps to the namespace's cap.
func (c *Compiler) digest(state *model.State, p *model.Policy, direction model.Direction) (d digest) {
	side := &p.Sides[direction]
	h := c.salt.hasher("policy")
	h.text(p.Namespace, p.Name)
	if p.Kind != model.KindNetworkPolicy && p.Kind != model.KindClusterPolicy { // pinned rule sets of those two derive from the name alone
		h.text(p.Kind)
	}
	h.number(uint64(p.Tier))
	h.flag(side.Isolates)
	for i := range side.Rules {
		r := &side.Rules[i]
		h.rule(r)
		d.steps += stepsOf(r)
		for _, peer := range r.Peers {
			if peer.Service != nil {
				b := c.backendsOf(state, *peer.Service)
				h.number(b.sum)
				d.steps += b.steps + len(b.rules)*(stepsPerServiceRule+len(r.Ports))
			}
		}
		if slices.ContainsFunc(r.Peers, func(peer model.Peer) bool { return peer.Domain != "" }) {
			d.namesDomains = true
			if p.Namespace != cluster {
				d.steps += stepsPerDomainPort * (1 + len(r.Ports))
			}
		}
		d.denies = d.denies || r.Action == model.Deny
		d.passes = d.passes || r.Action == model.Pass
		d.namesPorts = d.namesPorts || namesPorts(r.Ports)
		d.queries = append(d.queries, c.queries(r, direction))
	}
	d.sum = h.sum()
	return d
}

func stepsOf(r *model.Rule) int {
	steps := stepsPerRule*(1+len(r.Peers)) + len(r.Ports)
	for _, peer := range r.Peers {
		if peer.Block != nil {
			steps += stepsPerRule * len(peer.Block.Except)
		}
	}
	return steps
}

func (c *Compiler) queries(r *model.Rule, direction model.Direction) (queries []query) {
	var names []string
	for _, port := range slices.Concat(r.Ports, r.Within) {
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
	if names != nil && (r.AnyPeer || slices.ContainsFunc(r.Peers, model.Peer.IsEveryPod)) {
		add(model.Peer{})
	}
	for _, peer := range r.Peers {
		if peer.Nodes != nil || peer.Pods != nil && !peer.IsEveryPod() || peer.Block != nil && names != nil {
			add(peer)
		}
	}
	return queries
}
