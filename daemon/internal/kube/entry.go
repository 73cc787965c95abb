package kube

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// entry is all that is kept of an object from the API server.
type entry struct {
	key model.Key
	model.Object
}

// A reflector passes lists of entries on, if they are runtime.Objects.

func (e *entry) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (e *entry) DeepCopyObject() runtime.Object   { return new(*e) }

// converter turns API objects into entries that share what they have in
// common: replicas' labels are most of a large cluster's memory.
type converter struct {
	strings map[string]string
	// replicas has one pod of each workload, for the next to share with.
	replicas map[uint64]*model.Pod
	seed     maphash.Seed
}

// maxShared bounds a converter's strings, which start afresh when there are so many.
const maxShared = 1 << 15

func newConverter() *converter {
	return &converter{strings: map[string]string{}, replicas: map[uint64]*model.Pod{}, seed: maphash.MakeSeed()}
}

func (c *converter) convert(object any) *entry {
	switch in := object.(type) {
	case *corev1.Pod:
		pod := model.FromPod(in)
		c.sharePod(pod)
		return &entry{key: pod.Key, Object: model.Object{Pod: pod}}
	case *corev1.Namespace:
		return &entry{key: model.Key{Name: in.Name}, Object: model.Object{Namespace: model.FromNamespace(in)}}
	case *corev1.Node:
		node := model.FromNode(in)
		node.Labels = c.shareLabels(node.Labels, nil)
		return &entry{key: model.Key{Name: in.Name}, Object: model.Object{Node: node}}
	case *networkingv1.NetworkPolicy:
		return policyEntry(model.FromNetworkPolicy(in))
	case *cnp.ClusterNetworkPolicy:
		return policyEntry(model.FromClusterNetworkPolicy(in))
	}
	panic(fmt.Sprintf("no resource holds a %T", object))
}

// policyEntry needs no errors, since the policy's Fault sums them up.
func policyEntry(policy *model.Policy, _ field.ErrorList) *entry {
	return &entry{key: policy.Key, Object: model.Object{Policy: policy}}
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

func (c *converter) workloadOf(pod *model.Pod) uint64 {
	return maphash.Comparable(c.seed, [2]string{pod.Namespace, pod.Workload})
}

func (c *converter) sharePod(pod *model.Pod) {
	workload := c.workloadOf(pod)
	replica := cmp.Or(c.replicas[workload], &model.Pod{})
	pod.Namespace, pod.Node = c.share(pod.Namespace), c.share(pod.Node)
	pod.Labels = c.shareLabels(pod.Labels, replica.Labels)
	if pod.Workload == replica.Workload {
		pod.Workload = replica.Workload
	}
	if slices.Equal(pod.Ports, replica.Ports) {
		pod.Ports = replica.Ports
	}
	if !pod.Terminating {
		c.replicas[workload] = pod
	}
}

// forget takes note that a pod, if it is one, has gone.
func (c *converter) forget(pod *model.Pod) {
	if pod == nil {
		return
	}
	if workload := c.workloadOf(pod); c.replicas[workload] != nil && c.replicas[workload].Key == pod.Key {
		delete(c.replicas, workload)
	}
}

// shareLabels returns set, made of as much of like as it can.
func (c *converter) shareLabels(set, like labels.Set) labels.Set {
	if len(set) == 0 {
		return nil
	}
	if maps.Equal(set, like) {
		return like
	}
	shared := make(labels.Set, len(set))
	for key, value := range set {
		if like[key] == value {
			value = like[key]
		}
		shared[c.share(key)] = value
	}
	return shared
}
