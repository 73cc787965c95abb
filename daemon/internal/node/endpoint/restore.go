package endpoint

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Restore gives the loop the sandboxes that the last daemon stored. Call it before
// any CNI call. Either the records or the pins may have been lost; each makes up for the other.
func (n *Node) Restore() error {
	stored, err := n.Store.Load()
	if err != nil {
		return err
	}
	written, err := n.Datapath.Endpoints()
	if err != nil {
		return err
	}
	for _, s := range stored {
		first := s.Interfaces[0].Index
		if entry, known := written[first]; entry.Learning || !known && !n.Datapath.Hooked(first) {
			s.Phase = reconcile.Learning
		}
	}
	n.Loop.Restore(stored)
	return nil
}

// takeOver rebuilds lost records from the kernel's entries, and lets the loop write.
// A veth whose pod cannot be found keeps its hooks, which then drop everything.
func (c *Checker) takeOver(ctx context.Context, s *reconcile.Snapshot) error {
	veths, err := podnet.ListVeths()
	if err != nil {
		return err
	}
	orphans, err := c.Datapath.Endpoints()
	if err != nil {
		return err
	}
	maps.DeleteFunc(orphans, func(index int, _ tables.Endpoint) bool {
		return s.Sandboxes.Holding(index) != nil || veths[index].Index == 0 || !c.Datapath.Hooked(index)
	})
	var rebuilt []*reconcile.Sandbox
	if len(orphans) > 0 {
		rebuilt, err = c.rebuild(s.Model, orphans, veths)
		if err != nil {
			return err
		}
	}
	// The loop reports a failed commit, and tries it again.
	_ = c.Loop.Open(ctx, func(e *reconcile.Editor) {
		for _, sandbox := range rebuilt {
			e.Put(sandbox)
		}
	})
	return nil
}

func (c *Checker) rebuild(state *model.State, orphans map[int]tables.Endpoint, veths podnet.Veths) (rebuilt []*reconcile.Sandbox, _ error) {
	kernel, err := c.Datapath.Read()
	if err != nil {
		return nil, err
	}
	addrs := map[int][]netip.Addr{}
	for addr, local := range kernel.Locals {
		addrs[local.Ifindex] = append(addrs[local.Ifindex], addr)
	}
	pods := map[tables.Owner]*model.Pod{}
	for _, pod := range podsThatMayRunHere(state) {
		pods[compile.Salt(c.Datapath.Salt()).Owner(pod.ID())] = pod
	}
	byFirst := map[int]*reconcile.Sandbox{}
	for _, index := range slices.Sorted(maps.Keys(orphans)) {
		entry := orphans[index]
		pod := pods[entry.Owner]
		if pod == nil {
			c.Log.Warn("a veth has Latch's programs, no record and no known pod, so nothing passes it", "veth", veths[index].Name)
			continue
		}
		s := byFirst[entry.Pod]
		if s == nil {
			c.Log.Warn("rebuilt a lost endpoint record from the kernel", "pod", pod.Key)
			s = &reconcile.Sandbox{ID: adoptedID(entry.Pod), Pod: pod, Since: time.Now(), Adopted: true, Phase: reconcile.Active}
			if entry.Learning {
				s.Phase = reconcile.Learning
			}
			byFirst[entry.Pod], rebuilt = s, append(rebuilt, s)
		}
		s.Interfaces = append(s.Interfaces, reconcile.Interface{Veth: veths[index], Addrs: addrs[index]})
	}
	return rebuilt, nil
}
