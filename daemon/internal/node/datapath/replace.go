package datapath

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Read returns the tables that are in force, less what ReadNames returns.
func (d *Datapath) Read() (tables.Tables, error) {
	t, _, err := d.read()
	return t, err
}

// Endpoints returns just that part of the tables.
func (d *Datapath) Endpoints() (map[int]tables.Endpoint, error) {
	endpoints, epoch := map[int]tables.Endpoint{}, d.Epoch()
	err := each(d.maps[bpfMapEndpoints], func(ifindex *uint32, e *bpfEndpoint) { endpoints[int(*ifindex)] = e.at(epoch) })
	if err != nil {
		return nil, fmt.Errorf("read the endpoints: %w", err)
	}
	return endpoints, nil
}

// staged lists the entries that wait for the next epoch.
type staged struct {
	addresses []netip.Addr
	endpoints []int
}

func (d *Datapath) read() (tables.Tables, staged, error) {
	t, epoch := tables.New(), d.Epoch()
	var s staged
	err := errors.Join(
		readInto(t.Ports, d.maps[bpfMapPorts], (*bpfPortKey).decode, (*bpfRow).decode),
		readInto(t.Peers, d.maps[bpfMapPeers], (*bpfPeerKey).decode, decodePortTable),
		readInto(t.Nets, d.maps[bpfMapNets], (*bpfNetKey).decode, decodePortTable),
		readInto(t.Locals, d.maps[bpfMapLocals], (*bpfAddr).decode, (*bpfLocal).decode),
		readInto(t.HostPorts, d.maps[bpfMapHostPorts], (*bpfHostPort).decode, func(t *uint64) tables.Target { return tables.Target(*t) }),
		readInto(t.Denials, d.maps[bpfMapDenials], (*bpfDenial).decode, func(*uint8) bool { return true }),
		each(d.maps[bpfMapAddresses], func(addr *bpfAddr, a *bpfAddress) {
			t.Addresses[addr.decode()] = a.at(epoch)
			if a.Since > epoch {
				s.addresses = append(s.addresses, addr.decode())
			}
		}),
		each(d.maps[bpfMapEndpoints], func(ifindex *uint32, e *bpfEndpoint) {
			t.Endpoints[int(*ifindex)] = e.at(epoch)
			if e.Since > epoch {
				s.endpoints = append(s.endpoints, int(*ifindex))
			}
		}),
	)
	if err != nil {
		return t, s, fmt.Errorf("read the tables: %w", err)
	}
	maps.DeleteFunc(t.Ports, isLearned)
	return t, s, nil
}

func readInto[K comparable, V, RawK, RawV any](to map[K]V, m *ebpf.Map, key func(*RawK) K, value func(*RawV) V) error {
	return each(m, func(k *RawK, v *RawV) { to[key(k)] = value(v) })
}

// Replace makes want the whole of the tables, whatever an earlier Apply or
// daemon left. It writes only what differs.
func (d *Datapath) Replace(want tables.Tables) error {
	full := d.replace(want)
	if !errors.Is(full, unix.E2BIG) {
		return full
	}
	// New addresses are written before old ones go, so a full map would stay full.
	lean, err := d.Read()
	before := len(lean.Addresses)
	maps.DeleteFunc(lean.Addresses, func(addr netip.Addr, _ tables.Binding) bool { return want.Addresses[addr] == tables.Binding{} })
	if err != nil || len(lean.Addresses) == before {
		return errors.Join(full, err)
	}
	maps.DeleteFunc(lean.Addresses, func(_ netip.Addr, b tables.Binding) bool { return b == tables.Binding{} })
	maps.Copy(lean.Nets, overflowNets(want))
	if err := d.replace(lean); err != nil {
		return err
	}
	return d.replace(want)
}

func (d *Datapath) replace(want tables.Tables) error {
	have, staged, err := d.read()
	if err != nil {
		return err
	}
	change := tables.Diff(have, want)
	// What was staged and never took effect would do so now.
	for _, addr := range staged.addresses {
		change.Addresses[addr] = want.Addresses[addr]
	}
	for _, ifindex := range staged.endpoints {
		change.Endpoints[ifindex] = want.Endpoints[ifindex]
	}
	if err := d.dropUnused(have, want); err != nil {
		return err
	}
	return d.Apply(change)
}

// dropUnused frees the rows that are neither in force nor wanted, which a
// failed change may have filled a map with.
func (d *Datapath) dropUnused(have, want tables.Tables) error {
	sets := map[tables.RuleSet]bool{tables.OverflowNets: true}
	for _, e := range have.Endpoints {
		sets[e.RuleSets[0]], sets[e.RuleSets[1]] = true, true
	}
	identities := map[tables.Identity]bool{tables.AnyPod: true, tables.Overflow: true}
	for _, b := range have.Addresses {
		identities[b.Identity] = true
	}

	unused, used := tables.New(), map[tables.PortTable]bool{}
	for key, table := range have.Peers {
		if sets[key.RuleSet] && identities[key.Identity] || want.Peers[key] != 0 {
			used[table] = true
		} else {
			unused.Peers[key] = 0
		}
	}
	for key, table := range have.Nets {
		if sets[key.RuleSet] || want.Nets[key] != 0 {
			used[table] = true
		} else {
			unused.Nets[key] = 0
		}
	}
	for key := range have.Ports {
		if _, wanted := want.Ports[key]; !wanted && !used[key.Table] {
			unused.Ports[key] = tables.Row{}
		}
	}
	for addr, binding := range have.Addresses {
		if binding == (tables.Binding{}) && want.Addresses[addr] == binding {
			unused.Addresses[addr] = binding
		}
	}

	w := writer{maps: d.maps}
	drop(&w, bpfMapAddresses, unused.Addresses, encodeAddr)
	drop(&w, bpfMapNets, unused.Nets, encodeNetKey)
	drop(&w, bpfMapPeers, unused.Peers, encodePeerKey)
	drop(&w, bpfMapPorts, unused.Ports, encodePortKey)
	return w.err
}
