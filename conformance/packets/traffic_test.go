package packets

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
)

// Traffic runs in the background while a test disturbs a node. Nothing sends a
// datagram twice, so one lost packet fails the test, however slow the machine.
type traffic struct {
	ctx      context.Context
	cancel   context.CancelCauseFunc
	wg       sync.WaitGroup
	rounds   []*atomic.Uint64
	epilogue []func()
}

// pause leaves the CPU to the daemon. Packets slow down far more than waits do, hence the square.
var pause = lab.Scale(lab.Scale(2 * time.Millisecond))

var errStopped = errors.New("stopped")

// startTraffic keeps connections busy from one host to another, and opens new ones all the time.
func (s *site) startTraffic(from, to *lab.Host) *traffic {
	s.t.Helper()
	tr := &traffic{}
	tr.ctx, tr.cancel = context.WithCancelCause(context.Background())
	s.t.Cleanup(func() { tr.cancel(errStopped); tr.wg.Wait() })
	tr.keepBusy(s.hold(from, to))

	var probes []lab.Probe
	for _, addr := range to.Addrs {
		for _, port := range open {
			lab.Serve(s.t, to, port)
			probes = append(probes, lab.Probe{From: from, To: addr, Port: port})
		}
	}
	// Slower, since each of these leaves a flow behind.
	repeat(tr, probes, 10*pause, func(p lab.Probe) error {
		if r := p.Run(); r.Outcome != lab.Allowed {
			return fmt.Errorf("a new connection %s from port %d was %s: %w", p, r.SourcePort, r.Outcome, r.Err)
		}
		return nil
	})
	return tr
}

func (tr *traffic) keepBusy(held conns) { repeat(tr, held, pause, conn.exchange) }

// forbid has a host send to another's closedPort all the time, by way of each address given.
func (tr *traffic) forbid(t *testing.T, from, to *lab.Host, via ...netip.AddrPort) {
	t.Helper()
	sender := newPuppet(t, from)
	for _, addr := range to.Addrs {
		via = append(via, netip.AddrPortFrom(addr, closedPort))
	}
	var sent atomic.Uint32
	witness := tap(t, to, "eth0")
	must(t, witness.KeepOnlyPort(closedPort))
	repeat(tr, via, pause, func(dst netip.AddrPort) error {
		src := at(from, lab.FamilyOf(dst.Addr()), freshPort())
		sent.Add(2)
		return sender.send(wire.UDP(src, dst, "forbidden"), wire.TCP(src, dst, "S", 1, 0, ""))
	})
	tr.epilogue = append(tr.epilogue, func() {
		leaked := witness.Count(wire.Calling(closedPort))
		if t.Logf("%d of %d forbidden packets from %s reached %s", leaked, sent.Load(), from.Name, to.Name); leaked > 0 {
			t.Fail()
		}
	})
}

// repeat calls f for one item after another, until the traffic stops or f fails.
func repeat[T any](tr *traffic, items []T, pause time.Duration, f func(T) error) {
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

// flow returns once every kind of traffic has made a whole round since it was called.
func (tr *traffic) flow(t *testing.T) {
	t.Helper()
	for _, rounds := range tr.rounds {
		for goal := rounds.Load() + 2; rounds.Load() < goal; time.Sleep(5 * time.Millisecond) {
			if err := context.Cause(tr.ctx); err != nil {
				t.Fatalf("allowed traffic was lost: %v", err)
			}
		}
	}
}

// stop checks that nothing allowed was lost and nothing forbidden arrived.
func (tr *traffic) stop(t *testing.T) {
	t.Helper()
	tr.flow(t)
	tr.cancel(errStopped)
	tr.wg.Wait()
	for _, check := range tr.epilogue {
		check()
	}
}
