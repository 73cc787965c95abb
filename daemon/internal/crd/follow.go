package crd

import (
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/tools/cache"
)

// Follow returns an informer that calls changed with each version of each object, and at last with deleted set.
// T must embed metav1.ObjectMeta, and changed must not modify it.
func (c Client[T]) Follow(changed func(object *T, deleted bool)) cache.Controller {
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType:    &unstructured.Unstructured{},
		ListerWatcher: listWatch(c.resource, ""),
		Transform: func(object any) (any, error) {
			if in, ok := object.(*unstructured.Unstructured); ok {
				in.SetManagedFields(nil)
				return decode[T](in, nil)
			}
			return object, nil
		},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(object any) { changed(object.(*T), false) },
			UpdateFunc: func(_, object any) { changed(object.(*T), false) },
			DeleteFunc: func(object any) {
				if missed, ok := object.(cache.DeletedFinalStateUnknown); ok {
					object = missed.Obj
				}
				if last, ok := object.(*T); ok {
					changed(last, true)
				}
			},
		},
	})
	return informer
}
