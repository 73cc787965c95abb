// Package flowlog turns the kernel's events into named records, keeps the
// recent ones, and writes them out.
package flowlog

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

const (
	// batchSize events are named from one snapshot.
	batchSize = 512
	// gatherTime lets a burst of events arrive before it is named.
	gatherTime = 5 * time.Millisecond
	// settleTime is twice what an event takes from the kernel to the history.
	settleTime = 120 * time.Millisecond
	// startTime is how long events wait in the kernel for a starting daemon to learn their names.
	startTime = 10 * time.Second
)

// Recorder moves the kernel's events into a History.
type Recorder struct {
	datapath *datapath.Datapath
	namer    Namer
	history  *History
	observe  func(*adminv1.Flow, datapath.Event)

	mu   sync.Mutex
	lost uint64 // the kernel's count when it was last read
}

// NewRecorder returns a Recorder that also shows each record to observe.
func NewRecorder(dp *datapath.Datapath, namer Namer, h *History, observe func(*adminv1.Flow, datapath.Event)) (*Recorder, error) {
	counts, err := dp.Counters()
	return &Recorder{datapath: dp, namer: namer, history: h, observe: observe, lost: counts[datapath.EventsLost]}, err
}

// Run records until ctx ends. When it falls behind, the kernel drops events and counts them.
// answer sees each event first, and at once.
func (r *Recorder) Run(ctx context.Context, answer func(datapath.Event)) error {
	starting, cancel := context.WithTimeout(ctx, startTime)
	_, _ = r.namer.Loop.Await(starting, (*reconcile.Snapshot).InForce)
	cancel()
	events := make(chan datapath.Event, batchSize)
	var group errgroup.Group
	group.Go(func() error {
		defer close(events)
		return r.datapath.Events(ctx, func(e datapath.Event) {
			answer(e)
			if e.Outcome != datapath.StillCut {
				events <- e
			}
		})
	})
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
			r.noteLosses()
		case first, ok := <-events:
			if !ok {
				return group.Wait()
			}
			r.record(ctx, first, events)
		}
	}
}

func (r *Recorder) record(ctx context.Context, first datapath.Event, more <-chan datapath.Event) {
	if len(more) < batchSize/2 {
		pause(ctx, gatherTime)
	}
	batch := []datapath.Event{first}
	for range len(more) {
		batch = append(batch, <-more)
	}
	// The kernel has a commit, and makes events under it, a moment before its snapshot is published.
	epoch := r.datapath.Epoch()
	_, _ = r.namer.Loop.Await(ctx, func(s *reconcile.Snapshot) bool { return s.Epoch >= epoch })
	flows := r.namer.Flows(batch)
	for i, flow := range flows {
		r.observe(flow, batch[i])
	}
	r.history.Add(flows, 0)
}

func (r *Recorder) noteLosses() {
	r.mu.Lock()
	defer r.mu.Unlock()
	// The count only grows, so the next read makes up for one that fails.
	if counts, err := r.datapath.Counters(); err == nil {
		r.history.Add(nil, counts[datapath.EventsLost]-r.lost)
		r.lost = counts[datapath.EventsLost]
	}
}

// Stream is History.Stream, once verdicts given before the call have had time to reach the history.
func (r *Recorder) Stream(ctx context.Context, q Query, send func(*adminv1.StreamFlowsResponse) error) error {
	pause(ctx, settleTime)
	r.noteLosses()
	return r.history.Stream(ctx, q, send)
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
