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
	within map[string]*labelIndex // those that name a namespace, by the pod's labels
	// The others, by the pod's labels if they need one, or else by its namespace's.
	byPod, byNamespace labelIndex
	nodes              []*selector
	// covering remembers, for one update, which of byNamespace look in a namespace.
	covering map[string][]*selector
	size     int
}

// labelIndex files each selector under a label that it needs, if there is one.
type labelIndex struct {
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

func newIndex() *index { return &index{within: map[string]*labelIndex{}} }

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
				x.within[name] = &labelIndex{}
			}
			x.within[name].add(s, anchors)
		}
	case pods == nil || s.required != nil:
		x.byPod.add(s, s.required)
	default:
		x.byNamespace.add(s, required(pods.Namespaces))
	}
}

func (x *index) candidates(ns *model.Namespace, pod *model.Pod, yield func(*selector)) {
	if own := x.within[ns.Name]; own != nil {
		own.candidates(pod.Labels, yield)
	}
	x.byPod.candidates(pod.Labels, yield)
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
		yield(s)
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

func (l *labelIndex) add(s *selector, required []labelValues) {
	if required == nil {
		l.rest = append(l.rest, s)
		return
	}
	// A label that many selectors need is likely one that many pods have.
	rarest := slices.MinFunc(required, func(a, b labelValues) int {
		return cmp.Compare(len(l.byLabel[a.key][a.values[0]]), len(l.byLabel[b.key][b.values[0]]))
	})
	if l.byLabel == nil {
		l.byLabel = map[string]map[string][]*selector{}
	}
	if l.byLabel[rarest.key] == nil {
		l.byLabel[rarest.key] = map[string][]*selector{}
	}
	for _, value := range rarest.values {
		l.byLabel[rarest.key][value] = append(l.byLabel[rarest.key][value], s)
	}
}

func (l *labelIndex) candidates(set model.Labels, yield func(*selector)) {
	all := func(selectors []*selector) {
		for _, s := range selectors {
			yield(s)
		}
	}
	all(l.rest)
	const usualLabel = 16 // bytes
	if len(l.byLabel) > len(set)/usualLabel {
		for key, value := range set.All() {
			all(l.byLabel[key][value])
		}
		return
	}
	for key, byValue := range l.byLabel {
		if value, ok := set.Lookup(key); ok {
			all(byValue[value])
		}
	}
}
