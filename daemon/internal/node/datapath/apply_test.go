package datapath

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/internal/dirlock"
	"github.com/latch-policy/latch/internal/must"
)

var (
	podAddr    = netip.MustParseAddr("10.0.0.1")
	friendAddr = netip.MustParseAddr("10.0.0.2")
	foeAddr    = netip.MustParseAddr("10.0.0.3")
)

// admitting returns tables in which the pod admits only friendAddr and may send
// anywhere. The numbers of its rule set and of both peers' identities follow
// version, and the foe has the identity that the friend had in the one before.
func admitting(ifindex int, version uint64) tables.Tables {
	const open, owner = 4, 4
	set, friend, foe := tables.RuleSet(8+version*4), tables.Identity(9+version%2*4), tables.Identity(13-version%2*4)
	row := func(action tables.Action, rank int) tables.Row {
		d := tables.Decisions{Admin: tables.NoDecision, Lower: tables.Decide(rank, action)}
		return tables.Row{Enforced: d, Audited: d}
	}
	accept, isolate := tables.PortTable(100+version*4), tables.PortTable(102+version*4)
	everywhere := netip.MustParsePrefix("0.0.0.0/0")
	t := tables.New()
	t.Ports[tables.PortKey{Table: open}] = row(tables.Accept, 1)
	t.Ports[tables.PortKey{Table: accept}] = row(tables.Accept, 1)
	t.Ports[tables.PortKey{Table: isolate}] = row(tables.Isolate, 2)
	t.Nets[tables.NetKey{RuleSet: open, Net: everywhere}] = open
	t.Nets[tables.NetKey{RuleSet: set, Net: everywhere}] = isolate
	t.Peers[tables.PeerKey{RuleSet: set, Identity: friend}] = accept
	t.Addresses[friendAddr] = tables.Binding{Identity: friend, Owner: 8}
	t.Addresses[foeAddr] = tables.Binding{Identity: foe, Owner: 12}
	t.Endpoints[ifindex] = tables.Endpoint{RuleSets: [2]tables.RuleSet{set, open}, Owner: owner, Pod: ifindex, Bridge: bridgeMAC}
	t.Locals[podAddr] = tables.Local{Owner: owner, Ifindex: ifindex}
	return t
}

func onlyFriendIsAdmitted(d *Datapath, ifindex int) error {
	for addr, want := range map[netip.Addr]bool{friendAddr: true, foeAddr: false} {
		if allowed, _, err := d.Evaluate(ifindex, Query{Peer: addr, Protocol: unix.IPPROTO_TCP, Port: 80}); err != nil || allowed != want {
			return fmt.Errorf("%s admitted: %v, want %v (%w)", addr, allowed, want, err)
		}
	}
	return nil
}

// No order of single writes gets this right: the peers swap labels as the policy swaps selectors.
func TestTrafficOnWhichTwoPoliciesAgreeSeesNoChange(t *testing.T) {
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	done := make(chan struct{})
	var evaluating sync.WaitGroup
	evaluating.Go(func() {
		for {
			if err := onlyFriendIsAdmitted(d, ifindex); err != nil {
				t.Error(err)
				return
			}
			select {
			case <-done:
				return
			default:
			}
		}
	})
	defer evaluating.Wait()
	defer close(done)
	for version := range uint64(500) {
		must.NoError(t, d.Apply(tables.Diff(admitting(ifindex, version), admitting(ifindex, version+1))))
	}
}

func TestAChangeOfManyAddressesIsStagedLikeAnyOther(t *testing.T) {
	const manyAddresses = 1 << 14
	config := testConfig(t)
	config.MaxAddresses = 2 * manyAddresses
	d, ifindex := mustOpen(t, config), mustVeths(t, 1)[0]
	full := func(version uint64) tables.Tables {
		all := admitting(ifindex, version)
		for n := range manyAddresses {
			all.Addresses[netip.AddrFrom4([4]byte{10, 9, byte(n >> 8), byte(n)})] = tables.Binding{Identity: 5, Owner: tables.Owner(4 + 4*version)}
		}
		return all
	}
	must.NoError(t, d.Apply(full(0)))
	epoch := d.Epoch()
	must.NoError(t, d.Apply(tables.New()))
	must.NoError(t, d.Replace(full(0)))
	if d.Epoch() != epoch {
		t.Error("changes of nothing raised the epoch")
	}

	// This fails once the addresses are staged.
	failing := tables.Diff(full(0), full(1))
	for n := range d.maps[bpfMapLocals].MaxEntries() {
		failing.Locals[netip.AddrFrom4([4]byte{10, 7, byte(n >> 8), byte(n)})] = tables.Local{Owner: 4, Ifindex: ifindex}
	}
	if err := d.Apply(failing); err == nil {
		t.Fatal("the map of locals did not fill up")
	}
	have, err := d.Read()
	must.NoError(t, err)
	if !maps.Equal(have.Addresses, full(0).Addresses) {
		t.Error("staged addresses are in force")
	}
	must.NoError(t, d.Replace(full(1)))
	wantTables(t, d, full(1))
}

func TestAChangeThatDoesNotFitLeavesNoTrace(t *testing.T) {
	config := testConfig(t)
	config.MaxAddresses, config.MaxRows = 16, 16
	d, ifindex := mustOpen(t, config), mustVeths(t, 1)[0]
	good := admitting(ifindex, 0)
	must.NoError(t, d.Apply(good))
	for name, overfill := range map[string]func(tables.Tables, uint8){
		"addresses": func(t tables.Tables, n uint8) {
			t.Addresses[netip.AddrFrom4([4]byte{10, 9, 0, n})] = tables.Binding{Identity: 5, Owner: 4}
		},
		"peers": func(t tables.Tables, n uint8) {
			t.Peers[tables.PeerKey{RuleSet: 400, Identity: tables.Identity(n)}] = 4
		},
	} {
		huge := admitting(ifindex, 1)
		for n := range uint8(100) {
			overfill(huge, n)
		}
		if err := d.Apply(tables.Diff(good, huge)); err == nil || !strings.Contains(err.Error(), "map "+name+" is full") {
			t.Fatalf("overfilling %s: %v", name, err)
		}
		must.NoError(t, onlyFriendIsAdmitted(d, ifindex))

		// What the failed change staged must not come into force with the next one.
		good.Addresses[netip.AddrFrom4([4]byte{10, 8, 0, uint8(len(name))})] = tables.Binding{Identity: 5, Owner: 4}
		must.NoError(t, d.Replace(good))
		must.NoError(t, onlyFriendIsAdmitted(d, ifindex))
		wantTables(t, d, good)
	}
}

func TestPinsOfAnotherDaemonOrALaterReleaseAreRefused(t *testing.T) {
	config := testConfig(t)
	var lock dirlock.Lock
	must.NoError(t, errors.Join(requireBPF(config.Dir, true), lock.Take(config.Dir, ErrLocked)))
	if _, err := Open(config, slog.Default()); !errors.Is(err, ErrLocked) {
		t.Errorf("a second daemon: %v", err)
	}
	if err := Teardown(config.Dir); !errors.Is(err, ErrLocked) {
		t.Errorf("teardown under a daemon: %v", err)
	}
	must.NoError(t, lock.Close())

	must.NoError(t, os.Mkdir(filepath.Join(config.Dir, "v2"), 0o700))
	if _, err := Open(config, slog.Default()); err == nil || !strings.Contains(err.Error(), "format v2") {
		t.Errorf("a later format: %v", err)
	}
}
