package podstate

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

const (
	// pendingAfter spares the API server a write for each pod that starts promptly.
	pendingAfter = 5 * time.Second
	// resendAfter is how long a condition may take to come back by the watch.
	resendAfter = 30 * time.Second
	passTimeout = 10 * time.Second
)

// Publisher keeps each pod's condition, and so its addresses on other nodes, in
// step with its state. It logs a change for the worse and records an Event.
type Publisher struct {
	reader Reader
	loop   *reconcile.Loop
	log    *slog.Logger

	mu   sync.Mutex
	pods map[model.PodID]*published
}

type condition struct {
	status model.PodStatus
	addrs  string
}

// published is what has been said of one pod. turn is its lock, which a caller can stop waiting for.
type published struct {
	turn     chan struct{}
	number   uint64          // of the latest snapshot seen
	reported model.PodStatus // the last warning, until the pod is Enforced again
	pending  time.Time       // since when
	sent     condition
	sentAt   time.Time
}

// NewPublisher returns a Publisher that has said nothing yet.
func NewPublisher(reader Reader, loop *reconcile.Loop, log *slog.Logger) *Publisher {
	return &Publisher{reader: reader, loop: loop, log: log, pods: map[model.PodID]*published{}}
}

// PublishAll brings every pod's condition up to date. A readiness gate may be waiting for it.
func (p *Publisher) PublishAll(ctx context.Context) error {
	if !p.reader.Health.HasStarted() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	s := p.loop.Snapshot()
	pods := p.reader.Pods(s)
	// Anyone can bind pods to a node, and they must not use up the time of those that run.
	slices.SortStableFunc(pods, func(a, b Pod) int { return b.countSandboxes() - a.countSandboxes() })
	var failed error
	present := map[model.PodID]bool{}
	for _, pod := range pods {
		present[pod.ID()] = true
		if err := p.publish(ctx, s, pod, false); failed == nil {
			failed = err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	latest := p.loop.Snapshot().Sandboxes
	maps.DeleteFunc(p.pods, func(id model.PodID, _ *published) bool { return !present[id] && newestOf(latest, id) == nil })
	return failed
}

func (p Pod) countSandboxes() int {
	if p.Sandbox == nil {
		return 0
	}
	return 1
}

func newestOf(all reconcile.Sandboxes, id model.PodID) (newest *reconcile.Sandbox) {
	for _, s := range all {
		if s.Pod.ID() == id && (newest == nil || s.Since.After(newest.Since)) {
			newest = s
		}
	}
	return newest
}

// Publish does the same at once for a pod whose ADD has succeeded.
func (p *Publisher) Publish(ctx context.Context, id model.PodID) error {
	s := p.loop.Snapshot()
	sandbox := newestOf(s.Sandboxes, id)
	if sandbox == nil {
		return nil
	}
	return p.publish(ctx, s, Pod{sandbox.Pod, sandbox, p.reader.Of(s, sandbox)}, true)
}

func (p *Publisher) entry(id model.PodID) *published {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pods[id] == nil {
		p.pods[id] = &published{turn: make(chan struct{}, 1)}
	}
	return p.pods[id]
}

func (p *Publisher) publish(ctx context.Context, s *reconcile.Snapshot, pod Pod, adding bool) error {
	said := p.entry(pod.ID())
	select {
	case said.turn <- struct{}{}:
		defer func() { <-said.turn }()
	case <-ctx.Done():
		return fmt.Errorf("publish the state of %s: %w", pod.Key, ctx.Err())
	}
	// A pass can be slow, and must not undo what an ADD has said since its snapshot.
	if s.Number < said.number {
		return nil
	}
	said.number = s.Number
	p.report(said, pod)
	addrs := addrsOf(s, pod)
	want := condition{pod.Status, fmt.Sprint(addrs)}
	// During ADD the model may not have the pod yet. Later, the pod's object has gone.
	deleted := !adding && !pod.Same(s.Model.Pod(pod.Key))
	if deleted || !said.needs(want, pod, addrs) {
		return nil
	}
	if err := p.reader.Source.Publish(ctx, pod.Pod, pod.Status, addrs); err != nil {
		return fmt.Errorf("publish the state of %s: %w", pod.Key, err)
	}
	said.sent, said.sentAt = want, time.Now()
	return nil
}

// addrsOf returns those addresses of a pod's newest sandbox that other nodes should know.
func addrsOf(s *reconcile.Snapshot, pod Pod) []netip.Addr {
	sandbox := newestOf(s.Sandboxes, pod.ID())
	if sandbox == nil {
		return nil
	}
	return slices.DeleteFunc(sandbox.Addrs(), func(addr netip.Addr) bool { return !slices.Contains(sandbox.Publish, addr) && !pod.claims(addr) })
}

func (p Pod) claims(addr netip.Addr) bool {
	return slices.ContainsFunc(p.Claims, func(c model.Claim) bool { return c.Addr == addr })
}

// needs reports whether the pod's condition has to be written.
func (said *published) needs(want condition, pod Pod, addrs []netip.Addr) bool {
	if want.status.State != model.Pending {
		said.pending = time.Time{}
	} else if said.pending.IsZero() {
		said.pending = time.Now()
	}
	shown := pod.Published == want.status.State
	switch {
	case want.status.State == model.Pending && (pod.Terminating || time.Since(said.pending) < pendingAfter):
		return false
	case want == said.sent:
		return !shown && time.Since(said.sentAt) > resendAfter
	case said.sent == condition{} && want.status.State == model.Enforced: // an earlier daemon may have said it
		return !shown || slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return !pod.claims(addr) })
	}
	return true
}

// report tells the operator and the pod's owner when it stops being Enforced, and when it is again.
func (p *Publisher) report(said *published, pod Pod) {
	event := model.Event{Object: model.ObjectID{Kind: model.KindPod, Key: pod.Key}, UID: pod.UID, Reason: pod.Status.State.String()}
	switch now := pod.Status; {
	case now.State == model.Pending || now == said.reported:
	case now.State != model.Enforced:
		p.log.Warn("a pod's policy is not enforced as written", "pod", pod.Key, "state", now.State, "reason", now.Reason, "cause", now.Message)
		event.Message, said.reported = now.Reason+": "+now.Message, now
		p.reader.Source.Record(event)
	case said.reported != model.PodStatus{}:
		p.log.Info("a pod's policy is enforced as written again", "pod", pod.Key)
		event.Normal, event.Message, said.reported = true, "Its network policy is enforced as written again", model.PodStatus{}
		p.reader.Source.Record(event)
	}
}
