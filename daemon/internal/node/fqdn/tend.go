package fqdn

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
)

// Finding out which expired addresses are in use means reading every flow.
const trimInterval = 30 * time.Second

// tend expires and trims the book until ctx ends.
func (l *Learner) tend(ctx context.Context) {
	select {
	case <-ctx.Done():
		return
	case <-l.manager.Started():
	}
	trimmed := time.Now()
	for {
		crowded := false
		select {
		case <-ctx.Done():
			return
		case <-l.crowded:
			crowded = true
		case <-time.After(time.Second):
		}
		now := time.Now()
		l.mu.Lock()
		l.book.expire(now)
		empty, err := len(l.book.pods) == 0, l.commit()
		l.mu.Unlock()
		// The manager reports a failed commit, and tries it again.
		if err == nil && !empty && (crowded || now.Sub(trimmed) > trimInterval) {
			trimmed = now
			l.manager.Note(bookJob, l.trim())
			// A pod that stays crowded must not keep a CPU busy, nor hold up expiry.
			pause(ctx, min(4*time.Since(now), time.Second))
		}
	}
}

// trim drops what has expired and is not in use. The kernel already lets no
// new flow rest on that, so none can start unseen.
func (l *Learner) trim() error {
	type ends struct{ local, peer netip.Addr }
	open := map[ends]bool{}
	err := l.datapath.Flows(func(f datapath.Flow) {
		if f.Query.Egress && f.Stage != datapath.Closed && f.Stage != datapath.Reset {
			open[ends{f.Tuple.Local.Addr(), f.Query.Peer}] = true
		}
	})
	if err != nil {
		return err
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	inUse, rules := map[model.Resolution]bool{}, map[model.PodID][]model.Peer{}
	l.manager.View(func(s *model.State) {
		for _, sandbox := range s.Sandboxes() {
			rules[sandbox.Pod.ID()] = domainPeers(s, sandbox.Pod)
		}
		for flow := range open {
			if pod := s.Owner(flow.local).Pod; pod != nil {
				inUse[model.Resolution{Pod: pod.ID(), Addr: flow.peer}] = true
			}
		}
	})
	l.book.trim(rules, inUse)
	if l.refused > 0 {
		l.log.Warn("pods at their limit of learned addresses were denied more", "addresses", l.refused)
		l.refused = 0
	}
	return errors.Join(l.commit(), l.journal.rewrite(l.book))
}
