package analyze

import (
	"cmp"
	"reflect"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// standIn is a pod that is made up for a selector.
type standIn struct {
	pod       *model.Pod
	namespace *model.Namespace
	// selected are the real pods of the selector.
	selected []*model.Pod
}

// assumeSelected makes up pods, so that a change shows although no real pod feels it: one for
// each selector that matches none, and one for each selector of a changed policy unless
// a real pod is selected just as that one would be. It returns the port numbers that it made up.
func assumeSelected(was, will *cluster) []model.NamedPort {
	var needed, possible []standIn
	var selectors []*model.PodSelector
	changed, seen := changedSelectors(was, will), map[string]bool{}
	for _, c := range []*cluster{was, will} {
		for _, s := range selectorsOf(policiesInOrder(c.State)) {
			text := podsText(s)
			if seen[text] {
				continue
			}
			seen[text], selectors = true, append(selectors, s)
			for _, s := range variants(s) {
				selected := will.selected(s)
				if len(selected) == 0 && len(was.selected(s)) == 0 {
					needed = append(needed, c.standInFor(s, nil))
				} else if changed[text] {
					possible = append(possible, c.standInFor(s, selected))
				}
			}
		}
	}
	placeholders := placeholderPorts(slices.Concat(policiesInOrder(was.State), policiesInOrder(will.State)))
	for _, s := range slices.Concat(needed, will.unrepresented(possible, selectors)) {
		s.pod.Ports = portsLike(s.selected, placeholders)
		for _, c := range []*cluster{was, will} {
			if isMadeUp(s.namespace.Name) {
				c.describe(s.namespace)
			}
			c.assume(s.pod)
		}
	}
	return placeholders
}

// changedSelectors returns the text of each selector of a policy that is added, removed or edited.
func changedSelectors(was, will *cluster) map[string]bool {
	changed := map[string]bool{}
	for _, p := range slices.AppendSeq(slices.Collect(was.Policies()), will.Policies()) {
		if !reflect.DeepEqual(was.Policy(p.ObjectID()), will.Policy(p.ObjectID())) {
			for _, s := range selectorsOf([]*model.Policy{p}) {
				changed[podsText(s)] = true
			}
		}
	}
	return changed
}

func (c *cluster) standInFor(s *model.PodSelector, selected []*model.Pod) standIn {
	ns := c.Namespace(onlyNamespace(s))
	if ns.Name == "" || !c.HasNamespace(ns.Name) && !s.Covers(ns) {
		ns = namespaceFor(s.Namespaces)
	}
	return standIn{podFor(ns.Name, s.Pods), ns, selected}
}

// unrepresented drops each stand-in that matches the same selectors as some real pod.
func (c *cluster) unrepresented(standIns []standIn, selectors []*model.PodSelector) []standIn {
	if len(standIns) == 0 {
		return nil
	}
	examples := newCluster(model.NewState())
	for _, s := range standIns {
		examples.describe(s.namespace)
		examples.index(s.pod)
	}
	matches := map[*model.Pod][]byte{}
	for i, s := range selectors {
		for _, pod := range slices.Concat(c.selected(s), examples.selected(s)) {
			matches[pod] = appendInts(matches[pod], i)
		}
	}
	represented := map[string]bool{}
	for pod := range c.Pods() {
		if !pod.HostNetwork {
			represented[string(matches[pod])] = true
		}
	}
	return slices.DeleteFunc(standIns, func(s standIn) bool { return represented[string(matches[s.pod])] })
}

// assumeReplicas gives was each pod that a StatefulSet gains, as a copy of its
// last one, so that scaling changes only what policy treats differently.
func assumeReplicas(was, will *cluster) {
	last := map[model.Key]*model.Pod{}
	for pod := range was.Pods() {
		other := last[workloadKey(pod)]
		if other == nil || cmp.Or(cmp.Compare(len(pod.Name), len(other.Name)), cmp.Compare(pod.Name, other.Name)) > 0 {
			last[workloadKey(pod)] = pod
		}
	}
	for pod := range will.Pods() {
		if old := last[workloadKey(pod)]; old != nil && pod.Labels.Has(appsv1.StatefulSetPodNameLabel) && was.Pod(pod.Key) == nil {
			replica := *pod
			replica.Labels, replica.Ports, replica.HostNetwork = old.Labels, old.Ports, old.HostNetwork
			was.add(&replica)
		}
	}
}

func selectorsOf(policies []*model.Policy) (selectors []*model.PodSelector) {
	for _, p := range policies {
		selectors = append(selectors, &p.Subject)
		for at := range allRulesOf(p) {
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
		values := r.ValuesUnsorted()
		if r.Operator() == selection.DoesNotExist {
			values = []string{""}
		}
		if len(values) > 1 || len(values) == 1 && !isOneOf(r) {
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
	return &model.Namespace{Name: name, Labels: model.LabelsOf(set)}
}

// podFor makes up a pod that s selects.
func podFor(namespace string, s labels.Selector) *model.Pod {
	set := labelsFor(s)
	return &model.Pod{Key: model.Key{Namespace: namespace, Name: nameFor(set, "any pod")}, Labels: model.LabelsOf(set)}
}

// nameFor names a made-up object by its labels. No real name has parentheses.
func nameFor(set labels.Set, unlabelled string) string {
	return "(" + cmp.Or(set.String(), unlabelled) + ")"
}

func isMadeUp(name string) bool { return strings.HasPrefix(name, "(") }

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
