//go:build !guest

package datapath

import (
	"net/netip"
	"testing"
	"time"

	"github.com/latch-policy/latch/internal/must"
)

func TestTheKernelHoldsBackAFloodAtManyPodsByItself(t *testing.T) {
	const pods, rate, few = 20, 50, 4
	config, veths := testConfig(t), mustVeths(t, pods)
	config.EventRate = rate
	d := mustOpen(t, config)
	for _, ifindex := range veths {
		must.NoError(t, d.Apply(admitting(ifindex, 0)))
	}
	d.state.Hz *= uint32(time.Hour / time.Second) // so that the whole test is within one window
	d.state.EventWindow = must.Get(d.now())
	for _, ifindex := range veths {
		c := friendly(t, d, ifindex, 80)
		c.remote = netip.AddrPortFrom(foeAddr, 40000)
		for range rate {
			c.send(in, syn)
		}
	}
	counts := must.Get(d.Counters())
	if got, want := counts[Denied]-counts[EventsLost], uint64((nodeShare+1)*rate+pods*few); got != want {
		t.Errorf("%d denials made %d events, want %d", counts[Denied], got, want)
	}
}
