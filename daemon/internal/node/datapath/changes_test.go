//go:build !guest

package datapath

import (
	"net/netip"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/internal/must"
)

// evaluatedIn returns the epoch in which policy last allowed the conversation.
func (c conversation) evaluatedIn() uint64 {
	c.t.Helper()
	command := bpfCommand{Ifindex: uint32(c.ifindex), Key: c.tuple().encode()}
	found, err := c.d.run(bpfOperationOPERATION_FIND, &command)
	if !found || err != nil {
		c.t.Fatalf("%v has no flow: %v", c.tuple(), err)
	}
	return command.Flow.Epoch
}

func TestAChangeCostsOnlyTheFlowsThatItCanAffect(t *testing.T) {
	veths := mustVeths(t, 2)
	own, neighbour := admitting(veths[0], 0), admitting(veths[1], 1)
	neighbour.Addresses, neighbour.Locals = nil, map[netip.Addr]tables.Local{podAddr.Next(): {Owner: 40, Ifindex: veths[1]}}
	binding := func(addr netip.Addr, identity tables.Identity) tables.Tables {
		return tables.Tables{Addresses: map[netip.Addr]tables.Binding{addr: {Identity: identity, Owner: 12}}}
	}
	for _, config := range []Config{testConfig(t), withDirectTable(t)} {
		d := mustOpen(t, config)
		must.NoError(t, d.Apply(own))
		c := friendly(t, d, veths[0], 40000)
		c.connect()
		for _, step := range []struct {
			name    string
			change  tables.Tables
			affects bool
		}{
			{"another pod comes", binding(netip.MustParseAddr("10.9.9.9"), 21), false},
			{"its labels change", binding(netip.MustParseAddr("10.9.9.9"), 25), false},
			{"a pod starts on this node, with policies", neighbour, false},
			{"it stops", tables.Tables{Endpoints: map[int]tables.Endpoint{veths[1]: {}}}, false},
			{"the peer's labels change", binding(foeAddr, 29), true},
			{"the pod's policies change", tables.Tables{Endpoints: admitting(veths[0], 1).Endpoints}, true},
			{"a hostPort is denied", tables.Tables{Denials: map[tables.Denial]bool{{Target: 4, Sender: 4}: true}}, true},
			{"an address overflows", tables.Tables{Nets: map[tables.NetKey]tables.PortTable{
				{RuleSet: tables.OverflowNets, Net: netip.MustParsePrefix("10.8.0.0/16")}: tables.PortTable(tables.Overflow),
			}}, true},
		} {
			want := c.evaluatedIn()
			must.NoError(t, d.Apply(step.change))
			if step.affects {
				want = d.Epoch()
			}
			if !c.send(in, ack) || !c.send(out, ack) {
				t.Fatalf("when %s, the connection dies", step.name)
			}
			if got := c.evaluatedIn(); got != want {
				t.Errorf("when %s, the flow is evaluated in epoch %d, want %d", step.name, got, want)
			}
		}

		must.NoError(t, d.Apply(tables.Tables{Locals: map[netip.Addr]tables.Local{podAddr: {Owner: 44, Ifindex: veths[1]}}}))
		if c.send(out, ack) {
			t.Error("the pod still sends from an address that another has taken")
		}
	}
}

func TestAChangeOfThePeerCutsItsFlowInBothFamilies(t *testing.T) {
	d, ifindex := mustOpen(t, withDirectTable(t)), mustVeths(t, 1)[0]
	for _, pair := range [][2]string{{"10.1.0.2", "10.2.3.4"}, {"fd00:1::2", "fd00:2:3:4:5:6:7:8"}} {
		local, peer := netip.MustParseAddr(pair[0]), netip.MustParseAddr(pair[1])
		change := admitting(ifindex, 0)
		change.Locals[local], change.Addresses[peer] = change.Locals[podAddr], change.Addresses[friendAddr]
		must.NoError(t, d.Apply(change))
		c := friendly(t, d, ifindex, 80)
		c.local, c.remote = netip.AddrPortFrom(local, 80), netip.AddrPortFrom(peer, 40000)
		if !c.send(in, syn) || !c.send(out, syn|ack) || !c.send(in, ack) {
			t.Fatalf("%s cannot connect", peer)
		}
		relabelled := tables.Binding{Identity: change.Addresses[foeAddr].Identity, Owner: change.Addresses[peer].Owner}
		must.NoError(t, d.Apply(tables.Tables{Addresses: map[netip.Addr]tables.Binding{peer: relabelled}}))
		if c.send(out, ack) || c.send(in, ack) {
			t.Errorf("%s has lost its label and kept its connection", peer)
		}
	}
}

func TestAFlowIsEvaluatedAfterADaemonThatLeftNoMarks(t *testing.T) {
	config, ifindex := withDirectTable(t), mustVeths(t, 1)[0]
	d := mustOpen(t, config)
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	friendly(t, d, ifindex, 40000).connect()
	marks, denying := *d.changes, admitting(ifindex, 0).Endpoints[ifindex]
	denying.RuleSets[1] = 1001 // has no rows
	must.NoError(t, d.Apply(tables.Tables{Endpoints: map[int]tables.Endpoint{ifindex: denying}}))
	*d.changes = marks
	d.Close()

	if friendly(t, mustOpen(t, config), ifindex, 40000).send(out, ack) {
		t.Error("a forbidden connection goes on")
	}
}
