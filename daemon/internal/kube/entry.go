package kube

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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

func convert(kind string, object any) *entry {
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
	return e
}
