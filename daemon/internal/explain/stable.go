package explain

import (
	"cmp"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// ControllerLabels are added to a template's, and differ between replicas, revisions or runs.
var ControllerLabels = map[string]bool{
	"pod-template-hash": true, "controller-revision-hash": true, "pod-template-generation": true, "rollouts-pod-template-hash": true,
	"statefulset.kubernetes.io/pod-name": true, "apps.kubernetes.io/pod-index": true,
	"controller-uid": true, "batch.kubernetes.io/controller-uid": true, "batch.kubernetes.io/job-completion-index": true,
	"job-name": true, "batch.kubernetes.io/job-name": true,
}

// placementLabels are copied from the node that a pod lands on.
var placementLabels = map[string]bool{"topology.kubernetes.io/zone": true, "topology.kubernetes.io/region": true}

// ReleaseLabels often change with an upgrade, so they are a last resort.
var ReleaseLabels = map[string]bool{"app.kubernetes.io/version": true, "helm.sh/chart": true, "chart": true, "version": true}

// nameLabels are those by which workloads are usually known.
var nameLabels = []string{"app.kubernetes.io/name", "app.kubernetes.io/instance", "app.kubernetes.io/component", "app", "k8s-app", "name", "component"}

// sharedKeys returns the stable labels on which all the pods agree, best first.
func sharedKeys(pods []*model.Pod) []string {
	var keys []string
	for key, value := range pods[0].Labels.All() {
		differs := func(p *model.Pod) bool { return !p.Labels.Has(key) || p.Labels.Get(key) != value }
		if !ControllerLabels[key] && !placementLabels[key] && !slices.ContainsFunc(pods, differs) {
			keys = append(keys, key)
		}
	}
	rank := func(key string) int {
		switch {
		case slices.Contains(nameLabels, key):
			return 0
		case ReleaseLabels[key]:
			return 2
		default:
			return 1
		}
	}
	slices.SortStableFunc(keys, func(a, b string) int { return cmp.Compare(rank(a), rank(b)) })
	return keys
}

// StableSelector picks out a workload's pods by labels that outlast them. It
// also returns those of the namespace's other pods that it cannot avoid
// selecting. It is nil if the pods share no such label.
func StableSelector(pods, others []*model.Pod) (*metav1.LabelSelector, []*model.Pod) {
	keys, own := sharedKeys(pods), pods[0].Labels
	if len(keys) == 0 {
		return nil, nil
	}
	chosen := labels.Set{keys[0]: own.Get(keys[0])}
	for _, key := range keys {
		// Without a name, any one label could be as broad as env=prod.
		if slices.Contains(nameLabels, key) || !slices.Contains(nameLabels, keys[0]) && !ReleaseLabels[key] {
			chosen[key] = own.Get(key)
		}
	}
	var absent []string
	var alike []*model.Pod
	for _, other := range others {
		if !chosen.AsSelector().Matches(&other.Labels) || slices.ContainsFunc(absent, other.Labels.Has) {
			continue
		}
		extra := slices.DeleteFunc(sharedKeys([]*model.Pod{other}), func(key string) bool {
			return slices.ContainsFunc(pods, func(p *model.Pod) bool { return p.Labels.Has(key) })
		})
		i := slices.IndexFunc(keys, func(key string) bool { return !other.Labels.Has(key) || other.Labels.Get(key) != own.Get(key) })
		switch {
		case i >= 0 && (!ReleaseLabels[keys[i]] || len(extra) == 0):
			chosen[keys[i]] = own.Get(keys[i])
		case len(extra) > 0:
			absent = append(absent, extra[0])
		default:
			alike = append(alike, other)
		}
	}
	selector := &metav1.LabelSelector{MatchLabels: chosen}
	for _, key := range absent {
		selector.MatchExpressions = append(selector.MatchExpressions, metav1.LabelSelectorRequirement{Key: key, Operator: metav1.LabelSelectorOpDoesNotExist})
	}
	return selector, alike
}
