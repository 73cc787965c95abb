//go:build !guest

package datapath

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/internal/must"
)

func withDirectTable(t *testing.T) Config {
	c := testConfig(t)
	c.DirectEntries, c.MaxPendingFlows = DefaultConfig().DirectEntries, 1<<17 // so large that the pod does not count as flooding
	return c
}

func directFlows(t failer, d *Datapath) map[uint32]Tuple {
	taken := map[uint32]Tuple{}
	must.NoError(t, each(d.maps[bpfMapSeats], func(index *uint32, entry *bpfDirectEntry) {
		if entry.Key.Pod != 0 {
			taken[*index] = entry.Key.decode()
		}
	}))
	return taken
}

// collidingPorts returns two local ports whose connections want the same entry.
func collidingPorts(t *testing.T, ifindex int) (first, second uint16) {
	config := withDirectTable(t)
	config.MaxPendingFlows = 256 // quick to search
	d := mustOpen(t, config)
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	// A connection that closes gives its entry up to the next.
	for port := uint16(1); port != 0; port++ {
		c := friendly(t, d, ifindex, port)
		c.connect()
		c.send(out, rst)
		must.NoError(t, each(d.flows[bpfMapOverflow], func(key *bpfFlowKey, _ *bpfFlow) { first = key.LocalPort }))
		if first != 0 {
			return first, port
		}
	}
	t.Fatal("no two ports share an entry")
	return 0, 0
}

func TestADirectEntryIsKeptWhileItsConnectionIsOpenAndGivenUpAfterwards(t *testing.T) {
	ifindex := mustVeths(t, 1)[0]
	first, second := collidingPorts(t, ifindex)
	d := mustOpen(t, withDirectTable(t))
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	a, b := friendly(t, d, ifindex, first), friendly(t, d, ifindex, second)
	wantDirect := func(want ...Tuple) {
		t.Helper()
		var got []Tuple
		for _, tuple := range directFlows(t, d) {
			got = append(got, tuple)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("the direct table holds %v, want %v", got, want)
		}
	}

	a.connect()
	b.connect()
	wantDirect(a.tuple())
	a.want(Established, true)
	b.want(Established, true)
	for _, c := range []conversation{a, b} {
		c.send(out, fin|ack)
		c.send(in, fin|ack)
	}
	b.connect()
	wantDirect(b.tuple())
	a.want(Closed, false)
	b.want(Established, true)
	if !a.send(in, fin|ack) {
		t.Error("a connection that gave up its entry lost a repeated FIN")
	}

	must.NoError(t, d.Apply(tables.Tables{Endpoints: map[int]tables.Endpoint{ifindex: {}}}))
	must.NoError(t, d.Sweep())
	wantDirect()
}

func TestAMachineWithoutFencesKeepsDirectFlowsAndAddsNone(t *testing.T) {
	config, ifindex := withDirectTable(t), mustVeths(t, 1)[0]
	config.ordering = byHardware
	d := mustOpen(t, config)
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	friendly(t, d, ifindex, 40000).connect()
	d.Close()

	config.ordering = loadsOnly
	d = mustOpen(t, config)
	before, after := friendly(t, d, ifindex, 40000), friendly(t, d, ifindex, 40001)
	after.connect()
	if !before.send(in, ack) || !after.send(in, ack) {
		t.Error("a connection died")
	}
	if got := slices.Collect(maps.Values(directFlows(t, d))); !slices.Equal(got, []Tuple{before.tuple()}) {
		t.Errorf("the direct table holds %v, want only %v", got, before.tuple())
	}
}

// Another CPU may see either of a flow's two stores without the other.
func TestAFlowsFateDoesNotDependOnTheOrderOfCutAndEpoch(t *testing.T) {
	d, ifindex := mustOpen(t, withDirectTable(t)), mustVeths(t, 1)[0]
	allowing, denying := admitting(ifindex, 0), admitting(ifindex, 0)
	e := denying.Endpoints[ifindex]
	e.RuleSets[1] = 1001
	denying.Endpoints[ifindex] = e
	must.NoError(t, d.Apply(allowing))
	c := friendly(t, d, ifindex, 40000)
	c.connect()
	index := slices.Collect(maps.Keys(directFlows(t, d)))[0]
	for _, allowed := range []bool{false, true} {
		must.NoError(t, d.Apply(map[bool]tables.Tables{true: allowing, false: denying}[allowed]))
		var old, current bpfDirectEntry
		must.NoError(t, d.maps[bpfMapSeats].Lookup(index, &old))
		c.send(in, ack)
		must.NoError(t, d.maps[bpfMapSeats].Lookup(index, &current))
		oldCut, oldEpoch := current, current
		oldCut.Flow.Cut, oldEpoch.Flow.Epoch = old.Flow.Cut, old.Flow.Epoch
		for name, seen := range map[string]bpfDirectEntry{"cut": oldCut, "epoch": oldEpoch} {
			must.NoError(t, d.maps[bpfMapSeats].Put(index, &seen))
			if passed := c.send(in, ack); passed != allowed {
				t.Errorf("with the old value of %s the packet passed: %v, want %v", name, passed, allowed)
			}
		}
	}
}

func TestAdoptionCompletesAFlowThatEnteredTheDirectTableInMidCourse(t *testing.T) {
	d, ifindex := mustOpen(t, withDirectTable(t)), mustVeths(t, 1)[0]
	learning := admitting(ifindex, 0)
	e := learning.Endpoints[ifindex]
	e.Learning = true
	learning.Endpoints[ifindex] = e
	must.NoError(t, d.Apply(learning))
	c := friendly(t, d, ifindex, 40000)
	c.protocol = unix.IPPROTO_UDP
	c.send(in, 0)
	must.NoError(t, d.Seed(c.tuple(), Query{Egress: true, Peer: foeAddr, Port: 443, Protocol: c.protocol}))
	c.want(Stream, true)
}

// Any packets and changes have the same outcome with the direct table as in the hash tables alone.
func TestTheDirectTableChangesNoVerdict(t *testing.T) {
	ifindex := mustVeths(t, 1)[0]
	first, second := collidingPorts(t, ifindex)
	without := withDirectTable(t)
	with := withDirectTable(t)
	with.ordering, without.ordering = byAtomics, loadsOnly // the other tests have this machine's
	both := []*Datapath{mustOpen(t, with), mustOpen(t, without)}
	var owner tables.Owner
	rapid.Check(t, func(t *rapid.T) {
		owner += 4 // a new pod has no flows
		change := func() {
			want := admitting(ifindex, 0)
			e := want.Endpoints[ifindex]
			const denying = 1001
			open := e.RuleSets[1]
			e.Owner, e.RuleSets = owner, rapid.SampledFrom([][2]tables.RuleSet{{open, open}, {denying, open}, {open, denying}}).Draw(t, "rules")
			want.Endpoints[ifindex], want.Locals[podAddr] = e, tables.Local{Owner: owner, Ifindex: ifindex}
			for _, d := range both {
				must.NoError(t, d.Replace(want))
			}
		}
		change()
		for range 400 {
			if rapid.IntRange(0, 15).Draw(t, "step") == 7 {
				change()
			}
			c := conversation{
				t: t, ifindex: ifindex, seq: 1000, remote: netip.AddrPortFrom(foeAddr, 443),
				protocol: rapid.SampledFrom([]uint8{unix.IPPROTO_TCP, unix.IPPROTO_TCP, unix.IPPROTO_TCP, unix.IPPROTO_UDP}).Draw(t, "protocol"),
				local: netip.AddrPortFrom(
					rapid.SampledFrom([]netip.Addr{podAddr, podAddr, podAddr, friendAddr}).Draw(t, "address"),
					rapid.SampledFrom([]uint16{first, second}).Draw(t, "port")),
			}
			fromPod := rapid.Bool().Draw(t, "from the pod")
			flags := rapid.SampledFrom([]byte{ack, syn, syn | ack, fin | ack, rst}).Draw(t, "flags")
			direct, hashed := c, c
			direct.d, hashed.d = both[0], both[1]
			if with, without := direct.send(fromPod, flags), hashed.send(fromPod, flags); with != without {
				t.Fatalf("with the direct table the packet passed: %v; without: %v", with, without)
			}
		}
		if with, without := stages(t, both[0]), stages(t, both[1]); !slices.Equal(with, without) {
			t.Fatalf("with the direct table the flows are %v; without: %v", with, without)
		}
		must.NoError(t, both[0].Sweep())
	})
}

func stages(t failer, d *Datapath) (flows []Flow) {
	must.NoError(t, d.Flows(func(f Flow) {
		flows = append(flows, Flow{Tuple: f.Tuple, Query: f.Query, Stage: f.Stage, Answered: f.Answered, Cut: f.Cut})
	}))
	slices.SortFunc(flows, func(a, b Flow) int {
		return cmp.Or(a.Tuple.Local.Compare(b.Tuple.Local), cmp.Compare(a.Tuple.Protocol, b.Tuple.Protocol), cmp.Compare(a.Stage, b.Stage))
	})
	return flows
}
