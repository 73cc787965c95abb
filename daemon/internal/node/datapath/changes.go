package datapath

import (
	"encoding/binary"
	"net/netip"
	"sync/atomic"
	"unsafe"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// A flow's verdict follows from its pod's endpoint and its peer's binding: the rows that those lead
// to never change their meaning. So a commit marks just these two with its epoch, before it raises
// that, and only flows that were evaluated earlier than one of their marks are evaluated again.

func (d *Datapath) openChanges() error {
	memory, err := mapValue(d.maps[bpfMapChanges])
	if err != nil {
		return err
	}
	d.open = append(d.open, memory)
	d.changes = (*bpfMarks)(unsafe.Pointer(&memory[0]))
	// The last daemon may have been one that leaves no marks.
	d.changes.markAll(d.Epoch())
	return nil
}

func (c *bpfMarks) markPod(pod uint32, epoch uint64) {
	mark := &c.Pods[pod%uint32(len(c.Pods))]
	atomic.StoreUint64(mark, max(*mark, epoch))
}

func (c *bpfMarks) markAll(epoch uint64) {
	for pod := range c.Pods {
		c.markPod(uint32(pod), epoch)
	}
}

// peerIndex is peer_index in bpf/flows.h.
func peerIndex(addr netip.Addr) uint16 {
	const golden = 0x9e3779b97f4a7c15
	bytes := addr.As16()
	return uint16((binary.NativeEndian.Uint64(bytes[:])*golden ^ binary.NativeEndian.Uint64(bytes[8:])) * golden >> 48)
}

// markPeers needs no atomic stores, since the one that raises the epoch comes after them.
func (c *bpfMarks) markPeers(change tables.Tables, epoch uint64) {
	for addr := range change.Addresses {
		c.Peers[peerIndex(addr)] = epoch
	}
	// These are found by neither end. They come only with Admin Deny rules behind hostPorts, and past a limit.
	if len(change.HostPorts)+len(change.Denials)+len(overflowNets(change)) > 0 {
		c.markAll(epoch)
	}
}

// markEndpoints marks the pods that a change gives other rules or interfaces, or takes an address from.
// It reads what the change replaces, so it comes before those writes.
func (w *writer) markEndpoints(c *bpfMarks, change tables.Tables) {
	markHolder := func(ifindex uint32, epoch uint64) {
		var e bpfEndpoint
		if lookup(w, bpfMapEndpoints, ifindex, &e) {
			c.markPod(e.Pod, epoch)
		}
	}
	for addr := range change.Locals {
		var l bpfLocal
		if lookup(w, bpfMapLocals, encodeAddr(addr), &l) {
			markHolder(l.Ifindex, w.epoch+1)
		}
	}
	for ifindex, e := range change.Endpoints {
		if e == (tables.Endpoint{}) {
			// It is still there for a moment of the next epoch, in which its flows could be allowed again.
			markHolder(uint32(ifindex), w.epoch+2)
			continue
		}
		markHolder(uint32(ifindex), w.epoch+1)
		c.markPod(uint32(e.Pod), w.epoch+1)
	}
}
