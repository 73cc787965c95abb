package compile

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// index finds the few selectors that a pod is worth testing against.
type index struct {
	within map[string]*shelf // those that name a namespace, by the pod's labels
	// The others, by the pod's labels if they need one, or else by its namespace's.
	byPod, byNamespace shelf
	nodes              []*selector
	// covering remembers, for one update, which of byNamespace look in a namespace.
	covering map[string][]*selector
	size     int
}

// shelf files each selector under a label that it needs, if there is one.
type shelf struct {
	byLabel map[string]map[string][]*selector
	rest    []*selector
}

// labelValues is a label that must have one of the values.
type labelValues struct {
	key    string
	values []string
}

func required(s labels.Selector) (all []labelValues) {
	requirements, _ := s.Requirements()
	for _, r := range requirements {
		if op := r.Operator(); op == selection.Equals || op == selection.In {
			values := r.ValuesUnsorted()
			slices.Sort(values)
			all = append(all, labelValues{r.Key(), slices.Compact(values)})
		}
	}
	return all
}

func namedBy(s *model.PodSelector) []string {
	if s.Namespace != "" {
		return []string{s.Namespace}
	}
	for _, r := range required(s.Namespaces) {
		if r.key == corev1.LabelMetadataName {
			return r.values
		}
	}
	return nil
}

func newIndex() *index { return &index{within: map[string]*shelf{}} }

func (x *index) add(s *selector) {
	x.size, x.covering = x.size+1, nil
	switch pods := s.peer.Pods; {
	case s.peer.Nodes != nil:
		x.nodes = append(x.nodes, s)
	case s.namespaces != nil:
		anchors := s.required
		if len(s.namespaces) > 1 {
			anchors = nil // or it would have an entry for each namespace and value
		}
		for _, name := range s.namespaces {
			if x.within[name] == nil {
				x.within[name] = &shelf{}
			}
			x.within[name].add(s, anchors)
		}
	case pods == nil || s.required != nil:
		x.byPod.add(s, s.required)
	default:
		x.byNamespace.add(s, required(pods.Namespaces))
	}
}

func (x *index) candidates(ns *model.Namespace, pod *model.Pod, visit func(*selector)) {
	if own := x.within[ns.Name]; own != nil {
		own.candidates(pod.Labels, visit)
	}
	x.byPod.candidates(pod.Labels, visit)
	covering, known := x.covering[ns.Name]
	if !known {
		x.byNamespace.candidates(ns.Labels, func(s *selector) {
			if s.peer.Pods.Covers(ns) {
				covering = append(covering, s)
			}
		})
		if x.covering == nil {
			x.covering = map[string][]*selector{}
		}
		x.covering[ns.Name] = covering
	}
	for _, s := range covering {
		visit(s)
	}
}

// loose reports whether a selector needs no label's value, and so is tested against every pod in its reach.
func (s *selector) loose() bool {
	pods := s.peer.Pods
	if pods == nil {
		return true
	}
	return s.required == nil && (!pods.Pods.Empty() || s.namespaces == nil && required(pods.Namespaces) == nil)
}

func (h *shelf) add(s *selector, required []labelValues) {
	if required == nil {
		h.rest = append(h.rest, s)
		return
	}
	// A label that many selectors need is likely one that many pods have.
	rarest := slices.MinFunc(required, func(a, b labelValues) int {
		return cmp.Compare(len(h.byLabel[a.key][a.values[0]]), len(h.byLabel[b.key][b.values[0]]))
	})
	if h.byLabel == nil {
		h.byLabel = map[string]map[string][]*selector{}
	}
	if h.byLabel[rarest.key] == nil {
		h.byLabel[rarest.key] = map[string][]*selector{}
	}
	for _, value := range rarest.values {
		h.byLabel[rarest.key][value] = append(h.byLabel[rarest.key][value], s)
	}
}

func (h *shelf) candidates(set labels.Set, visit func(*selector)) {
	all := func(selectors []*selector) {
		for _, s := range selectors {
			visit(s)
		}
	}
	all(h.rest)
	if len(h.byLabel) > len(set) {
		for key, value := range set {
			all(h.byLabel[key][value])
		}
		return
	}
	for key, byValue := range h.byLabel {
		if value, ok := set[key]; ok {
			all(byValue[value])
		}
	}
}
