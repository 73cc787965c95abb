package compile

import (
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Origin names what made a decision: a rule, isolation, or with neither a
// Policy nor Isolating, the allowance when nothing matches.
type Origin struct {
	Tier   model.Tier
	Policy model.Key
	// Index counts the policy's rules of that direction, from zero.
	Index int
	Name  string
	// Isolating lists the policies that isolate the pod.
	Isolating []model.Key
}

// retired remembers the last rule sets that went, since their events may still be on the way.
type retired struct {
	sets  []retiredSet // oldest first
	rules int
}

type retiredSet struct {
	id      tables.RuleSet
	origins []Origin
}

const maxRetiredSets, maxRetiredRules = 256, 1 << 16

func (r *retired) add(set *ruleSet) {
	for len(r.sets) >= maxRetiredSets || len(r.sets) > 0 && r.rules+len(set.rules) > maxRetiredRules {
		r.rules -= len(r.sets[0].origins)
		r.sets = slices.Delete(r.sets, 0, 1)
	}
	origins := make([]Origin, len(set.rules))
	for i := range set.rules {
		origins[i] = set.rules[i].origin
	}
	r.sets, r.rules = append(r.sets, retiredSet{set.id, origins}), r.rules+len(origins)
}

// Origin returns what made a decision of a present or recent rule set.
func (c *Compiler) Origin(id tables.RuleSet, decision tables.Decision) (Origin, bool) {
	index := decision.Rank() - 1
	if set := c.ruleSets[id]; set != nil && index >= 0 && index < len(set.rules) {
		return set.rules[index].origin, true
	}
	for i := range c.retired.sets {
		if old := &c.retired.sets[i]; old.id == id && index >= 0 && index < len(old.origins) {
			return old.origins[index], true
		}
	}
	return Origin{}, false
}
