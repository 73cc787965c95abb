//go:build !guest

package datapath

import (
	"net/netip"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/internal/must"
)

// TCP's other flags, and the directions for send.
const (
	fin, rst, ack = 0x01, 0x04, 0x10
	out, in       = true, false
)

func friendly(t *testing.T, d *Datapath, ifindex int, port uint16) conversation {
	return conversation{
		t: t, d: d, ifindex: ifindex, protocol: unix.IPPROTO_TCP, seq: 1000,
		local: netip.AddrPortFrom(podAddr, port), remote: netip.AddrPortFrom(foeAddr, 443),
	}
}

// connect opens a connection from the pod, whose answers only the flow lets in.
func (c conversation) connect() {
	c.t.Helper()
	if !c.send(out, syn) || !c.send(in, syn|ack) || !c.send(out, ack) {
		c.t.Fatalf("the handshake of %v failed", c.tuple())
	}
}

func (c conversation) want(stage Stage, answered bool) {
	c.t.Helper()
	var found []Flow
	must.NoError(c.t, c.d.Flows(func(f Flow) {
		if f.Tuple == c.tuple() {
			found = append(found, f)
		}
	}))
	if len(found) != 1 || found[0].Stage != stage || found[0].Answered != answered {
		c.t.Fatalf("flows %+v, want one that is %s, answered %v", found, stage, answered)
	}
}

func TestAConnectionHoldsQuotaOnlyWhileItIsOpen(t *testing.T) {
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	c := friendly(t, d, ifindex, 40000)
	outOfWindow := c
	outOfWindow.seq += 1 << 30
	for i, step := range []struct {
		from     conversation
		fromPod  bool
		flags    byte
		stage    Stage
		answered bool
	}{
		{c, out, syn, Handshake, false},
		{c, in, syn | ack, Handshake, false},
		{c, out, ack, Established, true},
		{outOfWindow, in, rst, Established, true},
		{outOfWindow, in, fin | ack, Established, true},
		{c, in, rst, Reset, false},
		{c, out, ack, Reset, false}, // the pod did not believe it
		{c, in, ack, Established, true},
		{c, out, fin | ack, HalfClosed, true},
		{c, in, fin | ack, Closed, false},
		{c, out, ack, Closed, false},
		{c, out, syn, Handshake, false},
	} {
		if !step.from.send(step.fromPod, step.flags) {
			t.Fatalf("step %d was dropped", i)
		}
		c.want(step.stage, step.answered)
		if want := int64(bit[uint8](step.answered)); d.state.Flows != want {
			t.Fatalf("after step %d the total is %d, want %d", i, d.state.Flows, want)
		}
	}
}

func TestLargerMapsKeepFlowsAndPolicyEvenIfTheDaemonDiedHalfWay(t *testing.T) {
	config, ifindex := testConfig(t), mustVeths(t, 1)[0]
	d := mustOpen(t, config)
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	const count = 100
	for port := range uint16(count) {
		friendly(t, d, ifindex, 40000+port).connect()
	}
	friendly(t, d, ifindex, 50000).send(out, syn)

	// As a daemon leaves it that is killed before it has copied a single flow.
	empty, err := ebpf.NewMap(&ebpf.MapSpec{
		Type: ebpf.Hash, Flags: unix.BPF_F_NO_PREALLOC, MaxEntries: 2 * config.MaxFlows,
		KeySize: d.flows[bpfMapAnswered].KeySize(), ValueSize: d.flows[bpfMapAnswered].ValueSize(),
	})
	must.NoError(t, err)
	defer empty.Close()
	must.NoError(t, d.maps[bpfMapAnswered].Put(former, d.flows[bpfMapAnswered]))
	must.NoError(t, d.maps[bpfMapAnswered].Put(current, empty))
	if !friendly(t, d, ifindex, 40000).send(in, ack) {
		t.Error("a flow in the former table was not found")
	}
	d.Close()

	config.MaxFlows, config.MaxPendingFlows, config.MaxAddresses, config.MaxRows = 1<<14, 1<<14, 1<<14, 1<<16
	d = mustOpen(t, config)
	wantTables(t, d, admitting(ifindex, 0))
	for port := range uint16(count) {
		if !friendly(t, d, ifindex, 40000+port).send(in, ack) {
			t.Fatalf("connection %d was lost", port)
		}
	}
	if !friendly(t, d, ifindex, 50000).send(in, syn|ack) || friendly(t, d, ifindex, 50001).send(in, syn|ack) {
		t.Error("an answer should pass for the connection that was opening, and for no other")
	}
	infos, err := d.Maps()
	must.NoError(t, err)
	for _, info := range infos {
		if info.Capacity < 1<<13 || info.Name == bpfMapAnswered && (info.Capacity != 1<<14 || info.Entries != count) {
			t.Errorf("%+v", info)
		}
	}
}

func TestANewOwnerKeepsTheConnectionThatItOpenedBeforeItWasKnown(t *testing.T) {
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	before := admitting(ifindex, 0)
	endpoint := before.Endpoints[ifindex]
	endpoint.RuleSets[1] = 1001 // has no rows, so it denies all egress
	before.Endpoints[ifindex] = endpoint
	must.NoError(t, d.Apply(before))
	c := friendly(t, d, ifindex, 80)
	c.remote = netip.AddrPortFrom(friendAddr, 40000)
	if !c.send(in, syn) || !c.send(out, syn|ack) || !c.send(in, ack) {
		t.Fatal("the handshake failed")
	}

	change := tables.New()
	change.Addresses[friendAddr] = tables.Binding{Identity: before.Addresses[friendAddr].Identity, Owner: 400}
	must.NoError(t, d.Apply(change))
	if c.send(out, ack) {
		t.Error("the new owner was sent what may be the old one's data")
	}
	if !c.send(in, ack) || !c.send(out, ack) {
		t.Error("the new owner's own connection died")
	}
}

func TestAFlowThatWasLetInForItsSenderCarriesNoOthersSegments(t *testing.T) {
	ifindex := mustVeths(t, 1)[0]
	routed := admitting(ifindex, 0)
	endpoint := routed.Endpoints[ifindex]
	endpoint.Bridge = [6]byte{}
	routed.Endpoints[ifindex] = endpoint
	for _, config := range []Config{testConfig(t), withDirectTable(t)} {
		d := mustOpen(t, config)
		must.NoError(t, d.Apply(routed))
		for i, sender := range []string{"the node", "the pod itself"} {
			other := friendly(t, d, ifindex, uint16(80+i))
			c := other
			c.fromNode, c.hairpin = i == 0, i == 1
			if !c.send(in, syn) || !c.send(out, syn|ack) || !c.send(in, ack) {
				t.Fatalf("the handshake of %s failed", sender)
			}
			for _, flags := range []byte{ack, fin | ack, rst} {
				if other.send(in, flags) {
					t.Errorf("%d direct entries: another sender's flags %#x passed on a flow of %s", config.DirectEntries, flags, sender)
				}
			}
			if !c.send(in, ack) || !c.send(out, ack) {
				t.Errorf("%d direct entries: the connection of %s died", config.DirectEntries, sender)
			}
			c.want(Established, true)
		}
	}
}

func TestAnotherSenderOnTheNodesDatagramFlowGetsNoneOfItsAnswers(t *testing.T) {
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	isolated := admitting(ifindex, 0)
	endpoint := isolated.Endpoints[ifindex]
	endpoint.RuleSets[1] = endpoint.RuleSets[0]
	isolated.Endpoints[ifindex] = endpoint
	must.NoError(t, d.Apply(isolated))
	other := friendly(t, d, ifindex, 80)
	other.protocol = unix.IPPROTO_UDP
	node := other
	node.fromNode = true
	for range 2 {
		if !node.send(in, 0) || !node.send(out, 0) {
			t.Fatal("the node's datagram or its answer died")
		}
		if other.send(in, 0) || other.send(out, 0) {
			t.Fatal("the other sender's datagram or an answer to it passed")
		}
	}
}

// ipvlan hands a pod's packets to the node's own output path, without an incoming interface.
func TestByAddressOnlyTheNodePassesForTheNode(t *testing.T) {
	config, ifindex := testConfig(t), mustVeths(t, 1)[0]
	config.VerdictHook = XtBPF
	d, want := mustOpen(t, config), admitting(ifindex, 0)
	isolated := [2]tables.RuleSet{want.Endpoints[ifindex].RuleSets[0], want.Endpoints[ifindex].RuleSets[0]}
	sender, receiver, node := foeAddr, netip.MustParseAddr("10.0.0.4"), netip.MustParseAddr("10.0.0.254")
	for i, addr := range []netip.Addr{sender, receiver} {
		index, owner := tables.FirstVirtualIndex+i, tables.Owner(100+4*i)
		want.Endpoints[index] = tables.Endpoint{RuleSets: isolated, Owner: owner, Pod: index, ByAddress: true}
		want.Locals[addr] = tables.Local{Owner: owner, Ifindex: index}
	}
	e := want.Endpoints[tables.FirstVirtualIndex]
	e.RuleSets[1] = want.Endpoints[ifindex].RuleSets[1]
	want.Endpoints[tables.FirstVirtualIndex] = e
	must.NoError(t, d.Apply(want))
	d.SetByAddress(true)
	must.NoError(t, d.LoadByAddress())
	d.Close()
	d = mustOpen(t, config) // the next daemon must enforce them from its start
	t.Cleanup(func() { must.NoError(t, d.verdict.detach()) })

	c := conversation{t: t, protocol: unix.IPPROTO_UDP}
	for i, step := range []struct {
		program  string
		incoming int
		from, to netip.Addr
		want     bool
	}{
		{bpfProgLatchMatchNew, 0, sender, node, true},
		{bpfProgLatchMatchNew, 0, receiver, node, false},
		{bpfProgLatchMatchNew, 0, sender, receiver, false},
		{bpfProgLatchToPod, 0, sender, podAddr, false},
		{bpfProgLatchToPod, 0, node, podAddr, true},
		{bpfProgLatchMatchNew, 0, node, receiver, true},
		{bpfProgLatchMatchNew, elsewhere, node, receiver, false},
	} {
		frame := c.frame(netip.AddrPortFrom(step.from, 40000), netip.AddrPortFrom(step.to, 80), 0)
		if passed := passes(t, d, step.program, ifindex, step.incoming, frame); passed != step.want {
			t.Errorf("step %d: from %s to %s passed: %v, want %v", i, step.from, step.to, passed, step.want)
		}
	}
}

func TestACutConnectionDoesNotHoldItsQuotaForDays(t *testing.T) {
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	good := admitting(ifindex, 0)
	must.NoError(t, d.Apply(good))
	c := friendly(t, d, ifindex, 40000)
	c.connect()
	endpoint := good.Endpoints[ifindex]
	endpoint.RuleSets[1] = 1001
	must.NoError(t, d.Apply(tables.Tables{Endpoints: map[int]tables.Endpoint{ifindex: endpoint}}))
	if c.send(in, ack) {
		t.Fatal("the connection was not cut")
	}
	d.state.Timeouts[HalfClosed], d.config.Timeouts[HalfClosed] = 0, 0
	time.Sleep(50 * time.Millisecond) // some jiffies
	must.NoError(t, d.Sweep())
	if d.state.Flows != 0 {
		t.Error("the flow outlived the half-closed timeout")
	}
}
