package reconcile

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Snapshot returns the latest snapshot, at once.
func (l *Loop) Snapshot() *Snapshot { return l.snapshot.Load() }

// SandboxesChanged is ready after a snapshot whose sandboxes differ from the last one's. It serves one reader.
func (l *Loop) SandboxesChanged() <-chan struct{} { return l.sandboxesChanged }

// Submit queues a change from the source, and keeps its maps. The first must hold the whole cluster.
func (l *Loop) Submit(update model.Update) { l.queue.push(event{update: &update}) }

// Restore queues the sandboxes of the last daemon. Call it before anything else.
func (l *Loop) Restore(sandboxes []*Sandbox) {
	l.queue.push(event{edit: func(e *Editor) {
		for _, s := range sandboxes {
			e.Put(s)
		}
	}})
}

// SetLocalAddrs queues the addresses at which this node receives.
func (l *Loop) SetLocalAddrs(addrs []netip.Addr) {
	l.queue.push(event{edit: func(e *Editor) { e.state.SetLocalAddrs(addrs) }})
}

// Edit has the loop call edit, and returns once the kernel has the result, or
// before Open the model. If ctx ends or the commit fails, the edit still stands.
func (l *Loop) Edit(ctx context.Context, edit func(*Editor)) error {
	return l.submitAndWait(ctx, event{edit: edit})
}

// Add is Edit for an ADD. The policies for the sandbox's pod do not wait for the minimum
// commit interval, unless that has already let its namespace make a costly commit in this interval.
func (l *Loop) Add(ctx context.Context, s *Sandbox) error {
	if _, err := l.Await(ctx, func(now *Snapshot) bool { return !slices.Contains(now.costly, s.Pod.Namespace) }); err != nil {
		return err
	}
	return l.submitAndWait(ctx, event{edit: func(e *Editor) { e.Put(s) }, adding: s.Pod.Namespace})
}

// Open is Edit, and lets the loop write to the kernel. Call it at the stage Loaded.
// A veth that is then in none of the sandboxes loses its entry there.
func (l *Loop) Open(ctx context.Context, edit func(*Editor)) error {
	return l.submitAndWait(ctx, event{edit: edit, open: true})
}

func (l *Loop) submitAndWait(ctx context.Context, e event) error {
	number := l.queue.push(e)
	s, err := l.Await(ctx, func(s *Snapshot) bool { return s.Number >= number })
	if err != nil {
		return err
	}
	return s.Err
}

// Await returns the first snapshot that it sees for which done holds. If ctx ends, it returns the latest too.
func (l *Loop) Await(ctx context.Context, done func(*Snapshot) bool) (*Snapshot, error) {
	for {
		s := l.Snapshot()
		if done(s) {
			return s, nil
		}
		select {
		case <-s.superseded:
		case <-ctx.Done():
			return s, ctx.Err()
		}
	}
}

// Sync returns a snapshot that has every change submitted before the call. It hurries none of them.
func (l *Loop) Sync(ctx context.Context) (*Snapshot, error) {
	number := l.queue.lastNumber()
	return l.Await(ctx, func(s *Snapshot) bool { return s.Complete >= number })
}

// longCommit is how long a commit may run before readers stop waiting for it.
const longCommit = 25 * time.Millisecond

// Recent is Sync for a reader who must wait neither for a long commit nor for
// the interval after one. behind is set if the snapshot lacks a change for that reason.
func (l *Loop) Recent(ctx context.Context) (s *Snapshot, behind bool) {
	number := l.queue.lastNumber()
	for {
		s = l.Snapshot()
		patience := longCommit
		if began := l.began.Load(); began != nil {
			patience -= time.Since(*began)
		}
		if s.Number >= number || patience <= 0 || ctx.Err() != nil {
			return s, s.Complete < number
		}
		select {
		case <-s.superseded:
		case <-time.After(patience):
		case <-ctx.Done():
		}
	}
}
