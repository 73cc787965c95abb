package endpoint

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// Checker makes the node what it should be, at each interval. It clears away
// sandboxes whose veths have gone, repairs the others, and adopts pods that no ADD announced.
type Checker struct {
	*Node
	adopter adopter
	seeder  seeder
	workers sync.WaitGroup
	// reseed has the sandboxes that have yet to be seeded since the verdict's hook was lost.
	reseed map[string]bool
	// reserved has each sandbox's first veth, as it was when its MAC addresses were reserved.
	reserved map[string]podnet.Veth
	// seeding spaces the tries at each sandbox whose seeding fails.
	seeding retries[string]
	backoff backoff
	// wake starts a check before its time.
	wake chan struct{}
}

// NewChecker returns a node's checker.
func NewChecker(n *Node) *Checker {
	return &Checker{Node: n, adopter: adopter{Node: n}, seeder: seeder{Node: n}, reseed: map[string]bool{}, reserved: map[string]podnet.Veth{}, wake: make(chan struct{}, 1)}
}

// Run takes over from the last daemon once the loop has the cluster, and checks
// until ctx ends. Hooks are repaired even while the source cannot be read.
func (c *Checker) Run(ctx context.Context) {
	var watcher sync.WaitGroup
	watcher.Go(func() { c.watchVeths(ctx) })
	defer watcher.Wait()
	defer c.workers.Wait()
	for tried := false; ; {
		wait, cancel := context.WithTimeout(ctx, c.adopter.untilNextCheck())
		go func() {
			select {
			case <-c.wake:
				cancel()
			case <-wait.Done():
			}
		}()
		s, _ := c.Loop.Await(wait, func(s *reconcile.Snapshot) bool { return s.Stage == reconcile.Loaded && !tried })
		cancel()
		if ctx.Err() != nil {
			return
		}
		if s.Stage == reconcile.Loaded {
			tried, c.adopter.err = true, c.takeOver(ctx, s)
		}
		c.Health.Report(health.Interfaces, c.check(ctx, c.Loop.Snapshot()))
	}
}

func (c *Checker) check(ctx context.Context, s *reconcile.Snapshot) error {
	defer c.Health.Watch(health.Interfaces)()
	// After the snapshot, so that a veth which the listing lacks has really gone.
	veths, err := podnet.ListVeths()
	if err != nil {
		return err
	}
	written, err := c.Datapath.Endpoints()
	if err != nil {
		return err
	}
	_ = c.repairNode(s.InForce() || len(written) > 0) // Health has the errors
	if c.verdictLost.Swap(false) {
		for _, sandbox := range s.Sandboxes {
			c.reseed[sandbox.ID] = true
		}
	}

	c.seeder.forget()
	var errs []error
	for _, sandbox := range s.Sandboxes {
		// Until a veth has its entry, a hook there would drop everything.
		canHook := !slices.ContainsFunc(sandbox.Interfaces, func(i reconcile.Interface) bool { return written[i.Index].Owner == 0 })
		// An adoption ends with a commit.
		canHook = canHook && (sandbox.Phase != reconcile.Learning || s.InForce())
		errs = append(errs, c.checkSandbox(ctx, sandbox, veths, canHook))
	}
	if s.InForce() && c.Health.Err(health.Verdict) == nil {
		c.adopt(ctx, veths)
	}
	c.report()
	return errors.Join(append(errs, c.Datapath.DropDeadLinks(func(index int) bool { return veths[index].Index != 0 }))...)
}

// checkSandbox compares a sandbox with the node, and leaves any repair to a worker.
func (c *Checker) checkSandbox(ctx context.Context, s *reconcile.Sandbox, veths podnet.Veths, canHook bool) error {
	lock := c.lockOf(s)
	if !lock.TryLock() {
		return nil // a CNI call or a worker is at it
	}
	if c.Loop.Snapshot().Sandboxes.Get(s.ID) != s {
		lock.Unlock()
		return nil // it has changed since the listing
	}
	now, err := c.observe(s, veths)
	lost := now != nil && canHook && (c.reseed[s.ID] || c.MissingHooks(now) != nil && !hasUnhooked(now))
	if lost {
		now.Phase = now.Phase.After(reconcile.HookLost)
		delete(c.reseed, s.ID)
	}
	seed := now != nil && canHook && now.Phase != reconcile.Active && (lost || now.Unseeded == "" || c.seeding.due(s.ID))
	switch {
	case now == nil:
		c.Log.Info("cleared away an endpoint whose veth has gone", "pod", s.Pod.Key)
		c.work(lock, func() { _ = c.Loop.Edit(ctx, func(e *reconcile.Editor) { c.remove(e, s) }) }) // the loop reports a failure
	case seed || canHook && hasUnhooked(now):
		c.work(lock, func() { c.activate(ctx, now, seed) })
	case now.Bypass != s.Bypass || !slices.EqualFunc(now.Interfaces, s.Interfaces, func(a, b reconcile.Interface) bool { return a.Veth == b.Veth }):
		c.work(lock, func() { c.replace(ctx, now) })
	default:
		lock.Unlock()
	}
	return err
}

// observe returns a copy of a sandbox as it now is, or nil if it has gone.
func (c *Checker) observe(s *reconcile.Sandbox, veths podnet.Veths) (*reconcile.Sandbox, error) {
	now := s.Copy()
	now.Interfaces = nil
	for _, i := range s.Interfaces {
		// A veth that is only renamed still has its hooks.
		if veth := veths[i.Index]; i.SameNumbers(veth) && (veth.Name == i.Name || c.Datapath.Hooked(i.Index)) {
			i.Veth = veth
		} else if !i.Virtual() {
			continue
		}
		now.Interfaces = append(now.Interfaces, i)
	}
	if len(now.Interfaces) == 0 || now.Interfaces[0].Virtual() != s.Interfaces[0].Virtual() {
		return nil, nil
	}
	if now.Netns() == podnet.NoNetns {
		now.Bypass = c.bypassOf(now, nil)
		return now, nil
	}
	network, err := podnet.InspectLinks(now.Netns(), veths.At)
	switch {
	case errors.Is(err, podnet.ErrNoNamespace):
		return nil, nil
	case err != nil:
		return now, fmt.Errorf("pod %s: %w", s.Pod.Key, err)
	}
	// A veth that is newer than the listing would pass for one that leads elsewhere.
	if len(network.Others) > 0 {
		if again, err := podnet.InspectLinks(now.Netns(), podnet.VethAt); err == nil {
			network = again
		}
	}
	network = c.withoutListed(now.Pod, network)
	now.Bypass = c.bypassOf(now, network)
	// Only once, or a pod that changed its MAC address could take a neighbour's entry.
	if first := now.Interfaces[0].Veth; c.reserved[s.ID] != first {
		err = reserveMACs(network)
		if err == nil {
			c.reserved[s.ID] = first
		}
	}
	for _, i := range network.Veths {
		err = errors.Join(err, c.Datapath.CheckShaping(i.Veth.Index, i.Veth.Name))
	}
	if err != nil {
		return now, fmt.Errorf("pod %s: %w", s.Pod.Key, err)
	}
	return now, nil
}

// work runs f in the background, and then releases the lock, which the caller has taken.
func (c *Checker) work(lock *sync.Mutex, f func()) {
	c.workers.Go(func() {
		defer lock.Unlock()
		f()
	})
}

func (c *Checker) adopt(ctx context.Context, veths podnet.Veths) {
	changes, err := c.adopter.search(c.Loop.Snapshot(), veths)
	for _, change := range changes {
		lock := c.lockOf(change.sandbox)
		if lock.TryLock() {
			c.work(lock, func() { c.applyAdoption(ctx, change) })
		}
	}
	c.adopter.err = err
	if !c.Health.HasStarted() {
		c.workers.Wait()
		c.report()
		c.Store.Save()
		c.Health.Start()
		c.Log.Info("ready", "endpoints", len(c.Loop.Snapshot().Sandboxes))
	}
}

// report lists the jobs that keep failing, and forgets the sandboxes that have gone.
func (c *Checker) report() {
	sandboxes := c.Loop.Snapshot().Sandboxes
	hooks, adoption := []error{}, []error{c.adopter.err}
	for _, s := range sandboxes {
		for _, i := range s.Interfaces {
			if i.Unhooked != "" {
				hooks = append(hooks, fmt.Errorf("pod %s: %s", s.Pod.Key, i.Unhooked))
			}
		}
		if s.Unseeded != "" {
			adoption = append(adoption, fmt.Errorf("pod %s: %s", s.Pod.Key, s.Unseeded))
		}
	}
	c.Health.Report(health.Hooks, errors.Join(hooks...))
	c.Health.Report(health.Adoption, errors.Join(adoption...))
	maps.DeleteFunc(c.reseed, func(id string, _ bool) bool { return sandboxes.Get(id) == nil })
	maps.DeleteFunc(c.reserved, func(id string, _ podnet.Veth) bool { return sandboxes.Get(id) == nil })
	c.seeding.keep(func(id string) bool { return sandboxes.Get(id) != nil && sandboxes.Get(id).Unseeded != "" })
	c.Store.Restore()
}
