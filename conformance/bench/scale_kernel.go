package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// policyMaps reads a node's pins, to see for itself when a change is in force.
type policyMaps struct {
	t                    lab.T
	dir                  string
	addresses, endpoints *ebpf.Map
	epoch                *uint64
}

func openPolicyMaps(t lab.T, node *lab.Node) *policyMaps {
	k := &policyMaps{t: t, dir: filepath.Join(node.BPFDir, "v1", "maps")}
	k.addresses, k.endpoints = k.open("addresses"), k.open("endpoints")
	state, err := unix.Mmap(k.open("state").FD(), 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_SHARED)
	must.NoError(t, err)
	t.Cleanup(func() { _ = unix.Munmap(state) })
	k.epoch = (*uint64)(unsafe.Pointer(&state[0]))
	return k
}

func (k *policyMaps) open(name string) *ebpf.Map {
	m, err := ebpf.LoadPinnedMap(filepath.Join(k.dir, name), nil)
	must.NoError(k.t, err)
	k.t.Cleanup(func() { m.Close() })
	return m
}

// inForce returns the two words that an entry has in force: an address's
// identity and owner, or an endpoint's rule sets. Both start with the epoch of
// their newer version, then that version, then the older.
func (k *policyMaps) inForce(m *ebpf.Map, key []byte) (words [16]byte) {
	epoch := atomic.LoadUint64(k.epoch)
	switch value, err := m.LookupBytes(key); {
	case err != nil:
		k.t.Errorf("read %v: %v", m, err)
	case value == nil:
	case binary.NativeEndian.Uint64(value) <= epoch:
		copy(words[:], value[8:])
	default:
		copy(words[:], value[24:])
	}
	return words
}

// owned returns a test of whether an address has an owner, or with false, none.
func (k *policyMaps) owned(addr netip.Addr, want bool) func() bool {
	key := addr.As16()
	return func() bool { return k.inForce(k.addresses, key[:]) != [16]byte{} == want }
}

// reruled returns a test of whether a veth has other rule sets than it has now.
func (k *policyMaps) reruled(ifindex int) func() bool {
	key := binary.NativeEndian.AppendUint32(nil, uint32(ifindex))
	before := k.inForce(k.endpoints, key)
	return func() bool { return k.inForce(k.endpoints, key) != before }
}

// An arrival is a change on its way to the kernel.
type arrival struct {
	sent    time.Time
	inForce func() bool
	// done gets the milliseconds that it took.
	done func(float64)
}

// watchArrivals times arrivals until finish is called, which waits for them all.
// It looks whenever the epoch has moved, which it reads every 0.1 ms.
func (k *policyMaps) watchArrivals() (expect chan<- arrival, finish func() error) {
	arrivals := make(chan arrival, 1<<16)
	var wg sync.WaitGroup
	var lost error
	wg.Go(func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		for first := range arrivals {
			for pending, seen := []arrival{first}, uint64(0); len(pending) > 0; {
				for len(arrivals) > 0 {
					pending, seen = append(pending, <-arrivals), 0
				}
				if epoch := atomic.LoadUint64(k.epoch); epoch != seen {
					seen, pending = epoch, slices.DeleteFunc(pending, arrival.check)
				} else if time.Since(pending[0].sent) > must.Patience() {
					lost = errors.Join(lost, fmt.Errorf("%d changes never reached the kernel", len(pending)))
					pending[0].done(0)
					pending = pending[1:]
				} else {
					_ = unix.Nanosleep(&unix.Timespec{Nsec: 50_000}, nil) // and as much again of timer slack
				}
			}
		}
	})
	return arrivals, func() error { close(arrivals); wg.Wait(); return lost }
}

func (a arrival) check() bool {
	arrived := a.inForce()
	if arrived {
		a.done(time.Since(a.sent).Seconds() * 1000)
	}
	return arrived
}
