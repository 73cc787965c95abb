package kube

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Snapshot reads once what a Source follows. As there, a policy that is not
// understood fails closed.
func Snapshot(ctx context.Context, cfg *rest.Config) (model.Update, error) {
	c, err := newClient(cfg)
	if err != nil {
		return model.Update{}, err
	}
	resources := c.builtIn()
	for _, kind := range customKinds {
		r, err := c.find(ctx, kind, "")
		if err != nil {
			return model.Update{}, err
		}
		if r != nil {
			resources[kind] = *r
		}
	}
	update, converter := model.NewUpdate(), newConverter()
	for _, r := range resources {
		_, err := r.list(ctx, func(object runtime.Object) {
			e := converter.convert(r.kind, object)
			id := model.ObjectID{Kind: r.kind, Key: e.key}
			update.Put(id, e.Object)
			keepOrigin(update, id, object.(metav1.Object))
		})
		if err != nil {
			return model.Update{}, err
		}
	}
	return update, nil
}

// Services reads the Services that are wanted, with their EndpointSlices.
func Services(ctx context.Context, cfg *rest.Config, wanted func(all []*model.Service) []*model.Service) (model.Update, error) {
	c, err := newClient(cfg)
	if err != nil {
		return model.Update{}, err
	}
	// The API server has validated both kinds.
	update := model.NewUpdate()
	var services []*model.Service
	_, err = resource{plural: "services", client: c.core}.list(ctx, func(object runtime.Object) {
		in := object.(*corev1.Service)
		svc, _ := model.FromService(in)
		services = append(services, svc)
		keepOrigin(update, model.ObjectID{Kind: model.KindService, Key: svc.Key}, in)
	})
	if err != nil {
		return model.Update{}, err
	}
	services = wanted(services)
	namespaces := map[string]bool{}
	for _, svc := range services {
		namespaces[svc.Namespace] = true
	}
	if len(namespaces) > fewNamespaces {
		namespaces = map[string]bool{metav1.NamespaceAll: true}
	}
	var slices []*model.EndpointSlice
	for namespace := range namespaces {
		_, err := resource{plural: "endpointslices", client: c.discovery, namespace: namespace}.list(ctx, func(object runtime.Object) {
			slice, _ := model.FromEndpointSlice(object.(*discoveryv1.EndpointSlice))
			slices = append(slices, slice)
		})
		if err != nil {
			return model.Update{}, err
		}
	}
	update.Services = model.JoinServices(services, slices)
	return update, nil
}

// fewNamespaces are listed one by one, which for one question costs less than the whole cluster.
const fewNamespaces = 3

func keepOrigin(u model.Update, id model.ObjectID, object metav1.Object) {
	origin := &model.Origin{Annotations: model.OwnAnnotations(object.GetAnnotations())}
	if pod, ok := object.(*corev1.Pod); ok {
		origin.Ports = model.DeclaredPorts(&pod.Spec)
	}
	if origin.Annotations != nil || origin.Ports != nil {
		u.Origins[id] = origin
	}
}
