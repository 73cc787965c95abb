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

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

const (
	// Heartbeats slow down as the cluster grows, so that all its daemons
	// together send at most a hundred a second.
	minHeartbeatInterval = time.Second
	heartbeatPerNode     = 10 * time.Millisecond
	heartbeatTimeout     = 5 * time.Second
	backoffReset         = time.Minute
)

var backoff = wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 8 * time.Second, Steps: math.MaxInt32}

// followKind keeps a kind's store filled from the API server, until ctx ends.
func (k *Source) followKind(ctx context.Context, kind string) {
	s := k.stores[kind]
	switch r, builtIn := k.client.builtIn()[kind]; {
	case kind == model.KindService:
		k.followServices(ctx)
	case builtIn:
		k.follow(ctx, s, func(ctx context.Context) { k.listAndWatch(ctx, s, r) })
	default:
		k.follow(ctx, s, func(ctx context.Context) { k.listAndWatchCustom(ctx, s) })
	}
}

// follow calls listAndWatch until ctx ends, with longer pauses while it keeps returning.
func (k *Source) follow(ctx context.Context, s *store, listAndWatch func(context.Context)) {
	_ = backoff.DelayWithReset(clock.RealClock{}, backoffReset).Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		k.mu.Lock()
		s.stopWatch = cancel
		k.mu.Unlock()
		listAndWatch(ctx)
		return false, nil
	})
}

// listAndWatchCustom is listAndWatch for a kind whose CRD can come and go.
func (k *Source) listAndWatchCustom(ctx context.Context, s *store) {
	for first := true; ; first = false {
		s.beginList()
		// A load balancer may answer "not found" to everything. This list also dates the CRD's absence.
		before, err := k.client.builtIn()[model.KindNetworkPolicy].probe(ctx)
		var r *resource
		if err == nil {
			r, err = k.client.find(ctx, s.kind, "")
		}
		if err != nil {
			k.reportOutage(ctx, s, err)
			return
		}
		k.mu.Lock()
		s.resource = r
		k.mu.Unlock()
		if r != nil {
			k.listAndWatch(ctx, s, *r)
			return
		}
		if first {
			_ = s.Replace(nil, before.GetResourceVersion())
		}
		select {
		case <-s.crdSeen:
		case <-ctx.Done():
			return
		}
	}
}

// listAndWatch returns when a watch can no longer be resumed. Its reflector is
// new, and so starts from a consistent list, not from a version that it last saw.
func (k *Source) listAndWatch(ctx context.Context, s *store, r resource) {
	s.beginList()
	err := k.newReflector(ctx, s, r).ListAndWatchWithContext(ctx)
	k.reportOutage(ctx, s, fmt.Errorf("watch %s: %w", r.plural, cmp.Or(err, errors.New("broke off or expired"))))
}

func (k *Source) reportOutage(ctx context.Context, s *store, cause error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if ctx.Err() == nil {
		k.beginOutage(&s.outage, time.Now(), cause)
	}
}

func (k *Source) newReflector(ctx context.Context, s *store, r resource) *cache.Reflector {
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
			return k.watch(ctx, s, r, opts)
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
func (k *Source) watch(ctx context.Context, s *store, r resource, opts metav1.ListOptions) (watch.Interface, error) {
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
// to a watch. Its requests also find a CRD when that arrives.
func (k *Source) heartbeat(ctx context.Context) {
	groups := []string{model.ClusterPolicyGroup, v1alpha1.Group}
	for heard, turn := time.Now(), 0; ; turn++ {
		maybe, err := k.client.discover(ctx, groups[turn%len(groups)])
		if ctx.Err() != nil {
			return
		}
		for _, kind := range maybe {
			signal(k.stores[kind].crdSeen)
		}
		k.mu.Lock()
		if err == nil {
			heard = time.Now()
			k.endOutage(&k.heartbeatOutage)
		} else {
			k.beginOutage(&k.heartbeatOutage, heard, fmt.Errorf("reach the API server: %w", err))
		}
		interval := minHeartbeatInterval
		if !k.isHub() {
			interval = max(interval, heartbeatPerNode*time.Duration(k.stores[model.KindNode].objects.len()))
		}
		k.mu.Unlock()
		if !sleep(ctx, wait.Jitter(interval, 0.2)) {
			return
		}
	}
}
