package endpoint

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

const (
	// tcxPollInterval is how soon a tcx program is noticed. A tc filter is noticed by its event.
	tcxPollInterval = 250 * time.Millisecond
	// eventPause bounds the work that a stream of events can cause.
	eventPause = 20 * time.Millisecond
)

// watchVeths starts a check early when a pod gets another veth, or a program gets in Latch's way on one, until ctx ends.
func (c *Checker) watchVeths(ctx context.Context) {
	events := make(chan int, 1024)
	var reader sync.WaitGroup
	defer reader.Wait()
	reader.Go(func() {
		err := datapath.WatchInterfaces(ctx, func(ifindex int) {
			select {
			case events <- ifindex:
			default: // the periodic check makes up for it
			}
		})
		if ctx.Err() == nil {
			c.Log.Warn("new veths and others' tc filters will be noticed only at the periodic check", "error", err)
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
		case s == nil:
			delete(changed, index)
			if veth, err := podnet.VethAt(index); err == nil && veth.Index != 0 && leadsToOne(veth, sandboxes) {
				c.checkSoon()
			}
		case hasUnhooked(s):
			delete(changed, index)
		case s.Phase == reconcile.Attaching || s.Phase == reconcile.Learning:
		case c.Datapath.CheckOrder(index) != nil || s.Bypass == "" && c.Datapath.CheckPath(index) != nil:
			c.checkSoon()
		default:
			delete(changed, index)
		}
	}
}

func (c *Checker) checkSoon() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func leadsToOne(veth podnet.Veth, sandboxes reconcile.Sandboxes) bool {
	return slices.ContainsFunc(sandboxes, func(s *reconcile.Sandbox) bool { return s.Netns() == veth.NetnsID })
}
