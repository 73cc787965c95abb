package kube

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// entry is all that is kept of an object from the API server.
type entry struct {
	key     model.Key
	version string
	// document is a policy as the feed carries it. Only the hub keeps it.
	document []byte
	model.Object
}

// newEntry returns an entry without an Object, which to a store means a deletion.
func newEntry(meta metav1.Object) *entry {
	return &entry{key: model.Key{Namespace: meta.GetNamespace(), Name: meta.GetName()}, version: meta.GetResourceVersion()}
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

// convert is safe for concurrent use on namespaces and policies, which share nothing.
func (c *converter) convert(kind string, object any) *entry {
	e := newEntry(object.(metav1.Object))
	// Policy.Fault sums up a policy's errors, and the API server has validated the rest.
	switch in := object.(type) {
	case *corev1.Pod:
		e.Pod = model.FromPod(in)
	case *corev1.Namespace:
		e.Namespace = model.FromNamespace(in)
	case *corev1.Node:
		e.Node = model.FromNode(in)
	case *corev1.Service:
		e.Service, _ = model.FromService(in)
	case *discoveryv1.EndpointSlice:
		slice, _ := model.FromEndpointSlice(in)
		e.Service = &model.Service{Key: slice.Service, Slices: []*model.EndpointSlice{slice}}
	case *networkingv1.NetworkPolicy:
		e.Policy, _ = model.FromNetworkPolicy(in)
	case *document:
		e.Policy = in.policy(kind)
	default:
		panic(fmt.Sprintf("no resource holds a %T", object))
	}
	return c.shareAll(e)
}

func (c *converter) shareAll(e *entry) *entry {
	switch {
	case e.Pod != nil:
		c.sharePod(e.Pod)
		e.key = e.Pod.Key
	case e.Node != nil:
		e.Node.Labels = c.shareLabels(e.Node.Labels, nil)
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
	if slices.Equal(pod.HostPorts, replica.HostPorts) {
		pod.HostPorts = replica.HostPorts
	}
	if !pod.Terminating {
		c.replicas[workload] = pod
	}
}

// forget drops a deleted pod from replicas. It accepts nil.
func (c *converter) forget(pod *model.Pod) {
	if pod == nil {
		return
	}
	if workload := c.workloadOf(pod); c.replicas[workload] != nil && c.replicas[workload].Key == pod.Key {
		delete(c.replicas, workload)
	}
}

// shareLabels returns a copy of set that reuses like's memory where the two agree.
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
