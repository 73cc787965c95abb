package compile

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/cow"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Result is what a compiler held after one update. It never changes, so any goroutine may read it.
type Result struct {
	// Problems tell an operator what is past a limit.
	Problems []string
	// Warnings tell the same to the authors of the policies concerned.
	Warnings []model.Event

	pods      map[model.PodID]Pod
	origins   map[tables.RuleSet][]Origin
	ports     cow.Map[tables.PortKey, tables.Row]
	peers     cow.Map[tables.PeerKey, tables.PortTable]
	nets      cow.Map[tables.NetKey, tables.PortTable]
	addresses cow.Map[netip.Addr, tables.Binding]
}

// Pod is what was compiled for a pod that has a sandbox here, or is expected to.
type Pod struct {
	// RuleSets has ingress, then egress.
	RuleSets [2]tables.RuleSet
	// Domains is nil unless an egress rule names a domain.
	Domains *Domains
	// Degraded says how a limit makes the pod's rules stricter than written. It is empty if none does.
	Degraded string
}

// Pod returns what was compiled for a pod, or the zero value.
func (r *Result) Pod(id model.PodID) Pod { return r.pods[id] }

// Origin returns what made a decision of a present or recent rule set.
func (r *Result) Origin(id tables.RuleSet, decision tables.Decision) (Origin, bool) {
	origins, index := r.origins[id], decision.Rank()-1
	if index < 0 || index >= len(origins) {
		return Origin{}, false
	}
	return origins[index], true
}

// Tables returns what all changes so far add up to.
func (r *Result) Tables() tables.Tables {
	t := tables.New()
	maps.Insert(t.Ports, r.ports.All())
	maps.Insert(t.Peers, r.peers.All())
	maps.Insert(t.Nets, r.nets.All())
	maps.Insert(t.Addresses, r.addresses.All())
	return t
}

// Result returns the outcome of the last update.
func (c *Compiler) Result() *Result { return c.result }

func (c *Compiler) publish(state *model.State, change tables.Tables) {
	r := *c.result
	degraded := map[string]string{}
	r.Problems, r.Warnings = nil, nil
	problem := func(namespace, text string) { r.Problems, degraded[namespace] = append(r.Problems, text), text }
	for _, name := range c.Unlisted() {
		problem(name, "map addresses is full, and lacks some of "+name+"; raise --max-addresses")
	}
	for _, name := range c.Crowded() {
		problem(name, "namespace "+name+": its pods have too many identities")
	}
	for _, name := range slices.Sorted(maps.Keys(c.stripped)) {
		problem(name, "namespace "+name+": for lack of room under --max-rows, cluster policies are not enforced as written")
	}
	for _, key := range c.Refused() {
		const why = "its namespace's rules need more rows or work than latchd's --max-rows leaves room for"
		problem(key.Namespace, "NetworkPolicy "+key.String()+": "+why)
		r.Warnings = append(r.Warnings, state.Policy(key).Warning(why))
	}
	c.reassigned = c.reassigned || c.limitsChanged
	r.ports, r.peers = applied(r.ports, change.Ports), applied(r.peers, change.Peers)
	r.nets, r.addresses = applied(r.nets, change.Nets), applied(r.addresses, change.Addresses)
	if c.reassigned {
		r.pods, r.origins = map[model.PodID]Pod{}, map[tables.RuleSet][]Origin{}
		for id, s := range c.subjects {
			r.pods[id] = Pod{RuleSets: c.RuleSets(id), Domains: c.domainsOf(s.sets[model.Egress]), Degraded: degraded[id.Namespace]}
		}
		for _, old := range c.retired.sets {
			r.origins[old.id] = old.origins
		}
		for id, set := range c.ruleSets {
			origins := make([]Origin, len(set.rules))
			for i := range set.rules {
				origins[i] = set.rules[i].origin
			}
			r.origins[id] = origins
		}
	}
	c.result = &r
}

func applied[K, V comparable](table cow.Map[K, V], change map[K]V) cow.Map[K, V] {
	for key, value := range change {
		if value == *new(V) {
			table.Delete(key)
		} else {
			table.Set(key, value)
		}
	}
	return table.Clone()
}
