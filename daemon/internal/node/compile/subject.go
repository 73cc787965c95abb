package compile

import (
	"maps"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// subject is a pod that has a sandbox on this node, or soon will.
type subject struct {
	pod  *model.Pod
	sets [2]*ruleSet
	// replaced are the policies that select it, but that it does not have as written.
	replaced []model.ObjectID
}

// assign gives each subject its rule sets, and collects those that none has any more.
func (c *Compiler) assign(state *model.State, changes model.Changes) {
	present := presentPods(state)
	for id, s := range c.subjects {
		if present[id] == nil {
			s.use([2]*ruleSet{})
			delete(c.subjects, id)
			c.assigned = true
		}
	}
	for id, pod := range present {
		s := c.subjects[id]
		if s == nil {
			s = &subject{}
			c.subjects[id] = s
		}
		if s.pod == pod && !affected(state, changes, pod) {
			continue
		}
		s.pod = pod
		policies := state.PoliciesFor(pod)
		var sets [2]*ruleSet
		for direction := range sets {
			sets[direction] = c.ruleSetFor(state, pod, policies, model.Direction(direction))
		}
		s.use(sets)
		c.assigned, s.replaced = true, nil
		for _, p := range policies {
			if c.replaced[pod.Namespace][p.ObjectID()] != "" {
				s.replaced = append(s.replaced, p.ObjectID())
			}
		}
	}
	c.forgetUnusedReplacements()
	for _, set := range c.ruleSets {
		if set.subjects == 0 {
			c.dropRuleSet(set)
		}
	}
}

func (c *Compiler) reassignIn(state *model.State, namespaces ...string) {
	changes := model.Changes{Namespaces: map[string]bool{}}
	for _, namespace := range namespaces {
		changes.Namespaces[namespace] = true
	}
	c.assign(state, changes)
}

// forgetUnusedReplacements forgets them for the namespaces that have no pod here with a replaced policy.
func (c *Compiler) forgetUnusedReplacements() {
	if len(c.replaced) == 0 {
		return
	}
	inUse := map[string]bool{}
	for id, s := range c.subjects {
		if s.replaced != nil {
			inUse[id.Namespace] = true
		}
	}
	maps.DeleteFunc(c.replaced, func(namespace string, _ map[model.ObjectID]string) bool { return !inUse[namespace] })
}

// presentPods returns the pods that have a sandbox, each as its newest sandbox knows it.
// Expected pods count too, so that their rows are written before ADD has to wait for them.
func presentPods(state *model.State) map[model.PodID]*model.Pod {
	pods := map[model.PodID]*model.Pod{}
	for pod := range state.Expected() {
		pods[pod.ID()] = pod
	}
	newest := map[model.PodID]*model.Sandbox{}
	for _, sandbox := range state.Sandboxes() {
		id := sandbox.Pod.ID()
		if other := newest[id]; other == nil || sandbox.Since.After(other.Since) {
			newest[id], pods[id] = sandbox, sandbox.Pod
		}
	}
	return pods
}

// affected reports whether the policies that select an unchanged pod may have changed.
func affected(state *model.State, changes model.Changes, pod *model.Pod) bool {
	if changes.Namespaces[pod.Namespace] {
		return true
	}
	for key, before := range changes.Policies {
		if key.Namespace != "" && key.Namespace != pod.Namespace {
			continue
		}
		for _, p := range []*model.Policy{before, state.Policy(key)} {
			if p != nil && p.Subject.Matches(state.Namespace(pod.Namespace), pod) {
				return true
			}
		}
	}
	return false
}

func (s *subject) use(sets [2]*ruleSet) {
	for direction, set := range sets {
		if old := s.sets[direction]; old != nil {
			old.subjects--
		}
		if set != nil {
			set.subjects++
		}
	}
	s.sets = sets
}
