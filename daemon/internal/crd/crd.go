// Package crd reads and writes custom resources as their Go types.
package crd

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/pager"
	watchtools "k8s.io/client-go/tools/watch"
)

// Client serves one resource, whose objects have the type T. Its errors are the API server's.
type Client[T any] struct {
	resource dynamic.NamespaceableResourceInterface
}

// New returns a Client. It makes no request.
func New[T any](cfg *rest.Config, resource schema.GroupVersionResource) (Client[T], error) {
	client, err := dynamic.NewForConfig(cfg)
	if err != nil {
		return Client[T]{}, err
	}
	return Client[T]{client.Resource(resource)}, nil
}

func decode[T any](in *unstructured.Unstructured, err error) (*T, error) {
	if err != nil {
		return nil, err
	}
	out := new(T)
	return out, runtime.DefaultUnstructuredConverter.FromUnstructured(in.Object, out)
}

// Get reads one object.
func (c Client[T]) Get(ctx context.Context, namespace, name string) (*T, error) {
	return decode[T](c.resource.Namespace(namespace).Get(ctx, name, metav1.GetOptions{}))
}

// List calls each with the objects of a namespace, or of all if that is empty.
func (c Client[T]) List(ctx context.Context, namespace string, each func(*T)) error {
	pages := pager.New(func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
		return c.resource.Namespace(namespace).List(ctx, opts)
	})
	pages.PageBufferSize = 1
	return pages.EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		object, err := decode[T](item.(*unstructured.Unstructured), nil)
		if err == nil {
			each(object)
		}
		return err
	})
}

// Write creates an object or, if it has a resource version, replaces that version. It returns what was stored.
func (c Client[T]) Write(ctx context.Context, object *T) (*T, error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
	if err != nil {
		return nil, err
	}
	in := &unstructured.Unstructured{Object: content}
	resource := c.resource.Namespace(in.GetNamespace())
	if in.GetResourceVersion() == "" {
		return decode[T](resource.Create(ctx, in, metav1.CreateOptions{}))
	}
	return decode[T](resource.Update(ctx, in, metav1.UpdateOptions{}))
}

// NamespaceIsGoing reports whether a write failed because the namespace is being deleted, or has been.
func NamespaceIsGoing(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	gone := ok && apierrors.IsNotFound(err) && status.ErrStatus.Details != nil && status.ErrStatus.Details.Kind == "namespaces"
	return gone || apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause)
}

// Delete removes one object.
func (c Client[T]) Delete(ctx context.Context, namespace, name string) error {
	return c.resource.Namespace(namespace).Delete(ctx, name, metav1.DeleteOptions{})
}

// Until calls done with each version of an object, or with nil while there is none, until done returns true or an error.
func (c Client[T]) Until(ctx context.Context, namespace, name string, done func(*T) (bool, error)) error {
	resource, byName := c.resource.Namespace(namespace), fields.OneTermEqualSelector(metav1.ObjectNameField, name).String()
	// An informer retries a refusal in silence.
	if _, err := resource.List(ctx, metav1.ListOptions{FieldSelector: byName}); err != nil {
		return err
	}
	ifAbsent := func(store cache.Store) (bool, error) {
		if len(store.ListKeys()) > 0 {
			return false, nil
		}
		return done(nil)
	}
	_, err := watchtools.UntilWithSync(ctx, listWatch(resource, byName), &unstructured.Unstructured{}, ifAbsent, func(event watch.Event) (bool, error) {
		if event.Type == watch.Deleted {
			return done(nil)
		}
		object, err := decode[T](event.Object.(*unstructured.Unstructured), nil)
		if err != nil {
			return false, err
		}
		return done(object)
	})
	return err
}

// listWatch lists by consistent reads, so that nothing older than the call is seen.
func listWatch(resource dynamic.ResourceInterface, fieldSelector string) *cache.ListWatch {
	return &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
			opts.FieldSelector, opts.ResourceVersion = fieldSelector, ""
			return resource.List(ctx, opts)
		},
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			opts.FieldSelector = fieldSelector
			return resource.Watch(ctx, opts)
		},
	}
}
