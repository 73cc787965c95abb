// Package kube feeds the model from a Kubernetes API server, directly or through the hub.
package kube

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/lru"

	"github.com/latch-policy/latch/daemon/internal/hubclient"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// Source is a model.Source that follows a Kubernetes API server, directly or through the hub.
type Source struct {
	host, node string
	client     *client
	// hub is nil for a daemon that watches everything itself, and on the hub.
	hub    *hubclient.Client
	log    *slog.Logger
	stores map[string]*store // by kind
	// ownPods has this node's pods if there is a hub, and then the store of pods has only the others.
	ownPods *store
	// queued wakes Run.
	queued      chan struct{}
	events      chan model.Event
	eventLimits *lru.Cache // of namespace to *rate.Limiter
	// firstApplied is closed once apply has had the whole cluster.
	firstApplied <-chan struct{}
	// prefetchQueue has the namespaces of pending pods that need reads.
	prefetchQueue *workqueue.Typed[string]
	restoreChecks *rate.Limiter

	mu sync.Mutex
	// next collects changes while current is applied.
	next, current               *batch
	synced                      bool
	heartbeatOutage, feedOutage outage
	// feedAddress is the replica's while there is a feed, and feedError says why the last attempt at one ended.
	feedAddress, feedError string
	fellBack               bool
	services               services
	localPods              map[model.Key]*localPod
	reads                  map[scope]*read
	readsStarted           uint64
}

// New returns a Source for the API server that cfg names, to serve the named node or,
// without a name, the hub. A daemon's hub may be nil. New makes no request.
func New(cfg *rest.Config, node string, hub *hubclient.Client, log *slog.Logger) (*Source, error) {
	c, err := newClient(cfg)
	if err != nil {
		return nil, err
	}
	k := &Source{
		host:          cfg.Host,
		node:          node,
		client:        c,
		hub:           hub,
		log:           log,
		stores:        map[string]*store{},
		queued:        make(chan struct{}, 1),
		events:        make(chan model.Event, maxQueuedEvents),
		eventLimits:   lru.New(limitedNamespaces),
		next:          newBatch(),
		prefetchQueue: workqueue.NewTyped[string](),
		restoreChecks: rate.NewLimiter(rate.Every(backoffReset), 1),
		localPods:     map[model.Key]*localPod{},
		reads:         map[scope]*read{},
	}
	for _, kind := range model.WatchedKinds {
		k.stores[kind] = newStore(k, kind)
	}
	for kind, r := range c.builtIn() {
		k.stores[kind].resource = &r
	}
	k.ownPods = newStore(k, model.KindPod)
	k.services = services{
		named: map[model.Key]int{}, byAddr: map[netip.Addr]model.Key{}, wanted: make(chan struct{}, 1),
		all: newStore(k, model.KindService), slices: newStore(k, model.KindEndpointSlice),
	}
	k.firstApplied = k.next.applied
	return k, nil
}

func (k *Source) isHub() bool { return k.node == "" }

// Run implements model.Source.
func (k *Source) Run(ctx context.Context, apply func(model.Update)) error {
	ctx = logr.NewContextWithSlogLogger(ctx, k.log)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer k.prefetchQueue.ShutDown()
	if k.hub != nil {
		own := k.client.builtIn()[model.KindPod]
		own.fieldSelector = fields.OneTermEqualSelector("spec.nodeName", k.node).String()
		tasks.Go(func() { k.follow(ctx, k.ownPods, func(ctx context.Context) { k.listAndWatch(ctx, k.ownPods, own) }) })
		tasks.Go(func() { k.followHub(ctx, k.openFeed) })
	} else {
		for kind := range k.stores {
			tasks.Go(func() { k.followKind(ctx, kind) })
		}
	}
	for range prefetchWorkers {
		tasks.Go(func() { k.prefetch(ctx) })
	}
	tasks.Go(func() { k.heartbeat(ctx) })
	tasks.Go(func() { k.sendEvents(ctx) })
	k.deliver(ctx, apply)
	return nil
}

// Status implements model.Source.
func (k *Source) Status() model.SourceStatus {
	k.mu.Lock()
	defer k.mu.Unlock()
	status := model.SourceStatus{Name: k.host, Hub: k.feedAddress, Synced: k.synced}
	outages := []outage{k.heartbeatOutage, k.feedOutage, k.ownPods.outage, k.services.all.outage, k.services.slices.outage}
	var faults []string
	for kind, s := range k.stores {
		outages = append(outages, s.outage)
		for key, fault := range s.faults {
			faults = append(faults, fmt.Sprintf("%s: %s", model.ObjectID{Kind: kind, Key: key}, fault))
		}
	}
	for _, o := range outages {
		if !o.since.IsZero() {
			if status.StaleSince.IsZero() || o.since.Before(status.StaleSince) {
				status.StaleSince = o.since
			}
			status.Problems = append(status.Problems, o.cause)
		}
	}
	if k.fellBack {
		status.Problems = append(status.Problems, "watching the whole cluster at the API server, for lack of a hub: "+k.feedError)
	}
	slices.Sort(status.Problems)
	slices.Sort(faults)
	status.Problems = slices.Concat(slices.Compact(status.Problems), faults)
	return status
}

// beginOutage starts or prolongs an outage. The caller holds k.mu.
func (k *Source) beginOutage(o *outage, since time.Time, cause error) {
	if o.since.IsZero() {
		o.since = since
		k.log.Warn("not following the cluster; the last known policy stays in force", "error", cause)
	}
	o.cause = printable.Text(cause.Error())
}

// endOutage ends an outage, if there is one. The caller holds k.mu.
func (k *Source) endOutage(o *outage) {
	if !o.since.IsZero() {
		k.log.Info("following the cluster again", "after", time.Since(o.since).Round(time.Millisecond), "was", o.cause)
	}
	*o = outage{}
}
