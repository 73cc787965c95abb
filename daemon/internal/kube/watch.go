package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/latch-policy/latch/daemon/internal/model"
)

const (
	// Heartbeats slow down as the cluster grows, so that all its daemons
	// together send at most a hundred a second.
	minHeartbeatInterval = 2 * time.Second
	heartbeatPerNode     = 10 * time.Millisecond
	heartbeatTimeout     = 5 * time.Second
	backoffReset         = time.Minute
)

var backoff = wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 8 * time.Second, Steps: math.MaxInt32}

// follow calls listAndWatch until ctx ends, with longer pauses while it keeps returning.
func (k *Source) follow(ctx context.Context, kind string, listAndWatch func(context.Context)) {
	_ = backoff.DelayWithReset(clock.RealClock{}, backoffReset).Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		k.mu.Lock()
		k.stores[kind].stopWatch = cancel
		k.mu.Unlock()
		listAndWatch(ctx)
		return false, nil
	})
}

// listAndWatchClusterPolicies is listAndWatch for a kind whose CRD can come and go.
func (k *Source) listAndWatchClusterPolicies(ctx context.Context) {
	s := k.stores[model.KindClusterPolicy]
	for {
		s.beginList()
		r, err := k.client.findClusterPolicies(ctx)
		if err == nil && r == nil {
			// A load balancer may answer "not found" to everything.
			err = k.client.networkPolicies().probe(ctx)
		}
		if err != nil {
			k.reportOutage(ctx, s, err)
			return
		}
		k.mu.Lock()
		s.resource = r
		k.mu.Unlock()
		if r != nil {
			k.listAndWatch(ctx, *r)
			return
		}
		_ = s.Replace(nil, "")
		select {
		case <-k.crdSeen:
		case <-ctx.Done():
			return
		}
	}
}

// listAndWatch returns when a watch can no longer be resumed. Its reflector is
// new, and so starts from a consistent list, not from a version that it last saw.
func (k *Source) listAndWatch(ctx context.Context, r resource) {
	s := k.stores[r.kind]
	s.beginList()
	err := k.newReflector(ctx, r).ListAndWatchWithContext(ctx)
	k.reportOutage(ctx, s, fmt.Errorf("watch %s: %w", r.plural, cmp.Or(err, errors.New("broke off or expired"))))
}

func (k *Source) reportOutage(ctx context.Context, s *store, cause error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if ctx.Err() == nil {
		k.beginOutage(&s.outage, time.Now(), cause)
	}
}

func (k *Source) newReflector(ctx context.Context, r resource) *cache.Reflector {
	s := k.stores[r.kind]
	source := &cache.ListWatch{
		// The reflector lists only where the server cannot stream. Left to
		// itself it would hold every whole object at once.
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (_ runtime.Object, err error) {
			list := &internalversion.List{}
			list.ResourceVersion, err = r.list(ctx, func(object runtime.Object) {
				list.Items = append(list.Items, s.convert(object))
			})
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			return k.watch(ctx, r, opts)
		},
	}
	return cache.NewReflectorWithOptions(source, nil, s, cache.ReflectorOptions{
		Name: r.plural, TypeDescription: r.kind, Logger: new(klog.FromContext(ctx)), Backoff: new(backoff),
		Clock: cancelableClock{ctx: ctx},
	})
}

// cancelableClock ends its waits with ctx. Between tries at a streaming list a
// reflector waits only on its clock, which would hold up the daemon's exit.
type cancelableClock struct {
	clock.RealClock
	ctx context.Context
}

func (c cancelableClock) After(d time.Duration) <-chan time.Time {
	over := make(chan time.Time)
	ctx, cancel := context.WithTimeout(c.ctx, d)
	context.AfterFunc(ctx, func() { cancel(); close(over) })
	return over
}

// watch reports failures that the reflector would retry silently.
func (k *Source) watch(ctx context.Context, r resource, opts metav1.ListOptions) (watch.Interface, error) {
	s := k.stores[r.kind]
	opts.Watch = true
	w, err := r.get(opts).MaxRetries(0).Watch(ctx)
	_, streams := w.(*watch.StreamWatcher)
	lists := opts.SendInitialEvents != nil
	switch {
	case lists && (apierrors.IsInvalid(err) || apierrors.IsBadRequest(err)):
		// This server has no streaming lists.
	case !streams:
		// After a time-out, client-go returns a watch that has ended, and no error.
		k.reportOutage(ctx, s, fmt.Errorf("watch %s: %w", r.plural, cmp.Or(err, errors.New("no answer"))))
	case !lists:
		k.mu.Lock()
		k.endOutage(&s.outage)
		k.mu.Unlock()
	}
	return w, err
}

// heartbeat tells a silent API server from a quiet cluster, which look alike
// to a watch. Its request also finds the CRD when that arrives.
func (k *Source) heartbeat(ctx context.Context) {
	for heard, sinceLegacy := time.Now(), 0; ; {
		maybe, legacy, err := k.client.discover(ctx)
		if ctx.Err() != nil {
			return
		}
		if maybe {
			signal(k.crdSeen)
		}
		if legacy {
			sinceLegacy++
			if sinceLegacy%heartbeatsPerLegacyCheck == 1 {
				k.noteLegacyPolicies(k.client.findLegacyPolicies(ctx))
			}
		} else if err == nil {
			sinceLegacy = 0
			k.noteLegacyPolicies(nil)
		}
		k.mu.Lock()
		if err == nil {
			heard = time.Now()
			k.endOutage(&k.heartbeatOutage)
		} else {
			k.beginOutage(&k.heartbeatOutage, heard, fmt.Errorf("reach the API server: %w", err))
		}
		interval := max(minHeartbeatInterval, heartbeatPerNode*time.Duration(len(k.stores[model.KindNode].objects)))
		k.mu.Unlock()
		select {
		case <-time.After(wait.Jitter(interval, 0.2)):
		case <-ctx.Done():
			return
		}
	}
}
