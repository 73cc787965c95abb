package fqdn

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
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
		trimmable, err := s.Cache.expire(now)
		due := trimmable && (nearLimit || now.Sub(trimmed) > trimInterval)
		if due {
			trimmed = now
			trimErr := s.trim()
			err = cmp.Or(err, trimErr)
		}
		s.Health.Report(health.LearnedNames, err)
		if due {
			// A pod that stays near its limit must not keep a CPU busy, nor hold up expiry.
			pause(ctx, min(4*time.Since(now), time.Second))
		}
	}
}

// expire also writes the journal anew if it has been deleted, or lacks a line. A trim
// needs the kernel to know what has expired. No other failure stops one, since it makes room.
func (c *Cache) expire(now time.Time) (trimmable bool, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	empty := c.entries.size == 0 && len(c.aliases) == 0 && !c.journal.appended
	c.entries.expire(now)
	c.aliases.expire(now)
	err := c.rows.collect()
	kernelErr := c.write()
	if !empty && !c.journal.whole() {
		err = errors.Join(err, c.journal.rewrite(c.entries, c.aliases))
	}
	return !empty && kernelErr == nil, errors.Join(kernelErr, err)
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

	// A pod learns only once it is in a snapshot, so one that is read under the lock has every pod that has.
	s.Cache.mu.Lock()
	defer s.Cache.mu.Unlock()
	pods := map[int]model.PodID{}
	for _, sandbox := range s.Loop.Snapshot().Sandboxes {
		pods[sandbox.Interfaces[0].Index] = sandbox.Pod.ID()
	}
	inUse := map[model.Resolution]bool{}
	for u := range open {
		inUse[model.Resolution{Pod: pods[u.pod], Addr: u.peer}] = true
	}
	if s.Cache.refused > 0 {
		s.Log.Warn("pods at their limit of learned addresses were denied more", "addresses", s.Cache.refused)
		s.Cache.refused = 0
	}
	return s.Cache.trim(slices.Collect(maps.Values(pods)), inUse)
}

// trim keeps only these pods, and of what has expired only what is in use. The caller holds mu.
func (c *Cache) trim(pods []model.PodID, inUse map[model.Resolution]bool) error {
	rules := map[model.PodID]matcher{}
	for _, pod := range pods {
		rules[pod] = c.matcherOf(pod)
	}
	c.entries.trim(rules, inUse)
	maps.DeleteFunc(c.aliases, func(pod model.PodID, _ []alias) bool { return !slices.Contains(pods, pod) })
	return errors.Join(c.write(), c.journal.rewrite(c.entries, c.aliases))
}
