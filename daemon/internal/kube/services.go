package kube

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// The model has only the Services that policies name. The hub's feed has just
// those. Without it, they are picked from watches that start once a policy names one.

// ownSlices leaves out the slices of Services that have a selector, which change with every pod.
const ownSlices = discoveryv1.LabelManagedBy + "!=endpointslice-controller.k8s.io"

const (
	// These bound what an ADD spends on Services that its node has yet to hear of.
	maxServiceReads    = 16
	serviceReadTimeout = time.Second
)

// services is protected by Source.mu.
type services struct {
	// named counts the policies that name each Service.
	named map[model.Key]int
	// wanted is signalled when a policy names one.
	wanted chan struct{}
	// all and slices are listed only while they are watched. A slice is kept as a Service that has nothing else.
	all, slices *store
	changes     uint64
	// byAddr is filled only on the hub.
	byAddr map[netip.Addr]model.Key
}

func (c *client) services() resource {
	return resource{kind: model.KindService, plural: "services", client: c.core}
}

func (c *client) endpointSlices(labelSelector string) resource {
	return resource{kind: model.KindEndpointSlice, plural: "endpointslices", client: c.discovery, labelSelector: labelSelector}
}

func (k *Source) followServices(ctx context.Context) {
	k.mu.Lock()
	needed := k.isHub() || len(k.services.named) > 0
	k.mu.Unlock()
	if !needed {
		select {
		case <-k.services.wanted:
		case <-ctx.Done():
			return
		}
	}
	var watches sync.WaitGroup
	for s, r := range map[*store]resource{k.services.all: k.client.services(), k.services.slices: k.client.endpointSlices(ownSlices)} {
		watches.Go(func() { k.follow(ctx, s, func(ctx context.Context) { k.listAndWatch(ctx, s, r) }) })
	}
	watches.Wait()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.services.all, k.services.slices = newStore(k, model.KindService), newStore(k, model.KindEndpointSlice)
}

// The methods below, up to readServices, are called with k.mu held.

func (s *services) watched() bool { return s.all.listed && s.slices.listed }

// noteNames follows the Services that a policy names. Either version may be nil.
func (k *Source) noteNames(old, p *model.Policy) {
	count := func(p *model.Policy, change int) {
		if p == nil {
			return
		}
		for _, key := range p.Services() {
			k.services.named[key] += change
			if k.services.named[key] == 0 {
				delete(k.services.named, key)
			}
			signal(k.services.wanted)
			k.pickService(key)
		}
	}
	// Counting up first keeps a Service that both versions name.
	count(p, 1)
	count(old, -1)
}

// pickService gives the model a watched Service if a policy names it, and otherwise takes it away.
func (k *Source) pickService(key model.Key) {
	if !k.services.watched() {
		return
	}
	picked, e := k.stores[model.KindService], &entry{key: key}
	if svc := k.services.all.objects.get(key).Service; svc != nil && k.services.named[key] > 0 {
		var own []model.Key
		for name, slice := range k.services.slices.objects.all() {
			if slice.Service.Key == key && len(svc.Selector) == 0 {
				own = append(own, name)
			}
		}
		slices.SortFunc(own, model.Key.Compare)
		e.Service = new(*svc)
		for _, name := range own {
			e.Service.Slices = append(e.Service.Slices, k.services.slices.objects.get(name).Service.Slices...)
		}
	}
	if !e.Equal(picked.objects.get(key)) {
		picked.set(e)
	} else if k.isHub() && e.Service == nil && k.services.named[key] > 0 {
		k.next.update.Services[key] = nil // a daemon may have read it for an ADD
	}
}

func (k *Source) pickAllServices() {
	for key := range k.stores[model.KindService].objects.all() {
		k.pickService(key)
	}
	for key := range k.services.named {
		k.pickService(key)
	}
}

// policiesIn returns a namespace's policies that can name a Service.
func (k *Source) policiesIn(namespace string) (policies []*model.Policy) {
	for key, object := range k.stores[model.KindLatchPolicy].objects.all() {
		if key.Namespace == namespace {
			policies = append(policies, object.Policy)
		}
	}
	return policies
}

// readServices reads the Services that policies name and the model lacks, so that neither a new pod nor a policy
// that is ahead of the feed waits for a watch. If that fails, they allow nothing until it has them. A policy may be nil.
func (k *Source) readServices(ctx context.Context, policies ...*model.Policy) {
	picked := k.stores[model.KindService]
	var missing []model.Key
	for _, p := range policies {
		if p != nil {
			missing = append(missing, p.Services()...)
		}
	}
	k.mu.Lock()
	missing = slices.DeleteFunc(missing, func(key model.Key) bool { return picked.objects.get(key).Service != nil })
	before := k.services.changes
	k.mu.Unlock()
	slices.SortFunc(missing, model.Key.Compare)
	missing = slices.Compact(missing)

	ctx, cancel := context.WithTimeout(ctx, serviceReadTimeout)
	defer cancel()
	found := make([]*model.Service, min(len(missing), maxServiceReads))
	var reads sync.WaitGroup
	for i := range found {
		reads.Go(func() { found[i], _ = k.client.getService(ctx, missing[i]) })
	}
	reads.Wait()
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.services.changes != before {
		return // what has come meanwhile may be newer
	}
	for _, svc := range found {
		if svc != nil {
			picked.set(&entry{key: svc.Key, Object: model.Object{Service: svc}})
		}
	}
}

func (c *client) getService(ctx context.Context, key model.Key) (*model.Service, error) {
	var in corev1.Service
	if err := c.core.Get().Namespace(key.Namespace).Resource("services").Name(key.Name).Do(ctx).Into(&in); err != nil {
		return nil, err
	}
	svc, _ := model.FromService(&in) // the API server has validated both kinds
	if len(svc.Selector) > 0 {
		return svc, nil
	}
	r := c.endpointSlices(ownSlices + "," + discoveryv1.LabelServiceName + "=" + key.Name)
	r.namespace = key.Namespace
	_, err := r.list(ctx, func(object runtime.Object) {
		slice, _ := model.FromEndpointSlice(object.(*discoveryv1.EndpointSlice))
		svc.Slices = append(svc.Slices, slice)
	})
	if err != nil {
		return nil, err
	}
	return svc, nil
}

// serviceChanged follows the two watches.
func (k *Source) serviceChanged(old, now *model.Service) {
	if k.isHub() {
		k.services.index(old, now)
	}
	k.pickService(cmp.Or(old, now).Key)
	if old != nil && now != nil && old.Key != now.Key {
		k.pickService(now.Key)
	}
}

// index leaves out external IPs, which any tenant can list.
func (s *services) index(old, now *model.Service) {
	for _, addr := range cmp.Or(old, &model.Service{}).ClusterIPs {
		if s.byAddr[addr] == old.Key {
			delete(s.byAddr, addr)
		}
	}
	for _, addr := range cmp.Or(now, &model.Service{}).ClusterIPs {
		s.byAddr[addr] = now.Key
	}
}

// ServiceAt returns the Service that has a cluster IP. Only the hub knows them all.
func (k *Source) ServiceAt(addr netip.Addr) (model.Key, bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	key, found := k.services.byAddr[addr]
	return key, found
}
