package compile

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/cow"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Result is what a compiler held after one update. It never changes, so any goroutine
// may read it. It shares its rows and addresses with the compiler.
type Result struct {
	// Problems tell an operator what is past a limit.
	Problems []string
	// Warnings tell the same to the authors of the policies concerned, with one for each policy.
	Warnings []model.Event

	pods         cow.Map[model.PodID, Pod]
	ruleSets     cow.Map[tables.RuleSet, compiledSet]
	portTables   cow.Map[tables.PortTable, *portTable]
	bindings     bindings
	omitted      cow.Map[model.Packed, *group]
	overflowNets cow.Map[netip.Prefix, int]
	hostPorts    cow.Map[string, map[tables.HostPort]tables.Target]
	denials      map[tables.Denial]bool
}

// compiledSet is a rule set. One that has gone keeps its origins for a while,
// since its events may still be on the way.
type compiledSet struct {
	origins []Origin
	nets    map[netip.Prefix]tables.PortTable // nil once it has gone
	peers   cow.Map[tables.Identity, tables.PortTable]
}

const maxRetiredSets, maxRetiredRules = 256, 1 << 16

// Pod is what was compiled for a pod that has a sandbox here, or is expected to.
type Pod struct {
	// RuleSets has ingress, then egress.
	RuleSets [2]tables.RuleSet
	// Domains is nil unless an egress rule names a domain. It changes only with the egress rule set.
	Domains *Domains
	// Degraded says how a limit makes the pod's rules stricter than written. It is empty if none does.
	Degraded string
}

// Pod returns what was compiled for a pod, or the zero value.
func (r *Result) Pod(id model.PodID) Pod { return r.pods.Get(id) }

// Origin returns what made a decision of a present or recent rule set.
func (r *Result) Origin(id tables.RuleSet, decision tables.Decision) (Origin, bool) {
	origins, index := r.ruleSets.Get(id).origins, decision.Rank()-1
	if index < 0 || index >= len(origins) {
		return Origin{}, false
	}
	return origins[index], true
}

// Tables returns what all changes so far add up to.
func (r *Result) Tables() tables.Tables {
	t := tables.New()
	t.Addresses = make(map[netip.Addr]tables.Binding, r.bindings.count-r.omitted.Len())
	for packed, b := range r.bindings.all() {
		if r.omitted.Get(packed) == nil {
			t.Addresses[packed.Addr()] = b.compiled()
		}
	}
	for net := range r.overflowNets.Keys() {
		t.Nets[tables.NetKey{RuleSet: tables.OverflowNets, Net: net}] = tables.PortTable(tables.Overflow)
	}
	for table := range r.portTables.Values() {
		for _, row := range table.rows {
			t.Ports[row.key] = row.row
		}
	}
	for id, set := range r.ruleSets.All() {
		for identity, table := range set.peers.All() {
			t.Peers[tables.PeerKey{RuleSet: id, Identity: identity}] = table
		}
		for net, table := range set.nets {
			t.Nets[tables.NetKey{RuleSet: id, Net: net}] = table
		}
	}
	for ports := range r.hostPorts.Values() {
		maps.Copy(t.HostPorts, ports)
	}
	maps.Copy(t.Denials, r.denials)
	return t
}

// Result returns the outcome of the last update.
func (c *Compiler) Result() *Result { return c.result }

func (c *Compiler) publish(state *model.State) {
	last := c.result
	r := &Result{
		Problems: last.Problems, Warnings: last.Warnings,
		pods: last.pods.Clone(), ruleSets: last.ruleSets.Clone(),
		portTables: c.portTables.Clone(), bindings: c.bindings.snapshot(),
		hostPorts: c.hostPorts.byNode.Clone(), denials: c.hostPorts.denials,
	}
	if c.quota != nil {
		r.omitted, r.overflowNets = c.quota.omitted.Clone(), c.quota.nets.Clone()
	}
	c.publishRuleSets(r)
	if c.assigned || c.overflowChanged {
		report := c.report(state)
		r.Problems, r.Warnings = append(report.problems, c.hostPorts.problems()...), report.warnings
		c.publishPods(r, last, report.degraded)
	}
	// Cloning a map that has been written changes it, which must not happen once others read it.
	r.pods, r.ruleSets = r.pods.Clone(), r.ruleSets.Clone()
	c.result = r
}

func (c *Compiler) publishRuleSets(r *Result) {
	retired := len(c.retired)
	for id := range c.edited {
		set, old := c.ruleSets[id], r.ruleSets.Get(id)
		switch {
		case set != nil && old.origins == nil:
			r.ruleSets.Set(id, compiledSet{set.origins(), set.nets, set.peers.Clone()})
		case set != nil:
			r.ruleSets.Set(id, compiledSet{old.origins, set.nets, set.peers.Clone()})
		case old.nets != nil:
			r.ruleSets.Set(id, compiledSet{origins: old.origins})
			c.retired = append(c.retired, id)
		}
	}
	grew := len(c.retired) > retired
	if len(c.edited) > 0 {
		c.retired = slices.DeleteFunc(c.retired, func(id tables.RuleSet) bool { return c.ruleSets[id] != nil })
	}
	if !grew {
		return
	}
	rules := 0
	for _, id := range c.retired {
		rules += len(r.ruleSets.Get(id).origins)
	}
	for len(c.retired) > maxRetiredSets || len(c.retired) > 1 && rules > maxRetiredRules {
		rules -= len(r.ruleSets.Get(c.retired[0]).origins)
		r.ruleSets.Delete(c.retired[0])
		c.retired = c.retired[1:]
	}
}

func (s *ruleSet) origins() []Origin {
	origins := make([]Origin, len(s.rules)-len(s.overflowRules))
	for i := range origins {
		origins[i] = s.rules[i].origin
	}
	return origins
}

func (c *Compiler) publishPods(r, last *Result, degraded map[model.PodID]string) {
	domains := map[tables.RuleSet]*Domains{}
	for id, pod := range last.pods.All() {
		if pod.Domains != nil {
			domains[pod.Domains.RuleSet] = pod.Domains
		}
		if c.subjects[id] == nil {
			r.pods.Delete(id)
			c.reassigned = true
		}
	}
	for id, s := range c.subjects {
		ingress, egress := s.sets[model.Ingress], s.sets[model.Egress]
		if egress.id&tables.NamesDomains != 0 && domains[egress.id] == nil {
			domains[egress.id] = c.domainsOf(egress)
		}
		pod := Pod{[2]tables.RuleSet{ingress.id, egress.id}, domains[egress.id], degraded[id]}
		if pod != last.Pod(id) {
			r.pods.Set(id, pod)
			c.reassigned = true
		}
	}
}
