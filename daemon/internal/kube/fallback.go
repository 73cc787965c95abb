package kube

import (
	"context"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/clock"
	"k8s.io/utils/ptr"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

const (
	// hubPatience is how long every daemon tries for a replica before the first falls back.
	hubPatience = 3 * time.Second
	// fallbackRate is how many pods a second all the daemons that fall back list together.
	fallbackRate = 100_000
)

var hubBackoff = wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 2 * time.Second, Steps: backoff.Steps}

// followHub keeps the stores filled from one replica after another, or from the API server while none will do.
func (k *Source) followHub(ctx context.Context) {
	watches := &watches{source: k, stop: map[string]func(){}}
	defer watches.set(ctx, nil)
	stopWaiting := start(ctx, func(ctx context.Context) { k.fallBack(ctx, watches) })
	defer func() { stopWaiting() }()
	var avoid string
	_ = hubBackoff.DelayWithReset(clock.RealClock{}, backoffReset).Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		for {
			f, err := k.openFeed(ctx, avoid)
			if err == nil {
				stopWaiting()
				watches.set(ctx, f.unserved())
				err = f.read()
				stopWaiting = start(ctx, func(ctx context.Context) { k.fallBack(ctx, watches) })
			}
			avoid = ""
			if !errors.Is(err, io.EOF) {
				avoid = f.address
				k.noteNoFeed(ctx, f, err)
				return false, nil
			}
		}
	})
}

func (k *Source) noteNoFeed(ctx context.Context, f *feed, cause error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.feedAddress, k.feedError = "", printable.Text(cause.Error())
	if !k.fellBack && ctx.Err() == nil {
		k.beginOutage(&k.feedOutage, f.heard, cause)
	}
}

// fallBack waits for this daemon's turn, and then has every kind watched.
// Turns are random, so the daemons need neither a hub nor a write to agree on them.
func (k *Source) fallBack(ctx context.Context, watches *watches) {
	if !sleep(ctx, hubPatience) {
		return
	}
	for {
		window, err := k.fallbackWindow(ctx)
		if err == nil && sleep(ctx, rand.N(window+1)) {
			break
		}
		if !sleep(ctx, wait.Jitter(hubPatience, 1)) {
			return
		}
	}
	k.mu.Lock()
	k.log.Warn("no replica of the hub serves this node, so it watches the whole cluster at the API server", "error", k.feedError)
	for kind, s := range k.stores {
		if kind != model.KindService && watches.stop[kind] == nil {
			s.outage = k.feedOutage
		}
	}
	k.fellBack, k.feedOutage = true, outage{}
	k.mu.Unlock()
	watches.set(ctx, slices.Collect(maps.Keys(k.stores)))
}

// fallbackWindow returns the time over which turns are spread. A daemon that
// is starting serves no ADD yet, so it takes turns only with others that are starting.
func (k *Source) fallbackWindow(ctx context.Context) (time.Duration, error) {
	k.mu.Lock()
	synced, daemons, pods := k.synced, k.stores[model.KindNode].objects.len(), k.stores[model.KindPod].objects.len()
	k.mu.Unlock()
	if !synced {
		list, err := k.client.builtIn()[model.KindPod].probe(ctx)
		if err != nil {
			return 0, err
		}
		daemons, pods = k.client.startingDaemons(ctx, k.hub.Namespace()), int(ptr.Deref(list.GetRemainingItemCount(), 0))
	}
	return time.Duration(max(daemons-1, 0)*pods) * (time.Second / fallbackRate), nil
}

// startingDaemons returns 0 for daemons that no DaemonSet runs.
func (c *client) startingDaemons(ctx context.Context, namespace string) int {
	var set appsv1.DaemonSet
	body, _ := c.core.Get().AbsPath("/apis/apps/v1").Namespace(namespace).Resource("daemonsets").Name(hubv1.DaemonSet).
		Param("resourceVersion", "0").SetHeader("Accept", runtime.ContentTypeJSON).Timeout(heartbeatTimeout).DoRaw(ctx)
	_ = json.Unmarshal(body, &set)
	return int(set.Status.NumberUnavailable)
}

// watches are the kinds that a daemon with a hub follows at the API server. One goroutine at a time uses it.
type watches struct {
	source *Source
	stop   map[string]func()
}

// set returns once no other kind is watched. The watches outlast ctx.
func (w *watches) set(ctx context.Context, kinds []string) {
	for kind := range w.source.stores {
		switch stop, wanted := w.stop[kind], slices.Contains(kinds, kind); {
		case wanted && stop == nil:
			w.stop[kind] = start(context.WithoutCancel(ctx), func(ctx context.Context) { w.source.followKind(ctx, kind) })
		case !wanted && stop != nil:
			stop()
			delete(w.stop, kind)
		}
	}
}

// start runs a task until stop is called, which waits for it.
func start(ctx context.Context, task func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { task(ctx) })
	return func() { cancel(); running.Wait() }
}

// sleep returns false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
