package datapath

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/tables"
)

// Apply makes a change take effect at one instant. It writes what is new beside
// what is old, raises the epoch, and then collects. If it fails or the process
// dies, either all of the change is in force or none; call Replace next.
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
	put(&w, bpfMapNames, change.Names, encodeNameKey, encodeNameTables)
	for addr, binding := range change.Addresses {
		w.stageAddress(addr, binding)
	}
	for ifindex, endpoint := range change.Endpoints {
		w.stageEndpoint(uint32(ifindex), endpoint)
	}
	put(&w, bpfMapLocals, change.Locals, encodeAddr, encodeLocal)
	if w.err != nil {
		return w.err
	}

	atomic.StoreUint64(&d.state.Epoch, w.epoch+1)

	drop(&w, bpfMapLocals, change.Locals, encodeAddr)
	drop(&w, bpfMapEndpoints, change.Endpoints, func(ifindex int) uint32 { return uint32(ifindex) })
	drop(&w, bpfMapAddresses, change.Addresses, encodeAddr)
	drop(&w, bpfMapNames, change.Names, encodeNameKey)
	drop(&w, bpfMapNets, change.Nets, encodeNetKey)
	drop(&w, bpfMapPeers, change.Peers, encodePeerKey)
	drop(&w, bpfMapPorts, change.Ports, encodePortKey)
	return w.err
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

func put[K, V comparable, RawK, RawV any](w *writer, name string, change map[K]V, key func(K) RawK, value func(V) RawV) {
	for k, v := range change {
		if w.err == nil && v != *new(V) {
			rawKey, rawValue := key(k), value(v)
			w.check(name, w.maps[name].Put(&rawKey, &rawValue))
		}
	}
}

func drop[K, V comparable, RawK any](w *writer, name string, change map[K]V, key func(K) RawK) {
	for k, v := range change {
		if w.err == nil && v == *new(V) {
			rawKey := key(k)
			w.check(name, w.maps[name].Delete(&rawKey))
		}
	}
}

func (w *writer) stageAddress(addr netip.Addr, now tables.Binding) {
	if w.err != nil {
		return
	}
	m, key := w.maps[bpfMapAddresses], encodeAddr(addr)
	var old bpfAddress
	err := m.Lookup(&key, &old)
	if err == nil || errors.Is(err, ebpf.ErrKeyNotExist) && now != (tables.Binding{}) {
		err = m.Put(&key, &bpfAddress{Since: w.epoch + 1, Now: encodeBinding(now), Before: encodeBinding(old.at(w.epoch))})
	}
	w.check(bpfMapAddresses, err)
}

func (w *writer) stageEndpoint(ifindex uint32, now tables.Endpoint) {
	if w.err != nil {
		return
	}
	m := w.maps[bpfMapEndpoints]
	var old bpfEndpoint
	err := m.Lookup(&ifindex, &old)
	if err != nil && (now == tables.Endpoint{} || !errors.Is(err, ebpf.ErrKeyNotExist)) {
		w.check(bpfMapEndpoints, err)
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
		w.check(bpfMapEndpoints, m.Put(&ifindex, &staged))
	}
}
