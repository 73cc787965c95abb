//go:build !guest

package datapath

import (
	"context"
	"encoding/binary"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// The daemon sends answers on from the node, which every pod admits.
func TestAReleasedAnswerPassesOnlyOnItsFlow(t *testing.T) {
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	lookup := func(port uint16) conversation {
		return conversation{t: t, d: d, ifindex: ifindex, protocol: unix.IPPROTO_UDP, local: netip.AddrPortFrom(podAddr, port), remote: netip.AddrPortFrom(foeAddr, 53)}
	}
	answerPasses := func(c conversation, mark uint32) bool {
		const contextSize, markAt, ifindexAt = 44, 8, 40 // in struct __sk_buff
		skb := make([]byte, contextSize)
		binary.NativeEndian.PutUint32(skb[markAt:], mark)
		binary.NativeEndian.PutUint32(skb[ifindexAt:], uint32(ifindex))
		result, err := d.programs[bpfProgLatchToPod].Run(&ebpf.RunOptions{Data: c.frame(c.remote, c.local, 0), Context: skb})
		must.NoError(t, err)
		return int32(result) == int32(netlink.TC_ACT_UNSPEC)
	}
	if asked := lookup(4000); !asked.send(true, 0) || !answerPasses(asked, releasedMark) {
		t.Error("a query or its released answer was dropped")
	}
	if answerPasses(lookup(4001), releasedMark) {
		t.Error("a released answer without a flow passed for the node's own packet")
	}
	if !answerPasses(lookup(4002), 0) {
		t.Error("the node's own packet was dropped")
	}
}

func TestADaemonThatIsOutrunLetsItsLeaseGo(t *testing.T) {
	d := mustOpen(t, testConfig(t))
	tap, err := d.OpenDNSTap()
	must.NoError(t, err)
	defer tap.Close()
	queue := func() {
		must.NoError(t, unix.Sendto(tap.socket, make([]byte, 60), 0, &unix.SockaddrLinklayer{Ifindex: int(d.state.DnsIfindex)}))
	}
	for range 100 {
		queue()
	}

	// Each frame brings another, until the lease has had time to be renewed several times.
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var granted uint64
	var began time.Time
	must.NoError(t, tap.Serve(ctx, slowClassifier(func() {
		lease := atomic.LoadUint64(&d.state.DnsLease)
		switch {
		case granted == 0:
			granted, began = lease, time.Now()
			time.AfterFunc(3*dnsRenewal, func() {
				for ctx.Err() == nil && atomic.LoadUint64(&d.state.DnsLease) == granted {
					time.Sleep(10 * time.Millisecond)
				}
				cancel()
			})
		case lease != granted && time.Since(began) < 3*dnsRenewal:
			t.Fatal("the lease was renewed while answers were queued")
		}
		if time.Since(began) < 3*dnsRenewal {
			time.Sleep(time.Millisecond)
			queue()
		}
	})))
	if atomic.LoadUint64(&d.state.DnsLease) == granted {
		t.Error("the lease was not renewed once the queue was empty")
	}
}

// slowClassifier is a DNSHandler that calls a function for each frame that it reads.
type slowClassifier func()

func (f slowClassifier) Classify([]byte) (string, int) { f(); return "", 0 }
func (slowClassifier) Learn([]byte) int                { return 0 }
