package fqdn

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/health"
)

// Finding out which expired addresses are in use means reading every flow.
const trimInterval = 30 * time.Second

// expire ends and trims the cache's entries until ctx ends.
func (s *Snooper) expire(ctx context.Context) {
	trimmed := time.Now()
	for {
		nearLimit := false
		select {
		case <-ctx.Done():
			return
		case <-s.Cache.nearLimit:
			nearLimit = true
		case <-time.After(time.Second):
		}
		now := time.Now()
		empty, err := s.Cache.expire(now)
		due := err == nil && !empty && (nearLimit || now.Sub(trimmed) > trimInterval)
		if due {
			trimmed, err = now, s.trim()
		}
		s.Health.Report(health.LearnedNames, err)
		if due {
			// A pod that stays near its limit must not keep a CPU busy, nor hold up expiry.
			pause(ctx, min(4*time.Since(now), time.Second))
		}
	}
}

// expire also writes the journal anew if it has been deleted, or lacks a line.
func (c *Cache) expire(now time.Time) (empty bool, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries.expire(now)
	empty = c.entries.size == 0
	err := errors.Join(c.rows.collect(), c.write())
	if !empty && !c.journal.whole() {
		err = errors.Join(err, c.journal.rewrite(c.entries))
	}
	return empty, err
}

// trim drops what has expired and is not in use. The kernel already lets no
// new flow depend on that, so none can start unseen.
func (s *Snooper) trim() error {
	type use struct {
		pod  int
		peer netip.Addr
	}
	open := map[use]bool{}
	err := s.Datapath.Flows(func(f datapath.Flow) {
		if f.Query.Egress && f.Stage != datapath.Closed && f.Stage != datapath.Reset {
			open[use{f.Tuple.Pod, f.Query.Peer}] = true
		}
	})
	if err != nil {
		return err
	}

	c := s.Cache
	c.mu.Lock()
	defer c.mu.Unlock()
	pods, rules := map[int]model.PodID{}, map[model.PodID][]model.Peer{}
	for _, sandbox := range s.Loop.Snapshot().Sandboxes {
		pod := sandbox.Pod.ID()
		pods[sandbox.Interfaces[0].Index], rules[pod] = pod, c.peersOf(pod)
	}
	inUse := map[model.Resolution]bool{}
	for u := range open {
		inUse[model.Resolution{Pod: pods[u.pod], Addr: u.peer}] = true
	}
	c.entries.trim(rules, inUse)
	if c.refused > 0 {
		s.Log.Warn("pods at their limit of learned addresses were denied more", "addresses", c.refused)
		c.refused = 0
	}
	return errors.Join(c.write(), c.journal.rewrite(c.entries))
}
