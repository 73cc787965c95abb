package source

import (
	"fmt"
	"hash/maphash"
	"maps"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// entry is all that is kept of an object from the API server.
type entry struct {
	key cluster.Key
	model
	// fault says why a policy is not enforced as written.
	fault string
}

// A reflector passes lists of entries on, if they are runtime.Objects.

func (e *entry) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (e *entry) DeepCopyObject() runtime.Object   { return new(*e) }

// converter turns API objects into entries that share what they have in
// common: replicas' labels are most of a large cluster's memory.
type converter struct {
	strings map[string]string
	labels  map[uint64]labels.Set
	seed    maphash.Seed
}

// maxShared bounds a converter's tables, which start afresh when they are full.
const maxShared = 1 << 14

func newConverter() *converter {
	return &converter{strings: map[string]string{}, labels: map[uint64]labels.Set{}, seed: maphash.MakeSeed()}
}

func (c *converter) convert(object any) *entry {
	switch in := object.(type) {
	case *entry:
		return in
	case *corev1.Pod:
		pod := cluster.FromPod(in)
		pod.Namespace, pod.Node, pod.Workload = c.share(pod.Namespace), c.share(pod.Node), c.share(pod.Workload)
		pod.Labels = c.shareLabels(pod.Labels)
		return &entry{key: pod.Key, model: model{pod: pod}}
	case *corev1.Namespace:
		return &entry{key: cluster.Key{Name: in.Name}, model: model{namespace: cluster.FromNamespace(in)}}
	case *corev1.Node:
		node := cluster.FromNode(in)
		node.Labels = c.shareLabels(node.Labels)
		return &entry{key: cluster.Key{Name: in.Name}, model: model{node: node}}
	case *networkingv1.NetworkPolicy:
		return policyEntry(cluster.FromNetworkPolicy(in))
	case *cnp.ClusterNetworkPolicy:
		return policyEntry(cluster.FromClusterNetworkPolicy(in))
	}
	panic(fmt.Sprintf("no resource holds a %T", object))
}

func policyEntry(policy *cluster.Policy, faults field.ErrorList) *entry {
	e := &entry{key: policy.Key, model: model{policy: policy}}
	if len(faults) > 0 {
		e.fault = Printable(fmt.Sprintf("not understood, so it fails closed: %.500v", faults[0]))
	}
	if len(faults) > 1 {
		e.fault += fmt.Sprintf(" (and %d more)", len(faults)-1)
	}
	return e
}

func (c *converter) share(s string) string {
	if shared, ok := c.strings[s]; ok {
		return shared
	}
	if len(c.strings) >= maxShared {
		clear(c.strings)
	}
	c.strings[s] = s
	return s
}

func (c *converter) shareLabels(set labels.Set) labels.Set {
	if len(set) == 0 {
		return nil
	}
	var hash uint64
	for key, value := range set {
		hash += maphash.Comparable(c.seed, [2]string{key, value})
	}
	if shared := c.labels[hash]; maps.Equal(shared, set) {
		return shared
	}
	if len(c.labels) >= maxShared {
		clear(c.labels)
	}
	shared := make(labels.Set, len(set))
	for key, value := range set {
		shared[c.share(key)] = c.share(value)
	}
	c.labels[hash] = shared
	return shared
}
