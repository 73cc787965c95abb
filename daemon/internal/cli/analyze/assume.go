package analyze

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// assumeSelected gives the clusters a pod for each selector that matches none in
// any of them, so that a change to it shows.
func assumeSelected(clusters ...*cluster) {
	var pods []*model.Pod
	madeUp, seen := map[string]*model.Namespace{}, map[string]bool{}
	for _, c := range clusters {
		for _, s := range selectorsOf(policiesInOrder(c.State)) {
			text := podsText(s)
			if seen[text] {
				continue
			}
			seen[text] = true
			for _, s := range variants(s) {
				if slices.ContainsFunc(clusters, func(c *cluster) bool { return len(c.selected(s)) > 0 }) {
					continue
				}
				name := onlyNamespace(s)
				if name == "" || !c.HasNamespace(name) && !s.Covers(c.Namespace(name)) {
					ns := namespaceFor(s.Namespaces)
					name, madeUp[ns.Name] = ns.Name, ns
				}
				pods = append(pods, podFor(name, s.Pods))
			}
		}
	}
	for _, c := range clusters {
		c.Apply(model.Update{Namespaces: madeUp})
		for _, pod := range pods {
			c.assume(pod)
		}
	}
}

func selectorsOf(policies []*model.Policy) (selectors []*model.PodSelector) {
	for _, p := range policies {
		selectors = append(selectors, &p.Subject)
		for at := range rulesOf(p) {
			for _, peer := range at.rule().Peers {
				if peer.Pods != nil {
					selectors = append(selectors, peer.Pods)
				}
			}
		}
	}
	return selectors
}

// variants returns a selector for each value that s excludes or lists among
// several, and s itself unless one of those is a part of it.
func variants(s *model.PodSelector) []*model.PodSelector {
	var all []*model.PodSelector
	for _, pods := range byValue(s.Pods) {
		all = append(all, &model.PodSelector{Namespace: s.Namespace, Namespaces: s.Namespaces, Pods: pods})
	}
	if s.Namespace == "" {
		for _, namespaces := range byValue(s.Namespaces) {
			all = append(all, &model.PodSelector{Namespaces: namespaces, Pods: s.Pods})
		}
	}
	stoodFor := slices.ContainsFunc(all, func(v *model.PodSelector) bool {
		return implies(v.Pods, s.Pods) && (s.Namespace != "" || implies(v.Namespaces, s.Namespaces))
	})
	if !stoodFor {
		all = append(all, s)
	}
	return all
}

func byValue(s labels.Selector) (all []labels.Selector) {
	requirements, _ := s.Requirements()
	for i, r := range requirements {
		if values := r.ValuesUnsorted(); len(values) > 1 || len(values) == 1 && !isOneOf(r) {
			for _, value := range values {
				others := slices.Delete(slices.Clone(requirements), i, i+1)
				all = append(all, labels.SelectorFromValidatedSet(labels.Set{r.Key(): value}).Add(others...))
			}
		}
	}
	return all
}

// namespaceFor makes up a namespace that s selects.
func namespaceFor(s labels.Selector) *model.Namespace {
	set := labelsFor(s)
	name := nameFor(set, "any namespace")
	set[corev1.LabelMetadataName] = cmp.Or(set[corev1.LabelMetadataName], name)
	return &model.Namespace{Name: name, Labels: set}
}

// podFor makes up a pod that s selects.
func podFor(namespace string, s labels.Selector) *model.Pod {
	set := labelsFor(s)
	return &model.Pod{Key: model.Key{Namespace: namespace, Name: nameFor(set, "any pod")}, Labels: set}
}

// nameFor names a made-up object by its labels. No real name has parentheses.
func nameFor(set labels.Set, unlabelled string) string {
	return "(" + cmp.Or(set.String(), unlabelled) + ")"
}

// labelsFor returns the fewest labels that s matches.
func labelsFor(s labels.Selector) labels.Set {
	set := labels.Set{}
	requirements, _ := s.Requirements()
	for _, r := range requirements {
		if isOneOf(r) {
			set[r.Key()] = slices.Min(r.ValuesUnsorted())
		} else if r.Operator() == selection.Exists && !set.Has(r.Key()) {
			set[r.Key()] = ""
		}
	}
	return set
}
