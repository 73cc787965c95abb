package compile

import (
	"maps"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Strip is how much of the cluster policies a namespace's pods have lost for lack of room.
type Strip uint8

// Unaudited pods are without the audited ones. For Closed pods, too, the others
// accept nothing, and deny everything in each direction where they can deny or pass.
const (
	Unaudited Strip = 1 + iota
	Closed
)

// Stripped returns the namespaces that have lost any.
func (c *Compiler) Stripped() map[string]Strip { return maps.Clone(c.stripped) }

// unstrip has namespaces try again if what they lacked room for may have changed.
func (c *Compiler) unstrip(state *model.State, changes model.Changes) {
	for namespace, strip := range c.stripped {
		again := changes.Namespaces[namespace] || changes.Sandboxes && podsHere(state, namespace) <= c.strippedAt[namespace]/2
		for key := range changes.Policies {
			again = again || key.Namespace == "" || key.Namespace == namespace && strip == Unaudited
		}
		if again {
			delete(c.stripped, namespace)
			delete(c.strippedAt, namespace)
			changes.Namespaces[namespace], c.limitsChanged = true, true
		}
	}
}

func podsHere(state *model.State, namespace string) (n int) {
	for id := range presentPods(state) {
		if id.Namespace == namespace {
			n++
		}
	}
	return n
}

func (c *Compiler) strip(state *model.State, namespace string, strip Strip) {
	c.stripped[namespace], c.strippedAt[namespace] = strip, podsHere(state, namespace)
	c.limitsChanged = true
}

// closed returns what is left of a cluster policy for Closed pods.
func (c *Compiler) closed(p *model.Policy, direction model.Direction) part {
	left := &model.Policy{Key: p.Key, Tier: p.Tier}
	if slices.ContainsFunc(p.Sides[direction].Rules, func(r model.Rule) bool { return r.Action != model.Accept }) {
		left.Sides[direction].Rules = []model.Rule{{Name: "*", Action: model.Deny, AnyPeer: true, AnyPort: true}}
	}
	return part{Policy: left, digest: new(c.digest(left, direction))}
}

// heaviest returns the namespace with most rows in the rule sets that have a part which counts, and how many.
func (c *Compiler) heaviest(counts func(namespace string, set *ruleSet, p part) bool) (string, int) {
	rows := map[string]int{}
	for id, s := range c.subjects {
		for _, set := range s.sets {
			if slices.ContainsFunc(set.parts, func(p part) bool { return !p.refused && p.steps > 0 && counts(id.Namespace, set, p) }) {
				rows[id.Namespace] += set.cost.rows / set.subjects
			}
		}
	}
	namespace := most(rows)
	return namespace, rows[namespace]
}

// shedAudit takes some audited policies from a namespace's pods: its own or the
// cluster's, whichever are larger. It reports whether there were any.
func (c *Compiler) shedAudit(state *model.State, namespace string, rounds map[round]int) bool {
	steps := map[string]int{}
	for id, s := range c.subjects {
		for _, set := range s.sets {
			for _, p := range set.parts {
				if id.Namespace == namespace && p.audited && !p.refused {
					steps[p.Namespace] += p.steps
				}
			}
		}
	}
	if steps[""] > steps[namespace] {
		c.strip(state, namespace, Unaudited)
	} else if steps[namespace] > 0 {
		c.refuse(namespace, rounds)
	}
	return steps[""]+steps[namespace] > 0
}

// overflows reports whether some rule sets have more rows than the budget in the table
// of peers, and in any other, so that the next change may not fit.
func (c *Compiler) overflows(counts func(*ruleSet) bool) (inPeers, inOthers bool) {
	var rows, peers, nets int
	for _, set := range c.ruleSets {
		if counts(set) {
			rows, peers, nets = rows+set.cost.rows, peers+len(set.peers), nets+len(set.nets)
		}
	}
	return peers > c.budget, max(nets, rows-peers-nets) > c.budget
}
