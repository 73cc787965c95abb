package packets

import (
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// traffic is the lab's, and forbidden packets that a tap would see.
type traffic struct {
	*lab.Traffic
	epilogue []func()
}

// startTraffic keeps connections busy from one host to another, and opens new ones all the time.
func (s *site) startTraffic(from, to *lab.Host) *traffic {
	s.t.Helper()
	tr := &traffic{Traffic: lab.NewTraffic(s.t)}
	tr.keepBusy(s.hold(from, to))
	tr.Allow(s.t, from, to, open...)
	return tr
}

func (tr *traffic) keepBusy(held lab.Pairs) {
	lab.Repeat(tr.Traffic, held, lab.Pause(), lab.Pair.Exchange)
}

// forbid has a host send to another's closedPort all the time, by way of each address given.
func (tr *traffic) forbid(t *testing.T, from, to *lab.Host, via ...netip.AddrPort) {
	t.Helper()
	sender := newPuppet(t, from)
	for _, addr := range to.Addrs {
		via = append(via, netip.AddrPortFrom(addr, closedPort))
	}
	var sent atomic.Uint32
	witness := tap(t, to, "eth0")
	must.NoError(t, witness.KeepOnlyPort(closedPort))
	lab.Repeat(tr.Traffic, via, lab.Pause(), func(dst netip.AddrPort) error {
		src := at(from, lab.FamilyOf(dst.Addr()), freshPort())
		sent.Add(2)
		return sender.send(wire.UDP(src, dst, "forbidden"), wire.TCP(src, dst, "S", 1, 0, ""))
	})
	tr.epilogue = append(tr.epilogue, func() {
		leaked := witness.Count(wire.Calling(closedPort))
		t.Logf("%d of %d forbidden packets from %s reached %s", leaked, sent.Load(), from.Name, to.Name)
		if leaked > 0 {
			t.Fail()
		}
	})
}

// stop checks that nothing allowed was lost and nothing forbidden arrived.
func (tr *traffic) stop(t *testing.T) {
	t.Helper()
	tr.Stop(t)
	for _, check := range tr.epilogue {
		check()
	}
}
