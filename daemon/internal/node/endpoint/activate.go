package endpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// activate attaches the programs that a running sandbox lacks, and seeds the
// connections that they have not seen. The caller has the sandbox's lock, and gives up s.
func (c *Checker) activate(ctx context.Context, s *reconcile.Sandbox, seed bool) {
	adopting := s.Phase == reconcile.Learning
	if adopting {
		// Before, so that no connection stalls, and below, for those that open meanwhile.
		_ = c.seeder.seed(s)
	}
	lost := errors.Join(c.MissingHooks(s)...)
	if lost == nil && hasUnhooked(s) {
		lost = fmt.Errorf("the hooks of pod %s were out of place", s.Pod.Key)
	}
	c.attach(s)
	var loadErr error
	if s.ByAddress() {
		loadErr = c.Datapath.LoadByAddress()
	}
	if lost != nil && !adopting && !hasUnhooked(s) {
		c.repaired(lost.Error())
		c.backoff.repaired(s.ID, time.Now())
		s.Phase, seed = s.Phase.After(reconcile.HookLost), true
	}
	// Seeding takes a while, and a veth without hooks must not stay open meanwhile.
	if !adopting {
		c.replace(ctx, s)
	}
	if !seed {
		return
	}
	s = s.Copy()
	event := reconcile.Seeded
	s.Unseeded = ""
	if err := errors.Join(loadErr, c.seeder.seed(s)); err != nil {
		event, s.Unseeded = reconcile.SeedingFailed, fmt.Sprintf("connections that were open before may be dropped: %v", err)
	}
	next := s.Copy()
	next.Phase = s.Phase.After(event)
	err := c.Loop.Edit(ctx, func(e *reconcile.Editor) { e.Replace(next) })
	switch {
	case adopting && err != nil:
		c.replace(ctx, s) // the kernel still denies it nothing, so it is still Pending
	case adopting:
		c.Health.Adoptions.Add(1)
		c.Log.Warn("adopted a pod that was running without policy", "pod", s.Pod.Key, "addresses", s.Addrs())
	}
}

// attach notes in s the veths where it fails or has to wait, which are then enforced by address.
func (c *Checker) attach(s *reconcile.Sandbox) {
	for n, i := range s.Interfaces {
		if i.Virtual() {
			continue
		}
		s.Interfaces[n].Unhooked = ""
		if err := c.attachOrWait(s.ID, i.Index); err != nil && !errors.Is(err, datapath.ErrNoDevice) {
			s.Interfaces[n].Unhooked = fmt.Sprintf("%s: %v", i.Name, err)
		}
	}
}

func (c *Checker) attachOrWait(id string, ifindex int) error {
	if !c.backoff.waiting(id, time.Now()) {
		return c.Datapath.Attach(ifindex)
	}
	err := c.Datapath.CheckOrder(ifindex)
	if err == nil && !c.Datapath.Attached(ifindex) {
		err = errors.New("a hook is missing")
	}
	if err != nil {
		return fmt.Errorf("%w; that keeps happening, so Latch waits before it attaches again", err)
	}
	return nil
}

func hasUnhooked(s *reconcile.Sandbox) bool {
	return slices.ContainsFunc(s.Interfaces, func(i reconcile.Interface) bool { return i.Unhooked != "" })
}

// replace gives the loop a new version of a sandbox. The loop reports a failure, and tries again.
func (c *Checker) replace(ctx context.Context, s *reconcile.Sandbox) {
	_ = c.Loop.Edit(ctx, func(e *reconcile.Editor) { e.Replace(s) })
}

// applyAdoption carries out what the adopter has found, unless a CNI call has come first.
func (c *Checker) applyAdoption(ctx context.Context, change adoption) {
	var applied atomic.Bool // the loop may get to it after ctx has ended
	err := c.Loop.Edit(ctx, func(e *reconcile.Editor) { applied.Store(change.apply(e)) })
	if err == nil && applied.Load() && !change.remove {
		c.activate(ctx, change.sandbox.Copy(), true)
	}
}
