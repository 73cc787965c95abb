package datapath

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
)

// Outcome is something that the programs count.
type Outcome uint8

// Allowed and Cut count flows, and the other drops packets. OverQuota counts
// answered flows that had to stay evictable. Those before NoEndpoint make events.
const (
	Allowed        = Outcome(bpfOutcomeOUTCOME_ALLOWED)
	Denied         = Outcome(bpfOutcomeOUTCOME_DENIED)
	Cut            = Outcome(bpfOutcomeOUTCOME_CUT)
	Malformed      = Outcome(bpfOutcomeOUTCOME_MALFORMED)
	Spoofed        = Outcome(bpfOutcomeOUTCOME_SPOOFED)
	OrphanFragment = Outcome(bpfOutcomeOUTCOME_ORPHAN_FRAGMENT)
	NoEndpoint     = Outcome(bpfOutcomeOUTCOME_NO_ENDPOINT)
	OverQuota      = Outcome(bpfOutcomeOUTCOME_OVER_QUOTA)
	EventsLost     = Outcome(bpfOutcomeOUTCOME_EVENTS_LOST)
	Outcomes       = Outcome(bpfOutcomeOUTCOMES)
	// StillCut has no counter. It is a further packet of a cut flow, and comes only to be rejected.
	StillCut = Outcome(bpfOutcomeOUTCOME_STILL_CUT)
)

func (o Outcome) String() string {
	return [Outcomes]string{
		Allowed: "allowed", Denied: "denied", Cut: "cut", Malformed: "malformed", Spoofed: "spoofed",
		OrphanFragment: "orphan_fragment", NoEndpoint: "no_endpoint", OverQuota: "over_quota", EventsLost: "events_lost",
	}[o%Outcomes]
}

// Counters returns how often each outcome has happened since the pins were made.
func (d *Datapath) Counters() (counts [Outcomes]uint64, _ error) {
	for outcome := range Outcomes {
		var perCPU []uint64
		if err := d.maps[bpfMapCounters].Lookup(uint32(outcome), &perCPU); err != nil {
			return counts, fmt.Errorf("read the counters: %w", err)
		}
		for _, n := range perCPU {
			counts[outcome] += n
		}
	}
	return counts, nil
}

// Event is a new flow, a drop or a cut. No rule decides Malformed and Spoofed.
type Event struct {
	Time    time.Time
	Outcome Outcome
	Tuple   Tuple
	Query   Query
	Result  Result
	Packet  Packet
}

// Packet is the one that made an event.
type Packet struct {
	// Reject is set if it was denied for a pod that asks for refusals, and is neither an error nor a later fragment.
	Reject  bool
	FromPod bool
	// Incoming is the interface by which a packet to a pod entered the node.
	Incoming int
	// These are TCP's.
	Seq, Ack uint32
	Flags    uint8
}

// IsSYN reports whether a TCP segment asks for a connection.
func (p Packet) IsSYN() bool { return p.Flags == 0x02 }

// pollInterval is the longest that an event waits. The programs wake the daemon only for a packet to reject.
const pollInterval = 50 * time.Millisecond

// Events calls f with each event until ctx ends, starting with those that came
// while no daemon ran. There can be one reader. A slow one only loses events.
func (d *Datapath) Events(ctx context.Context, f func(Event)) error {
	reader, err := ringbuf.NewReader(d.maps[bpfMapEvents])
	if err != nil {
		return fmt.Errorf("read events: %w", err)
	}
	defer reader.Close()
	var count uint64
	for since := time.Now(); ctx.Err() == nil; {
		reader.SetDeadline(time.Now().Add(pollInterval))
		if err := drainEvents(ctx, reader, func(e Event) { count++; f(e) }); err != nil {
			return fmt.Errorf("read events: %w", err)
		}
		if took := time.Since(since); took >= time.Second {
			rate := nextEventRate(atomic.LoadUint32(&d.state.EventRate), d.config.EventRate, float64(count)/took.Seconds())
			atomic.StoreUint32(&d.state.EventRate, rate)
			count, since = 0, time.Now()
		}
	}
	return nil
}

// nodeShare is how many times a pod's limit the whole node may use. Until nextEventRate
// has brought it down to that, the kernel holds it to one share more.
const nodeShare = 3

// nextEventRate returns the pods' next cap, given how many events a second came
// under the present one. Only the busiest pods lose by it.
func nextEventRate(present, limit uint32, perSecond float64) uint32 {
	next := float64(present) * min(nodeShare*float64(limit)/max(perSecond, 1), 2)
	return uint32(min(max(next, 1), float64(limit)))
}

func drainEvents(ctx context.Context, reader *ringbuf.Reader, f func(Event)) error {
	var uptime unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &uptime); err != nil {
		return err
	}
	boot := time.Now().Add(-time.Duration(uptime.Nano()))
	var record ringbuf.Record
	for ctx.Err() == nil {
		if err := reader.ReadInto(&record); errors.Is(err, os.ErrDeadlineExceeded) {
			break
		} else if err != nil {
			return err
		}
		var e bpfEvent
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&e)), unsafe.Sizeof(e)), record.RawSample)
		packet := Packet{Reject: e.Reject != 0, FromPod: e.Dir != 0, Incoming: int(e.Incoming), Seq: e.Seq, Ack: e.Ack, Flags: e.Flags}
		f(Event{boot.Add(time.Duration(e.Time)), Outcome(e.Outcome), e.Key.decode(), e.Query.decode(), e.Result.decode(), packet})
	}
	return nil
}
