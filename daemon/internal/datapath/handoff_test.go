//go:build !guest

package datapath

import (
	"net/netip"
	"testing"
)

// A test run carries no tag from one program to the next, as if a classifier had erased it.
func TestQueuedSYNsWithoutTagsOpenTheFlowsThatWereDialled(t *testing.T) {
	config, ifindex := withSeats(t), mustVeths(t, 1)[0]
	config.VerdictHook = XtBPF
	d := mustOpen(t, config)
	routed := admitting(ifindex, 0)
	e := routed.Endpoints[ifindex]
	e.Bridge = [6]byte{}
	routed.Endpoints[ifindex] = e
	must(t, d.Apply(routed))
	dial := func(port uint16, service string) conversation {
		c := friendly(t, d, ifindex, port)
		c.remote = netip.MustParseAddrPort(service)
		if !c.send(out, syn) {
			t.Fatalf("from_pod dropped the SYN of %v", c.tuple())
		}
		return c
	}

	// These two never reach the verdict, and their ports are used again.
	dial(40000, "10.96.0.1:80")
	dial(40001, "10.96.0.1:80")
	queued := []conversation{dial(40000, "10.96.0.2:80"), dial(40001, "10.96.0.3:80"), dial(40002, "10.96.0.4:80")}
	backend := netip.AddrPortFrom(foeAddr, 8080)
	for _, c := range queued {
		if !passes(t, d, bpfProgLatchMatchNew, ifindex, elsewhere, c.frame(c.local, backend, syn)) {
			t.Fatalf("the verdict dropped the SYN of %v", c.tuple())
		}
		if q, _ := d.Question(c.tuple()); q.Peer != backend.Addr() || q.Port != backend.Port() || !c.send(in, syn|ack) {
			t.Errorf("%v was judged as %+v, or lost its answer", c.tuple(), q)
		}
	}
}
