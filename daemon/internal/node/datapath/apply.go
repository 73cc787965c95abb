package datapath

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Apply makes a change take effect at one instant. It writes what is new beside
// what is old, raises the epoch, and then collects. If it fails or the process
// dies, either all of the change is in force or none; call Replace next.
// Names are left to ApplyNames.
func (d *Datapath) Apply(change tables.Tables) error {
	if change.Len() == 0 {
		return nil
	}
	d.accounts.Lock()
	defer d.accounts.Unlock()
	w := writer{maps: d.maps, epoch: d.Epoch()}
	put(&w, bpfMapPorts, change.Ports, encodePortKey, encodeRow)
	put(&w, bpfMapPeers, change.Peers, encodePeerKey, encodePortTable)
	put(&w, bpfMapNets, change.Nets, encodeNetKey, encodePortTable)
	put(&w, bpfMapDenials, change.Denials, encodeDenial, bit[uint8])
	put(&w, bpfMapHostPorts, change.HostPorts, encodeHostPort, func(t tables.Target) uint64 { return uint64(t) })
	w.stageAddresses(change)
	w.markEndpoints(d.changes, change)
	for ifindex, endpoint := range change.Endpoints {
		w.stageEndpoint(uint32(ifindex), endpoint)
	}
	put(&w, bpfMapLocals, change.Locals, encodeAddr, encodeLocal)
	if w.err != nil {
		return w.err
	}

	d.changes.markPeers(change, w.epoch+1)
	atomic.StoreUint64(&d.state.Epoch, w.epoch+1)

	drop(&w, bpfMapLocals, change.Locals, encodeAddr)
	drop(&w, bpfMapEndpoints, change.Endpoints, func(ifindex int) uint32 { return uint32(ifindex) })
	drop(&w, bpfMapAddresses, change.Addresses, encodeAddr)
	drop(&w, bpfMapHostPorts, change.HostPorts, encodeHostPort)
	drop(&w, bpfMapDenials, change.Denials, encodeDenial)
	drop(&w, bpfMapNets, change.Nets, encodeNetKey)
	drop(&w, bpfMapPeers, change.Peers, encodePeerKey)
	drop(&w, bpfMapPorts, change.Ports, encodePortKey)
	return w.err
}

// Vacate makes room for a change's new addresses, by letting its old ones go ahead of it.
func (d *Datapath) Vacate(change tables.Tables) error {
	gone := maps.Clone(change.Addresses)
	maps.DeleteFunc(gone, func(_ netip.Addr, b tables.Binding) bool { return b != tables.Binding{} })
	return d.Apply(tables.Tables{Addresses: gone, Nets: overflowNets(change)})
}

// overflowNets returns the rows that must be there before an address that is still in use may go.
func overflowNets(t tables.Tables) map[tables.NetKey]tables.PortTable {
	nets := maps.Clone(t.Nets)
	maps.DeleteFunc(nets, func(key tables.NetKey, value tables.PortTable) bool {
		return key.RuleSet != tables.OverflowNets || value == 0
	})
	return nets
}

// writer keeps its first error, and does nothing after it.
type writer struct {
	maps  map[string]*ebpf.Map
	epoch uint64 // in force
	err   error
}

func (w *writer) check(name string, err error) {
	switch {
	case errors.Is(err, unix.E2BIG) || errors.Is(err, unix.ENOSPC):
		w.err = fmt.Errorf("map %s is full at %d entries: %w", name, w.maps[name].MaxEntries(), err)
	case err != nil && !errors.Is(err, ebpf.ErrKeyNotExist):
		w.err = fmt.Errorf("write map %s: %w", name, err)
	}
}

// lookup reports whether a map has a key.
func lookup[K, V any](w *writer, name string, key K, value *V) bool {
	if w.err != nil {
		return false
	}
	err := w.maps[name].Lookup(&key, value)
	w.check(name, err)
	return err == nil
}

// batch saves a system call for each entry. Where a kernel or a kind of map
// lacks batches, or one fails, it starts again entry by entry.
type batch[K, V any] struct {
	w      *writer
	name   string
	keys   []K
	values []V // none for deletions
}

const smallestBatch, largestBatch = 8, 1024

func (b *batch[K, V]) add(key K, value ...V) {
	b.keys, b.values = append(b.keys, key), append(b.values, value...)
	if len(b.keys) == largestBatch {
		b.flush()
	}
}

func (b *batch[K, V]) flush() {
	m, deletes, done := b.w.maps[b.name], len(b.values) == 0, false
	if b.w.err == nil && len(b.keys) >= smallestBatch {
		var err error
		if deletes {
			_, err = m.BatchDelete(b.keys, nil)
		} else {
			_, err = m.BatchUpdate(b.keys, b.values, nil)
		}
		done = err == nil
	}
	for i := 0; !done && b.w.err == nil && i < len(b.keys); i++ {
		if deletes {
			b.w.check(b.name, m.Delete(&b.keys[i]))
		} else {
			b.w.check(b.name, m.Put(&b.keys[i], &b.values[i]))
		}
	}
	b.keys, b.values = b.keys[:0], b.values[:0]
}

func put[K, V comparable, RawK, RawV any](w *writer, name string, change map[K]V, key func(K) RawK, value func(V) RawV) {
	b := batch[RawK, RawV]{w: w, name: name}
	for k, v := range change {
		if v != *new(V) {
			b.add(key(k), value(v))
		}
	}
	b.flush()
}

func drop[K, V comparable, RawK any](w *writer, name string, change map[K]V, key func(K) RawK) {
	b := batch[RawK, struct{}]{w: w, name: name}
	for k, v := range change {
		if v == *new(V) {
			b.add(key(k))
		}
	}
	b.flush()
}

func (w *writer) stageAddresses(change tables.Tables) {
	b := batch[bpfAddr, bpfAddress]{w: w, name: bpfMapAddresses}
	stage := func(addr netip.Addr, before tables.Binding, there bool) {
		if now := change.Addresses[addr]; there || now != (tables.Binding{}) {
			b.add(encodeAddr(addr), bpfAddress{Since: w.epoch + 1, Now: encodeBinding(now), Before: encodeBinding(before)})
		}
	}
	for _, former := range change.Former {
		stage(former.Addr, former.Binding, former.Binding != tables.Binding{})
	}
	if change.Former == nil { // so they are read from the kernel
		for addr := range change.Addresses {
			var old bpfAddress
			there := lookup(w, bpfMapAddresses, encodeAddr(addr), &old)
			stage(addr, old.at(w.epoch), there)
		}
	}
	b.flush()
}

func (w *writer) stageEndpoint(ifindex uint32, now tables.Endpoint) {
	var old bpfEndpoint
	there := lookup(w, bpfMapEndpoints, ifindex, &old)
	if w.err != nil || !there && now == (tables.Endpoint{}) {
		return
	}
	staged := encodeEndpoint(now)
	if now == (tables.Endpoint{}) {
		// Until it goes it stays as it is, whatever an earlier attempt staged.
		staged = encodeEndpoint(old.at(w.epoch))
	} else if err := w.maps[bpfMapUsage].Update(uint32(now.Pod), &bpfUsage{}, ebpf.UpdateNoExist); !errors.Is(err, ebpf.ErrKeyExist) {
		w.check(bpfMapUsage, err)
	}
	staged.Since, staged.Before = w.epoch+1, encodeRuleSets(old.at(w.epoch).RuleSets)
	if w.err == nil {
		w.check(bpfMapEndpoints, w.maps[bpfMapEndpoints].Put(&ifindex, &staged))
	}
}
