package endpoint

import (
	"context"
	"sync"
	"time"

	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

const (
	// tcxPollInterval is how soon a tcx program is noticed. A tc filter is noticed by its event.
	tcxPollInterval = 250 * time.Millisecond
	// eventPause bounds the work that a stream of events can cause.
	eventPause = 20 * time.Millisecond
)

// watchVeths starts a check early when another program gets in Latch's way on a veth, until ctx ends.
func (c *Checker) watchVeths(ctx context.Context) {
	events := make(chan int, 1024)
	var reader sync.WaitGroup
	defer reader.Wait()
	reader.Go(func() {
		err := datapath.WatchFilters(ctx, func(ifindex int) {
			select {
			case events <- ifindex:
			default: // the periodic check makes up for it
			}
		})
		if err != nil {
			c.Log.Warn("others' tc filters will be noticed only at the periodic check", "error", err)
		}
	})
	poll := time.NewTicker(tcxPollInterval)
	defer poll.Stop()
	changed, revisions := map[int]bool{}, map[int]uint64{}
	for {
		select {
		case <-ctx.Done():
			return
		case <-poll.C:
			revisions = pollTCX(c.Loop.Snapshot().Sandboxes, revisions, changed)
		case index := <-events:
			changed[index] = true
			for range len(events) {
				changed[<-events] = true
			}
		}
		c.examine(changed)
		time.Sleep(eventPause)
	}
}

// pollTCX returns the veths' revisions, and adds to changed those that differ from before.
func pollTCX(sandboxes reconcile.Sandboxes, before map[int]uint64, changed map[int]bool) map[int]uint64 {
	now := make(map[int]uint64, len(before))
	for _, s := range sandboxes {
		for _, i := range s.Interfaces {
			now[i.Index] = datapath.TCXRevision(i.Index)
			if now[i.Index] != before[i.Index] {
				changed[i.Index] = true
			}
		}
	}
	return now
}

// examine asks for a check if any of the veths needs one. A veth stays in changed until it has had it.
func (c *Checker) examine(changed map[int]bool) {
	sandboxes := c.Loop.Snapshot().Sandboxes
	for index := range changed {
		s := sandboxes.Holding(index)
		switch {
		case s == nil || hasUnhooked(s):
			delete(changed, index)
		case s.Phase == reconcile.Attaching || s.Phase == reconcile.Learning:
		case c.Datapath.CheckOrder(index) != nil || s.Bypass == "" && c.Datapath.CheckPath(index) != nil:
			select {
			case c.wake <- struct{}{}:
			default:
			}
		default:
			delete(changed, index)
		}
	}
}
