package lab

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/latch-policy/latch/internal/must"
)

// Traffic runs in the background while a test disturbs a node. Nothing sends a
// datagram twice, so one lost packet fails the test, however slow the machine.
type Traffic struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	wg     sync.WaitGroup
	rounds []*atomic.Uint64
}

// Pause leaves the CPU to the daemon. Packets slow down far more than waits do, hence the square.
func Pause() time.Duration { return must.Scale(must.Scale(2 * time.Millisecond)) }

var errStopped = errors.New("stopped")

// NewTraffic returns traffic of no kind yet, which ends with t.
func NewTraffic(t T) *Traffic {
	tr := &Traffic{}
	tr.ctx, tr.cancel = context.WithCancelCause(context.Background())
	t.Cleanup(func() { tr.cancel(errStopped); tr.wg.Wait() })
	return tr
}

// Repeat calls f for one item after another, until the traffic stops or f fails.
func Repeat[Item any](tr *Traffic, items []Item, pause time.Duration, f func(Item) error) {
	rounds := new(atomic.Uint64)
	tr.rounds = append(tr.rounds, rounds)
	tr.wg.Go(func() {
		for tr.ctx.Err() == nil {
			for _, item := range items {
				if err := f(item); err != nil {
					tr.cancel(err)
					return
				}
				time.Sleep(pause)
			}
			rounds.Add(1)
		}
	})
}

// KeepBusy sends on held connections all the time.
func (tr *Traffic) KeepBusy(held ...*Conn) { Repeat(tr, held, Pause(), (*Conn).Alive) }

// Allow opens new connections all the time, and wants each answered.
func (tr *Traffic) Allow(t T, from, to Peer, ports ...Port) {
	t.Helper()
	tr.AllowVia(t, Allow(from, to, ports...))
}

// AllowVia is Allow for an expectation, which may dial other addresses than the server's.
func (tr *Traffic) AllowVia(t T, allowed Expectation) {
	t.Helper()
	probes, err := allowed.prepare()
	must.NoError(t, err)
	// Slowly, since each of these leaves a flow behind.
	Repeat(tr, probes, 10*Pause(), func(p Probe) error {
		if r := p.Run(); r.Outcome != Allowed {
			return fmt.Errorf("a new connection %s from port %d was %s: %w", p, r.SourcePort, r.Outcome, r.Err)
		}
		return nil
	})
}

// forbiddenSource spares the fresh ports, which Forbid would soon use up.
const forbiddenSource = 11999

// Forbid sends datagrams to a UDP port all the time, and wants none to arrive.
func (tr *Traffic) Forbid(t T, from, to Peer, port Port) {
	t.Helper()
	tr.ForbidVia(t, Deny(from, to, port))
}

// ForbidVia is Forbid for an expectation of one UDP port. Nothing may masquerade the sender.
func (tr *Traffic) ForbidVia(t T, denied Expectation) {
	t.Helper()
	from, to := denied.From, denied.To
	server := Serve(t, to, denied.Ports[0])
	probes, err := denied.prepare()
	must.NoError(t, err)
	seen := len(server.Sources())
	Repeat(tr, probes, Pause(), func(p Probe) error {
		p.Wait, p.SourcePort = time.Nanosecond, forbiddenSource
		if r := p.Run(); r.Outcome != Dropped {
			return fmt.Errorf("a forbidden datagram %s was %s: %w", p, r.Outcome, r.Err)
		}
		sources := server.Sources()
		for _, source := range sources[seen:] {
			if slices.Contains(from.Addrs, source.Addr()) {
				return fmt.Errorf("a forbidden datagram from %s reached %s", from.Name, to.Name)
			}
		}
		seen = len(sources)
		return nil
	})
}

// Flow returns once every kind of traffic has made a whole round since it was called.
func (tr *Traffic) Flow(t T) {
	t.Helper()
	for _, rounds := range tr.rounds {
		for goal := rounds.Load() + 2; rounds.Load() < goal; time.Sleep(5 * time.Millisecond) {
			if err := context.Cause(tr.ctx); err != nil {
				t.Fatalf("the background traffic failed: %v", err)
			}
		}
	}
}

// Stop ends the traffic, after a last round.
func (tr *Traffic) Stop(t T) {
	t.Helper()
	tr.Flow(t)
	tr.cancel(errStopped)
	tr.wg.Wait()
}
