// Package nodeaddr finds the addresses at which this node receives, and tells the loop and other nodes.
package nodeaddr

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	mdnetlink "github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

const (
	// minListInterval spares a node whose Services come and go, since IPVS gives it an address for each.
	minListInterval = 50 * time.Millisecond
	// resendAfter is how long a report may take to come back by the watch.
	resendAfter   = 30 * time.Second
	reportTimeout = 10 * time.Second
)

// Watcher follows the node's addresses.
type Watcher struct {
	loop    *reconcile.Loop
	changes *mdnetlink.Conn
	latest  atomic.Pointer[addresses]

	// Only Report uses these.
	sent   []netip.Addr
	sentAt time.Time
}

// Open gives the loop the node's addresses. Call it before the loop writes, or a restart would lift their denial.
func Open(loop *reconcile.Loop) (*Watcher, error) {
	changes, err := mdnetlink.Dial(unix.NETLINK_ROUTE, &mdnetlink.Config{Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR})
	if err != nil {
		return nil, fmt.Errorf("watch the node's addresses: %w", err)
	}
	w := &Watcher{loop: loop, changes: changes}
	if err := w.refresh(); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// Close ends the kernel's notices.
func (w *Watcher) Close() { _ = w.changes.Close() }

func (w *Watcher) refresh() error {
	now, err := list()
	if err != nil {
		return fmt.Errorf("list the node's addresses: %w", err)
	}
	before := w.latest.Swap(&now)
	if before == nil || !slices.Equal(before.all, now.all) {
		w.loop.SetLocalAddrs(now.all)
	}
	return nil
}

// Follow gives the loop each change until ctx ends. After a failure it tries again at the interval.
func (w *Watcher) Follow(ctx context.Context, h *health.Health, interval time.Duration) {
	changed := make(chan struct{}, 1)
	go func() {
		for ctx.Err() == nil {
			// An error means that notices were lost, which is a change too.
			_, _ = w.changes.Receive()
			select {
			case changed <- struct{}{}:
			default:
			}
		}
	}()
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-retry:
		}
		err := w.refresh()
		h.Report(health.NodeAddrs, err)
		if err != nil {
			retry = time.After(interval)
		}
		time.Sleep(minListInterval)
	}
}

// Report brings what other nodes are told up to date. It is not safe for concurrent use.
func (w *Watcher) Report(ctx context.Context, source model.Source) error {
	s := w.loop.Snapshot()
	if s.Stage != reconcile.Writing {
		return nil
	}
	want := s.Model.ToReport(w.latest.Load().routable)
	var tooMany error
	if len(want) > model.MaxReported {
		tooMany = fmt.Errorf("other nodes are told only %d of %d, so their rules for nodes miss %s and later ones", model.MaxReported, len(want), want[model.MaxReported])
		want = want[:model.MaxReported]
	}
	shown := slices.Equal(want, s.Model.Node(s.Model.Here).Reported)
	if shown {
		w.sentAt = time.Time{}
	}
	if shown || slices.Equal(want, w.sent) && time.Since(w.sentAt) < resendAfter {
		return tooMany
	}
	ctx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	if err := source.ReportAddrs(ctx, want); err != nil {
		return fmt.Errorf("other nodes' rules for nodes miss %v: %w", want, err)
	}
	w.sent, w.sentAt = want, time.Now()
	return tooMany
}
