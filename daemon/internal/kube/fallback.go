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
	apierrors "k8s.io/apimachinery/pkg/api/errors"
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
// Only a stream that becomes current ends the wait for a turn, or the watches that follow it.
func (k *Source) followHub(ctx context.Context, open func(ctx context.Context, avoid string) (*feed, error)) {
	watches := newWatches(k)
	defer watches.set(ctx, nil)
	fallBack := func(ctx context.Context) { k.fallBack(ctx, watches) }
	stopWaiting := start(ctx, fallBack)
	defer func() { stopWaiting() }()
	var avoid string
	_ = hubBackoff.DelayWithReset(clock.RealClock{}, backoffReset).Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		for {
			f, err := open(ctx, avoid)
			if err != nil {
				k.noteNoFeed(ctx, f, err)
			} else {
				served := false
				err = watches.yieldTo(ctx, f, sync.OnceFunc(func() { stopWaiting(); served = true }))
				if served {
					stopWaiting = start(ctx, fallBack)
				}
			}
			avoid = ""
			if !errors.Is(err, io.EOF) {
				avoid = f.address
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
	// A stream that is under way may yet succeed, as with a large snapshot.
	select {
	case watches.writer <- struct{}{}:
		defer func() { <-watches.writer }()
	case <-ctx.Done():
		return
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
		pods = int(ptr.Deref(list.GetRemainingItemCount(), 0))
		daemons, err = k.client.startingDaemons(ctx, k.hub.Namespace())
		if err != nil {
			return 0, err
		}
	}
	return time.Duration(max(daemons-1, 0)*pods) * (time.Second / fallbackRate), nil
}

// startingDaemons returns 0 for daemons that no DaemonSet runs or that may not read it, since they must still start.
func (c *client) startingDaemons(ctx context.Context, namespace string) (int, error) {
	body, err := c.core.Get().AbsPath("/apis/apps/v1").Namespace(namespace).Resource("daemonsets").Name(hubv1.DaemonSet).
		Param("resourceVersion", "0").SetHeader("Accept", runtime.ContentTypeJSON).Timeout(heartbeatTimeout).DoRaw(ctx)
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return 0, nil
	}
	var set appsv1.DaemonSet
	if err == nil {
		err = json.Unmarshal(body, &set)
	}
	return int(set.Status.NumberUnavailable), err
}

// watches are the kinds that a daemon with a hub follows at the API server.
type watches struct {
	source *Source
	// writer is a lock, held to read a feed or to fall back, so that each store has one writer.
	writer chan struct{}
	stop   map[string]func()
}

func newWatches(k *Source) *watches {
	return &watches{source: k, writer: make(chan struct{}, 1), stop: map[string]func(){}}
}

// yieldTo has a feed fill the stores until it ends. It calls current whenever the stream is that.
func (w *watches) yieldTo(ctx context.Context, f *feed, current func()) (err error) {
	w.writer <- struct{}{}
	defer func() { <-w.writer }()
	defer f.close()
	if len(w.stop) == len(w.source.stores) {
		err = f.readAhead()
		if err == nil {
			current()
		}
	}
	if err == nil {
		w.set(ctx, f.unserved())
		err = f.read(current)
	}
	if !errors.Is(err, io.EOF) {
		w.source.noteNoFeed(ctx, f, err)
	}
	return err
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
