//go:build !guest

package datapath

import (
	"net/netip"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/internal/must"
)

// untagged returns a node with one routed pod, which may send anywhere. A test run
// carries no tag from one program to the next, as if a classifier had erased it.
func untagged(t *testing.T, ifindex int) *Datapath {
	config := withDirectTable(t)
	config.VerdictHook = XtBPF
	d, routed := mustOpen(t, config), admitting(ifindex, 0)
	e := routed.Endpoints[ifindex]
	e.Bridge = [6]byte{}
	routed.Endpoints[ifindex] = e
	must.NoError(t, d.Apply(routed))
	return d
}

func TestQueuedSYNsWithoutTagsOpenTheFlowsThatWereDialled(t *testing.T) {
	ifindex := mustVeths(t, 1)[0]
	d := untagged(t, ifindex)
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
		if q, _ := d.Query(c.tuple()); q.Peer != backend.Addr() || q.Port != backend.Port() || !c.send(in, syn|ack) {
			t.Errorf("%v was evaluated as %+v, or lost its answer", c.tuple(), q)
		}
	}
}

func TestAClosedSenderEntryDoesNotHideALaterTuple(t *testing.T) {
	ifindex := mustVeths(t, 1)[0]
	d := untagged(t, ifindex)
	c := friendly(t, d, ifindex, 40000)
	c.send(out, syn) // never reaches the verdict
	d.state.DirectEntries = 0
	c.remote = netip.MustParseAddrPort("10.96.0.2:80")
	c.send(out, syn)
	passes(t, d, bpfProgLatchMatchNew, ifindex, elsewhere, c.frame(c.local, netip.AddrPortFrom(foeAddr, 8080), syn))
	if !c.send(in, syn|ack) {
		t.Error("the later connection lost its answer")
	}
}

func TestWhatAPodForwardsWithoutTagsMeetsItsOwnPolicy(t *testing.T) {
	veths := mustVeths(t, 2)
	client, router := veths[0], veths[1]
	d := untagged(t, client)
	const denying = 1001
	must.NoError(t, d.Apply(tables.Tables{Endpoints: map[int]tables.Endpoint{
		router: {RuleSets: [2]tables.RuleSet{denying, denying}, Owner: 16, Pod: router, Routes: true},
	}}))
	for _, hop := range []struct {
		ifindex int
		want    bool
	}{{client, true}, {router, false}, {client, true}} {
		c := friendly(t, d, hop.ifindex, 40000)
		passed := c.send(out, syn) && passes(t, d, bpfProgLatchMatchNew, hop.ifindex, elsewhere, c.frame(c.local, c.remote, syn))
		if passed != hop.want {
			t.Errorf("from interface %d the SYN passed: %v, want %v", hop.ifindex, passed, hop.want)
		}
	}
}
