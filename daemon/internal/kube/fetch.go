package kube

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// A quiet watch and a lagging one look alike. So before a pod starts, its
// Namespace and the policies that can select it are read from the API server.
// This file decides when to read; read.go does it.

const (
	readTimeout = 30 * time.Second
	// A prefetch worker pauses for four times as long as its reads took, within
	// these bounds. That limits the load that a tenant's pending pods can cause.
	minPrefetchPause, maxPrefetchPause = 100 * time.Millisecond, 10 * time.Second
	prefetchWorkers                    = 4
)

// localPod is a pod of this node, with the reads that it still needs.
type localPod struct {
	*model.Pod
	// seen is Source.readsStarted at a time when the pod was known to exist.
	// Only reads with a higher number are sure to be no older than the pod.
	seen   uint64
	unread []scope
}

// read is a direct read that is under way. Each scope has at most one, which pods share.
type read struct {
	number uint64
	done   chan struct{}
	err    error
}

// Fetch implements model.Source. It reads nothing for a pod whose UID is not the one that id asks for.
func (k *Source) Fetch(ctx context.Context, id model.PodID) (*model.Pod, error) {
	select {
	case <-k.firstApplied:
	case <-ctx.Done():
		return nil, fmt.Errorf("wait for the first list of the cluster: %w", ctx.Err())
	}
	k.mu.Lock()
	local := k.localPods[id.Key]
	var pod *model.Pod
	if local != nil {
		pod = local.Pod
	}
	k.mu.Unlock()

	if pod == nil || pod.UID != id.UID {
		var err error
		pod, err = k.client.getPod(ctx, id.Key)
		if pod == nil || id.UID != "" && pod.UID != id.UID {
			return pod, err
		}
		k.mu.Lock()
		local = k.localPodFor(pod)
		k.mu.Unlock()
	}
	if err := k.readFor(ctx, local); err != nil {
		return nil, err
	}
	k.mu.Lock()
	policies := k.policiesIn(pod.Namespace)
	k.mu.Unlock()
	k.readServices(ctx, policies...)
	if err := k.Flush(ctx); err != nil {
		return nil, err
	}
	return pod, nil
}

// getPod returns nil if there is no such pod.
func (c *client) getPod(ctx context.Context, key model.Key) (*model.Pod, error) {
	var pod corev1.Pod
	err := c.core.Get().Namespace(key.Namespace).Resource("pods").Name(key.Name).Do(ctx).Into(&pod)
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("get pod %s: %w", key, err)
	}
	return model.FromPod(&pod), nil
}

// localPodFor returns the pod's record, or a new one that is not stored. The caller holds k.mu.
func (k *Source) localPodFor(pod *model.Pod) *localPod {
	if local := k.localPods[pod.Key]; local != nil && local.UID == pod.UID && local.Extras().MirrorUID == pod.Extras().MirrorUID {
		return local
	}
	local := &localPod{Pod: pod, seen: k.readsStarted, unread: []scope{{model.KindNamespace, pod.Namespace}}}
	for _, kind := range model.PolicyKinds {
		sc := scope{kind: kind}
		if model.Namespaced(kind) {
			sc.namespace = pod.Namespace
		}
		local.unread = append(local.unread, sc)
	}
	return local
}

// trackPod notes a pod from the watch, or with nil, its deletion. The caller holds k.mu.
func (k *Source) trackPod(key model.Key, pod *model.Pod) {
	if pod == nil || pod.Node != k.node || k.isHub() {
		delete(k.localPods, key)
		return
	}
	local := k.localPodFor(pod)
	local.Pod = pod
	k.localPods[key] = local
	if local.wantsPrefetch() {
		k.prefetchQueue.Add(pod.Namespace)
	}
}

func (p *localPod) wantsPrefetch() bool { return p.Pending && len(p.unread) > 0 }

// prefetch reads for pending pods, so that their ADD need not wait. What fails is left to Fetch.
func (k *Source) prefetch(ctx context.Context) {
	select {
	case <-k.firstApplied:
	case <-ctx.Done():
		return
	}
	for ctx.Err() == nil {
		namespace, shutDown := k.prefetchQueue.Get()
		if shutDown {
			return
		}
		if pod := k.newestUnread(namespace); pod != nil {
			began := time.Now()
			if err := k.readFor(ctx, pod); err != nil {
				k.log.Debug("cannot read the policies of pending pods", "namespace", namespace, "error", err)
			}
			sleep(ctx, min(max(4*time.Since(began), minPrefetchPause), maxPrefetchPause))
		}
		k.prefetchQueue.Done(namespace)
	}
}

// newestUnread returns the pending pod whose reads will serve all others of its namespace, or nil.
func (k *Source) newestUnread(namespace string) (newest *localPod) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for key, pod := range k.localPods {
		if key.Namespace == namespace && pod.wantsPrefetch() && (newest == nil || pod.seen > newest.seen) {
			newest = pod
		}
	}
	return newest
}

// readFor returns once the stores have all that the pod needs.
func (k *Source) readFor(ctx context.Context, pod *localPod) error {
	k.mu.Lock()
	unread := slices.Clone(pod.unread)
	k.mu.Unlock()
	var reads errgroup.Group
	for _, sc := range unread {
		reads.Go(func() error {
			if err := k.awaitRead(ctx, pod, sc); err != nil {
				return fmt.Errorf("read %s: %w", sc, err)
			}
			return nil
		})
	}
	return reads.Wait()
}

func (k *Source) awaitRead(ctx context.Context, pod *localPod, sc scope) error {
	for {
		r := k.joinRead(ctx, pod, sc)
		if r == nil {
			return nil
		}
		select {
		case <-r.done:
		case <-ctx.Done():
			return ctx.Err()
		}
		if r.number > pod.seen {
			return r.err
		}
	}
}

// joinRead returns the scope's read, which it starts if none is under way, or nil if the pod needs none.
func (k *Source) joinRead(ctx context.Context, pod *localPod, sc scope) *read {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !slices.Contains(pod.unread, sc) {
		return nil
	}
	if k.reads[sc] == nil {
		k.readsStarted++
		k.reads[sc] = &read{number: k.readsStarted, done: make(chan struct{})}
		// Other pods may wait for the read after this one has given up.
		go k.runRead(context.WithoutCancel(ctx), k.reads[sc], sc)
	}
	return k.reads[sc]
}

func (k *Source) runRead(ctx context.Context, r *read, sc scope) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	r.err = k.stores[sc.kind].read(ctx, sc)
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.reads, sc)
	close(r.done)
	for _, pod := range k.localPods {
		if r.err == nil && r.number > pod.seen {
			pod.unread = slices.DeleteFunc(pod.unread, func(unread scope) bool { return unread == sc })
		}
	}
}
