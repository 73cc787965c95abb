package analyze

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

type label struct{ key, value string }

// cluster is a copy of a state, with an index that finds a selector's pods
// without looking at every pod.
type cluster struct {
	*model.State
	byNamespace map[string][]*model.Pod
	byLabel     map[label][]*model.Pod
	// assumed are the pods that the analysis has made up.
	assumed map[model.Key]bool
}

func newCluster(s *model.State) *cluster {
	c := &cluster{s.Clone(), map[string][]*model.Pod{}, map[label][]*model.Pod{}, map[model.Key]bool{}}
	for pod := range s.Pods() {
		c.index(pod)
	}
	// The rules for a Service's backends come after the written ones, and so never decide. They show where verdicts can change.
	derived := model.NewUpdate()
	for p := range s.Policies() {
		rules := slices.Clip(p.Sides[model.Egress].Rules)
		for i := range rules {
			rules = append(rules, s.BackendRules(&rules[i], s.ServiceRules)...)
		}
		if len(rules) > len(p.Sides[model.Egress].Rules) {
			derived.Policies[p.ObjectID()] = new(*p)
			derived.Policies[p.ObjectID()].Sides[model.Egress].Rules = rules
		}
	}
	c.Apply(derived)
	return c
}

func (c *cluster) index(pod *model.Pod) {
	if !c.HasNamespace(pod.Namespace) {
		// A namespace that is not described would be allocated again for every query.
		c.describe(c.Namespace(pod.Namespace))
	}
	c.byNamespace[pod.Namespace] = append(c.byNamespace[pod.Namespace], pod)
	for key, value := range pod.Labels.All() {
		c.byLabel[label{key, value}] = append(c.byLabel[label{key, value}], pod)
	}
}

func (c *cluster) describe(ns *model.Namespace) {
	c.Apply(model.Update{Namespaces: map[string]*model.Namespace{ns.Name: ns}})
}

// assume adds a pod that the source does not have, unless its name is taken.
func (c *cluster) assume(pod *model.Pod) {
	if c.Pod(pod.Key) == nil {
		c.assumed[pod.Key] = true
		c.add(pod)
	}
}

func (c *cluster) add(pod *model.Pod) {
	c.Apply(model.Update{Pods: map[model.Key]*model.Pod{pod.Key: pod}})
	c.index(pod)
}

// selected returns the pods whose labels s matches, in no order. That includes pods on the host's network.
func (c *cluster) selected(s *model.PodSelector) (pods []*model.Pod) {
	for _, candidates := range c.candidates(s) {
		for _, pod := range candidates {
			if s.Pods.Matches(&pod.Labels) && s.Covers(c.Namespace(pod.Namespace)) {
				pods = append(pods, pod)
			}
		}
	}
	return pods
}

// candidates returns the shortest lists that together hold all pods of s, each once.
func (c *cluster) candidates(s *model.PodSelector) [][]*model.Pod {
	var choices [][][]*model.Pod
	requirements, _ := s.Pods.Requirements()
	for _, r := range requirements {
		if isOneOf(r) {
			var lists [][]*model.Pod
			for value := range r.Values() {
				lists = append(lists, c.byLabel[label{r.Key(), value}])
			}
			choices = append(choices, lists)
		}
	}
	if name := onlyNamespace(s); name != "" {
		choices = append(choices, [][]*model.Pod{c.byNamespace[name]})
	}
	if len(choices) == 0 {
		names := slices.DeleteFunc(slices.Collect(maps.Keys(c.byNamespace)), func(name string) bool { return !s.Covers(c.Namespace(name)) })
		lists := make([][]*model.Pod, len(names))
		for i, name := range names {
			lists[i] = c.byNamespace[name]
		}
		return lists
	}
	total := func(lists [][]*model.Pod) (n int) {
		for _, list := range lists {
			n += len(list)
		}
		return n
	}
	return slices.MinFunc(choices, func(a, b [][]*model.Pod) int { return total(a) - total(b) })
}

// onlyNamespace returns the one namespace that s can look in, if it names one.
func onlyNamespace(s *model.PodSelector) string {
	if s.Namespace != "" {
		return s.Namespace
	}
	name, _ := s.Namespaces.RequiresExactMatch(corev1.LabelMetadataName)
	return name
}

// backendsOf returns the pods that a Service selects, in order of name.
func (c *cluster) backendsOf(svc *model.Service) []*model.Pod {
	if len(svc.Selector) == 0 || svc.ExternalName != "" {
		return nil
	}
	pods := c.selected(&model.PodSelector{Namespace: svc.Namespace, Pods: labels.SelectorFromValidatedSet(svc.Selector)})
	pods = slices.DeleteFunc(pods, func(pod *model.Pod) bool { return pod.Finished || c.assumed[pod.Key] })
	slices.SortFunc(pods, func(a, b *model.Pod) int { return model.Key.Compare(a.Key, b.Key) })
	return pods
}
