package compile

import (
	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/tables"
)

// Origin names what made a decision: a rule, isolation, or with neither a
// Policy nor Isolating, the allowance when nothing matches.
type Origin struct {
	Tier   cluster.Tier
	Policy cluster.Key
	// Index counts the policy's rules of that direction, from zero.
	Index int
	Name  string
	// Isolating lists the policies that isolate the pod.
	Isolating []cluster.Key
}

// retired remembers the last rule sets that went, since their events may still be on the way.
type retired struct {
	sets [256]struct {
		id      tables.RuleSet
		origins []Origin
	}
	next uint8
}

func (r *retired) add(set *ruleSet) {
	slot := &r.sets[r.next]
	r.next++
	slot.id, slot.origins = set.id, make([]Origin, len(set.rules))
	for i := range set.rules {
		slot.origins[i] = set.rules[i].origin
	}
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
