package kube

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/crd"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// reader lists objects once. As for a Source, a policy that is not understood fails closed.
type reader struct {
	*client
	sharer *sharer
	update model.Update
}

func newReader(cfg *rest.Config) (*reader, error) {
	c, err := newClient(cfg)
	return &reader{c, newSharer(), model.NewUpdate()}, err
}

// read adds the objects of some kinds, from one namespace or all.
func (r *reader) read(ctx context.Context, namespace string, kinds ...string) error {
	for _, kind := range kinds {
		from, builtIn := r.builtIn()[kind]
		if !builtIn {
			found, err := r.find(ctx, kind, namespace)
			if err != nil {
				return err
			}
			if found == nil {
				continue
			}
			from = *found
		}
		from.namespace = namespace
		if _, err := from.list(ctx, func(object runtime.Object) { r.add(kind, object) }); err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) add(kind string, object runtime.Object) {
	e := convert(kind, object)
	r.sharer.share(e)
	id := model.ObjectID{Kind: kind, Key: e.key}
	r.update.Put(id, e.Object)
	origin := &model.Origin{Annotations: model.OwnAnnotations(object.(metav1.Object).GetAnnotations())}
	if pod, ok := object.(*corev1.Pod); ok {
		origin.Ports = model.DeclaredPorts(&pod.Spec)
	}
	if origin.Annotations != nil || origin.Ports != nil {
		r.update.Origins[id] = origin
	}
}

// Snapshot reads the whole cluster, except for its Services.
func Snapshot(ctx context.Context, cfg *rest.Config) (model.Update, error) {
	r, err := newReader(cfg)
	if err == nil {
		err = r.read(ctx, metav1.NamespaceAll, slices.Concat([]string{model.KindNamespace, model.KindNode}, model.PolicyKinds, []string{model.KindPod})...)
	}
	if err != nil {
		return model.Update{}, err
	}
	return r.update, nil
}

// Visible reads what the user may of some namespaces, with their Services. It fails if that is none of them.
func Visible(ctx context.Context, cfg *rest.Config, namespaces []string) (model.Update, *model.Sight, error) {
	r, err := newReader(cfg)
	if err != nil {
		return model.Update{}, nil, err
	}
	sight := &model.Sight{Hidden: map[string][]string{}}
	var refusal error
	for _, name := range slices.Compact(slices.Sorted(slices.Values(namespaces))) {
		one := &reader{r.client, r.sharer, model.NewUpdate()}
		switch err := one.readNamespace(ctx, name); {
		case err == nil:
			r.update.Merge(one.update)
			sight.Namespaces = append(sight.Namespaces, name)
		case apierrors.IsForbidden(err):
			refusal = err
		default:
			return model.Update{}, nil, err
		}
	}
	if sight.Namespaces == nil {
		return model.Update{}, nil, fmt.Errorf("name a namespace that you may read with -n: %w", refusal)
	}
	if err := r.read(ctx, metav1.NamespaceAll, model.KindNode); err == nil {
		sight.Nodes = true
	} else if !apierrors.IsForbidden(err) {
		return model.Update{}, nil, err
	}
	err = r.read(ctx, metav1.NamespaceAll, slices.DeleteFunc(slices.Clone(model.PolicyKinds), model.Namespaced)...)
	if apierrors.IsForbidden(err) {
		for _, name := range sight.Namespaces {
			sight.Hidden[name] = hiddenScopes(ctx, cfg, name)
		}
		err = nil
	}
	return r.update, sight, err
}

func (r *reader) readNamespace(ctx context.Context, name string) error {
	var ns corev1.Namespace
	if err := r.core.Get().Namespace(name).Do(ctx).Into(&ns); err != nil {
		return fmt.Errorf("get namespace %s: %w", name, err)
	}
	r.add(model.KindNamespace, &ns)
	if err := r.read(ctx, name, model.KindPod, model.KindNetworkPolicy, model.KindLatchPolicy); err != nil {
		return err
	}
	return r.readServices(ctx, name, slices.Clone)
}

// hiddenScopes asks the hub's status where cluster-wide policies apply. Without a hub, they may everywhere.
func hiddenScopes(ctx context.Context, cfg *rest.Config, namespace string) (scopes []string) {
	statuses, err := crd.New[v1alpha1.PolicyStatus](cfg, v1alpha1.PolicyStatuses)
	if err == nil {
		err = statuses.List(ctx, namespace, func(s *v1alpha1.PolicyStatus) { scopes = append(scopes, s.Status.ClusterPolicies...) })
	}
	if err == nil {
		return scopes
	}
	for _, tier := range []model.Tier{model.TierAdmin, model.TierBaseline} {
		scopes = append(scopes, model.ScopeOf(tier, model.Ingress), model.ScopeOf(tier, model.Egress))
	}
	return scopes
}

// Services reads the Services that are wanted, with their EndpointSlices.
func Services(ctx context.Context, cfg *rest.Config, wanted func(all []*model.Service) []*model.Service) (model.Update, error) {
	r, err := newReader(cfg)
	if err == nil {
		err = r.readServices(ctx, metav1.NamespaceAll, wanted)
	}
	if err != nil {
		return model.Update{}, err
	}
	return r.update, nil
}

// fewNamespaces are listed one by one, which for one question costs less than the whole cluster.
const fewNamespaces = 3

func (r *reader) readServices(ctx context.Context, namespace string, wanted func(all []*model.Service) []*model.Service) error {
	all := r.services()
	all.namespace = namespace
	if _, err := all.list(ctx, func(object runtime.Object) { r.add(model.KindService, object) }); err != nil {
		return err
	}
	services := wanted(slices.Collect(maps.Values(r.update.Services)))
	namespaces := map[string]bool{}
	for _, svc := range services {
		namespaces[svc.Namespace] = true
	}
	if len(namespaces) > fewNamespaces {
		namespaces = map[string]bool{metav1.NamespaceAll: true}
	}
	var found []*model.EndpointSlice
	for namespace := range namespaces {
		some := r.endpointSlices("")
		some.namespace = namespace
		_, err := some.list(ctx, func(object runtime.Object) {
			slice, _ := model.FromEndpointSlice(object.(*discoveryv1.EndpointSlice)) // the API server has validated it
			found = append(found, slice)
		})
		if err != nil {
			return err
		}
	}
	r.update.Services = model.JoinServices(services, found)
	return nil
}
