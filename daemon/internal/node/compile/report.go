package compile

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// report says what the overload rules have made stricter than written.
type report struct {
	problems []string
	warnings []model.Event
	degraded map[model.PodID]string
}

const (
	overflowEffect = "no rule accepts them by selector, and any Deny or Pass rule by selector denies them"
	meetsOverflow  = "some peers do not fit in the node's tables; " + overflowEffect
	maxListed      = 20
)

func (c *Compiler) report(state *model.State) report {
	if len(c.replaced)+c.overflowPods+c.overflowNodes == 0 {
		return report{}
	}
	r := report{degraded: map[model.PodID]string{}}
	if short := c.quota.short(); short != nil {
		r.problems = append(r.problems, fmt.Sprintf("map addresses is full, and lacks some of %s: %s; raise --max-addresses", someOf(short), overflowEffect))
	}
	if len(c.overflowing) > 0 {
		r.problems = append(r.problems, fmt.Sprintf(
			"namespace %s: its pods have too many identities, and the newest do not fit: %s; select them by fewer labels, or below %d identities raise --max-rows",
			someOf(slices.Sorted(maps.Keys(c.overflowing))), overflowEffect, maxIdentities))
	}

	warnings := map[model.ObjectID]string{}
	replacedIn := map[model.ObjectID]map[string]bool{}
	affected := map[*ruleSet][]model.ObjectID{}
	for _, set := range c.ruleSets {
		affected[set] = c.affectedByOverflow(set)
		for _, key := range affected[set] {
			warnings[key] = meetsOverflow
		}
	}
	for id, s := range c.subjects {
		var reason string
		for _, key := range s.replaced {
			if replacedIn[key] == nil {
				replacedIn[key] = map[string]bool{}
			}
			replacedIn[key][id.Namespace] = true
			if p := state.Policy(key); reason == "" && !state.Audited(p) {
				reason = fmt.Sprintf("%s does not fit on this node: %s", p.ObjectID(), replacementEffect(state, p))
			}
		}
		if reason == "" && c.hasOverflowIdentity(state, s.pod) {
			reason = "it has the overflow identity: no rule on this node accepts it by selector, and any Deny or Pass rule by selector denies it"
		}
		if keys := slices.Concat(affected[s.sets[model.Ingress]], affected[s.sets[model.Egress]]); reason == "" && len(keys) > 0 {
			reason = fmt.Sprintf("%s: %s", keys[0], meetsOverflow)
		}
		r.degraded[id] = reason
	}

	for i, key := range slices.SortedFunc(maps.Keys(replacedIn), model.ObjectID.Compare) {
		p := state.Policy(key)
		warnings[key] = c.describeReplacement(state, p, slices.Sorted(maps.Keys(replacedIn[key])))
		if i < maxListed {
			r.problems = append(r.problems, fmt.Sprintf("%s: %s", p.ObjectID(), warnings[key]))
		}
	}
	if len(replacedIn) > maxListed {
		r.problems = append(r.problems, fmt.Sprintf("%d more policies do not fit, and each has an Event", len(replacedIn)-maxListed))
	}
	for _, key := range slices.SortedFunc(maps.Keys(warnings), model.ObjectID.Compare) {
		r.warnings = append(r.warnings, state.Policy(key).Warning(warnings[key]))
	}
	return r
}

func (c *Compiler) describeReplacement(state *model.State, p *model.Policy, namespaces []string) string {
	why, remedy := c.replaced[namespaces[0]][p.ObjectID()], "make the policies smaller, or raise --max-rows"
	if why != pastCap && why != pastBudget {
		remedy = "give it fewer or narrower selectors"
	} else if p.Namespace == cluster {
		why = "for lack of room under --max-rows, it does not fit"
	}
	if p.Namespace == cluster {
		why = fmt.Sprintf("in namespace %s: %s", someOf(namespaces), why)
	}
	return strings.Join([]string{why, replacementEffect(state, p), remedy}, "; ")
}

func replacementEffect(state *model.State, p *model.Policy) string {
	switch {
	case state.Audited(p):
		return "it is not audited, and enforces nothing"
	case p.Namespace == cluster:
		return "it accepts nothing, and denies everything in each direction where it has a Deny or Pass rule"
	}
	return "it isolates its pods and allows nothing"
}

// affectedByOverflow returns the policies whose enforced rules in a set treat some peer more strictly than written.
func (c *Compiler) affectedByOverflow(set *ruleSet) []model.ObjectID {
	if c.overflowPods+c.overflowNodes == 0 {
		return nil
	}
	rules := slices.Clone(set.overflowRules)
	if c.overflowPods > 0 {
		rules = append(rules, set.everyPod...)
	}
	for _, s := range set.selectors {
		if s.overflow > 0 {
			rules = append(rules, s.users[set]...)
		}
	}
	keys := map[model.ObjectID]bool{}
	for _, i := range rules {
		if r := &set.rules[i]; r.enforced() {
			keys[r.origin.Policy] = true
		}
	}
	return slices.SortedFunc(maps.Keys(keys), model.ObjectID.Compare)
}

func (c *Compiler) hasOverflowIdentity(state *model.State, pod *model.Pod) bool {
	if c.overflowPods == 0 {
		return false
	}
	return slices.ContainsFunc(state.AddrsOf(pod), func(addr netip.Addr) bool {
		return c.bindings.get(pod.Namespace, addr).group.overflow || c.quota != nil && c.quota.omitted.Get(model.Pack(addr)) != nil
	})
}

func someOf(names []string) string {
	if len(names) > maxListed {
		return fmt.Sprintf("%s and %d more", someOf(names[:maxListed]), len(names)-maxListed)
	}
	return strings.Join(names, ", ")
}
