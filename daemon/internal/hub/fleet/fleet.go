// Package fleet follows, for the elected replica, which nodes should have a daemon and which have one.
package fleet

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
)

const daemonLabel = "app.kubernetes.io/name=latch"

// Fleet is current while the context of Watch lasts.
type Fleet struct {
	nodes, pods, sets cache.Store
	// NodeChanged is ready after a node has been added or changed. It serves one reader.
	NodeChanged chan struct{}

	outdated atomic.Bool
	mu       sync.Mutex
	members  map[string]bool
}

// Watch returns once the Fleet is filled, or nil if ctx ends first.
func Watch(ctx context.Context, client kubernetes.Interface, namespace string) *Fleet {
	f := &Fleet{NodeChanged: make(chan struct{}, 1)}
	var synced []cache.InformerSynced
	watch := func(c cache.Getter, resource, namespace string, kind runtime.Object, narrow metav1.ListOptions) cache.Store {
		changed := func(any) {
			f.outdated.Store(true)
			if resource == "nodes" && len(f.NodeChanged) == 0 {
				f.NodeChanged <- struct{}{}
			}
		}
		store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
			ListerWatcher: cache.NewFilteredListWatchFromClient(c, resource, namespace, func(o *metav1.ListOptions) {
				o.LabelSelector, o.FieldSelector = narrow.LabelSelector, narrow.FieldSelector
			}),
			ObjectType: kind, Transform: trim,
			Handler: cache.ResourceEventHandlerFuncs{AddFunc: changed, UpdateFunc: func(_, object any) { changed(object) }, DeleteFunc: changed},
		})
		go informer.RunWithContext(ctx)
		synced = append(synced, informer.HasSynced)
		return store
	}
	core := client.CoreV1().RESTClient()
	f.nodes = watch(core, "nodes", "", &corev1.Node{}, metav1.ListOptions{})
	f.pods = watch(core, "pods", namespace, &corev1.Pod{}, metav1.ListOptions{LabelSelector: daemonLabel})
	f.sets = watch(client.AppsV1().RESTClient(), "daemonsets", namespace, &appsv1.DaemonSet{}, metav1.ListOptions{FieldSelector: "metadata.name=" + hubv1.DaemonSet})
	if !cache.WaitForCacheSync(ctx.Done(), synced...) {
		return nil
	}
	return f
}

// Nodes returns all nodes. Of their status they have only the Ready condition.
func (f *Fleet) Nodes() []*corev1.Node { return list[*corev1.Node](f.nodes) }

// Pods returns the DaemonSet's pods.
func (f *Fleet) Pods() []*corev1.Pod { return list[*corev1.Pod](f.pods) }

// DaemonSet returns nil if there is none.
func (f *Fleet) DaemonSet() *appsv1.DaemonSet {
	if found := list[*appsv1.DaemonSet](f.sets); len(found) > 0 {
		return found[0]
	}
	return nil
}

// Members returns the nodes that should have a daemon, and whether each is ready.
// Without a DaemonSet, all should. The caller must not change the map.
func (f *Fleet) Members() map[string]bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.outdated.Swap(false) {
		return f.members
	}
	selects := func(node *corev1.Node) bool { return !isVirtual(node) }
	if set := f.DaemonSet(); set != nil {
		selects = Selector(set.Spec.Template.Spec)
	}
	// A pod stays on a node that has since gained a taint.
	hasPod := map[string]bool{}
	for _, pod := range f.Pods() {
		hasPod[pod.Spec.NodeName] = true
	}
	f.members = map[string]bool{}
	for _, node := range f.Nodes() {
		if hasPod[node.Name] || selects(node) {
			f.members[node.Name] = IsReady(node)
		}
	}
	return f.members
}

// IsReady reports whether a node's kubelet is.
func IsReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

func list[T runtime.Object](store cache.Store) (objects []T) {
	for _, object := range store.List() {
		objects = append(objects, object.(T))
	}
	return objects
}

func trim(object any) (any, error) {
	switch o := object.(type) {
	case *corev1.Node:
		o.Annotations, o.ManagedFields = nil, nil
		o.Status = corev1.NodeStatus{Conditions: slices.DeleteFunc(o.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type != corev1.NodeReady })}
	case *corev1.Pod:
		o.Annotations, o.ManagedFields, o.Spec = nil, nil, corev1.PodSpec{NodeName: o.Spec.NodeName}
		o.Status = corev1.PodStatus{Conditions: o.Status.Conditions, InitContainerStatuses: o.Status.InitContainerStatuses}
	}
	return object, nil
}
