// Package kube feeds the model from a Kubernetes API server.
package kube

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// Source is a model.Source that follows a Kubernetes API server.
type Source struct {
	host, node string
	client     *client
	log        *slog.Logger
	stores     map[string]*store // by kind
	// queued wakes Run, and crdSeen the follower of cluster policies.
	queued, crdSeen chan struct{}
	events          chan model.Event
	// firstApplied is closed once apply has had the whole cluster.
	firstApplied <-chan struct{}
	// prefetchQueue has the namespaces of pending pods that need reads.
	prefetchQueue *workqueue.Typed[string]

	mu sync.Mutex
	// next collects changes while current is applied.
	next, current   *batch
	synced          bool
	heartbeatOutage outage
	legacyProblems  []string
	localPods       map[model.Key]*localPod
	reads           map[scope]*read
	readsStarted    uint64
}

type batch struct {
	update  model.Update
	applied chan struct{}
}

func newBatch() *batch { return &batch{update: model.NewUpdate(), applied: make(chan struct{})} }

// New returns a Source for the API server that cfg names, to serve the named node. It makes no request.
func New(cfg *rest.Config, node string, log *slog.Logger) (*Source, error) {
	c, err := newClient(cfg)
	if err != nil {
		return nil, err
	}
	k := &Source{
		host:          cfg.Host,
		node:          node,
		client:        c,
		log:           log,
		stores:        map[string]*store{},
		queued:        make(chan struct{}, 1),
		crdSeen:       make(chan struct{}, 1),
		events:        make(chan model.Event, maxQueuedEvents),
		next:          newBatch(),
		prefetchQueue: workqueue.NewTyped[string](),
		localPods:     map[model.Key]*localPod{},
		reads:         map[scope]*read{},
	}
	for kind := range model.APIVersions {
		k.stores[kind] = newStore(k, kind)
	}
	for _, r := range c.builtIn() {
		k.stores[r.kind].resource = &r
	}
	k.firstApplied = k.next.applied
	return k, nil
}

// Run implements model.Source.
func (k *Source) Run(ctx context.Context, apply func(model.Update)) error {
	ctx = logr.NewContextWithSlogLogger(ctx, k.log)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer k.prefetchQueue.ShutDown()
	for _, r := range k.client.builtIn() {
		tasks.Go(func() { k.follow(ctx, r.kind, func(ctx context.Context) { k.listAndWatch(ctx, r) }) })
	}
	tasks.Go(func() { k.follow(ctx, model.KindClusterPolicy, k.listAndWatchClusterPolicies) })
	for range prefetchWorkers {
		tasks.Go(func() { k.prefetch(ctx) })
	}
	tasks.Go(func() { k.heartbeat(ctx) })
	tasks.Go(func() { k.sendEvents(ctx) })
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-k.queued:
		}
		if b := k.take(); b != nil {
			// Callers of Flush hold the batch, and must not keep a large update alive.
			update := b.update
			b.update = model.Update{}
			apply(update)
			k.mu.Lock()
			k.synced, k.current = true, nil
			k.mu.Unlock()
			close(b.applied)
		}
	}
}

// take returns what to apply next, or nil.
func (k *Source) take() *batch {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.listed() || k.synced && k.next.update.Empty() {
		return nil
	}
	k.current, k.next = k.next, newBatch()
	return k.current
}

func (k *Source) listed() bool {
	for _, s := range k.stores {
		if !s.listed {
			return false
		}
	}
	return true
}

// Flush implements model.Source. Until every kind is listed, there is nothing to apply.
func (k *Source) Flush(ctx context.Context) error {
	k.mu.Lock()
	last := k.current
	if k.listed() && !k.next.update.Empty() {
		last = k.next
	}
	k.mu.Unlock()
	if last == nil {
		return nil
	}
	select {
	case <-last.applied:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Status implements model.Source.
func (k *Source) Status() model.SourceStatus {
	k.mu.Lock()
	defer k.mu.Unlock()
	status := model.SourceStatus{Name: k.host, Synced: k.synced}
	outages := []outage{k.heartbeatOutage}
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
	slices.Sort(status.Problems)
	slices.Sort(faults)
	status.Problems = slices.Concat(status.Problems, k.legacyProblems, faults)
	return status
}

// beginOutage starts or prolongs an outage. The caller holds k.mu.
func (k *Source) beginOutage(o *outage, since time.Time, cause error) {
	if o.since.IsZero() {
		o.since = since
		k.log.Warn("not following the API server; the last known policy stays in force", "error", cause)
	}
	o.cause = printable.Text(cause.Error())
}

// endOutage ends an outage, if there is one. The caller holds k.mu.
func (k *Source) endOutage(o *outage) {
	if !o.since.IsZero() {
		k.log.Info("following the API server again", "after", time.Since(o.since).Round(time.Millisecond), "was", o.cause)
	}
	*o = outage{}
}
