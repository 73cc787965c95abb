package datapath

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// mapping is the memory of an array map's one value. Through it a field can be written
// atomically, which a map update cannot promise.
type mapping []byte

func mapValue(m *ebpf.Map) (mapping, error) {
	memory, err := unix.Mmap(m.FD(), 0, int(m.ValueSize()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map the shared state: %w", err)
	}
	return memory, nil
}

func (m mapping) state() *bpfState { return (*bpfState)(unsafe.Pointer(&m[0])) }

func (m mapping) Close() error { return unix.Munmap(m) }

// openState writes the configuration where the programs read it.
func (d *Datapath) openState() error {
	memory, err := mapValue(d.maps[bpfMapState])
	if err != nil {
		return err
	}
	d.open = append(d.open, memory)
	s := memory.state()
	d.state = s
	if s.Epoch == 0 {
		rand.Read(s.Salt[:])
		atomic.StoreUint64(&s.Epoch, 1)
	}

	// The coarse clock ticks once a jiffy.
	var tick unix.Timespec
	if err := unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &tick); err != nil {
		return fmt.Errorf("find the length of a jiffy: %w", err)
	}
	cpus, err := ebpf.PossibleCPU()
	if err != nil {
		return err
	}
	c := d.config
	s.Hz = uint32((int64(time.Second) + tick.Nano()/2) / tick.Nano())
	for stage, timeout := range c.Timeouts {
		s.Timeouts[stage] = uint32(d.jiffies(timeout))
	}
	// A short ring stays in the cache.
	s.RingPerCpu = min((d.maps[bpfMapSlots].MaxEntries()-1)/uint32(cpus), 1024)
	// A quarter of the table is kept back, which gives 256 pods their reserve.
	s.PodQuota, s.HighWater, s.PodReserve = c.MaxFlowsPerPod, c.MaxFlows-c.MaxFlows/4, max(c.MaxFlows/4/256, 1)
	s.PendingShare = max(c.MaxPendingFlows/128, 1)
	s.EventRate, s.NodeEventRate = c.EventRate, uint32(min((nodeShare+1)*uint64(c.EventRate), math.MaxUint32))
	// Entries close before any new program runs, and open only once all are in place.
	atomic.StoreUint32(&s.DirectEntries, min(s.DirectEntries, c.DirectEntries))
	atomic.StoreUint32(&s.DnsIfindex, 0)
	return nil
}

func (d *Datapath) jiffies(t time.Duration) uint64 {
	return uint64(t.Milliseconds()) * uint64(d.state.Hz) / 1000
}

// between returns the time from one count of jiffies to another.
func (d *Datapath) between(from, to uint64) time.Duration {
	return time.Duration(int64(to-from)) * (time.Second / time.Duration(d.state.Hz))
}

// Salt returns a secret that lasts as long as the pins.
func (d *Datapath) Salt() [16]byte { return d.state.Salt }

// Epoch counts the changes that have taken effect.
func (d *Datapath) Epoch() uint64 { return atomic.LoadUint64(&d.state.Epoch) }

// Disabled reports whether an operator has turned enforcement off.
func (d *Datapath) Disabled() bool { return atomic.LoadUint32(&d.state.Disabled) != 0 }

// SetDisabled turns enforcement off or on at once. Flows are tracked meanwhile, and evaluated afterwards.
func (d *Datapath) SetDisabled(disabled bool) {
	atomic.StoreUint32(&d.state.Disabled, bit[uint32](disabled))
}

// SetDisabled does the same to the pins in dir, whether or not a daemon has them open.
func SetDisabled(dir string, disabled bool) error {
	m, err := ebpf.LoadPinnedMap(pinsIn(dir).mapPath(bpfMapState), nil)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s: %w", dir, errNoPins)
	}
	if err != nil {
		return fmt.Errorf("open the pins in %s: %w", dir, err)
	}
	defer m.Close()
	memory, err := mapValue(m)
	if err != nil {
		return err
	}
	atomic.StoreUint32(&memory.state().Disabled, bit[uint32](disabled))
	return memory.Close()
}

// errNoPins means that Latch has pinned nothing in a directory.
var errNoPins = errors.New("no pins of Latch's are there")
