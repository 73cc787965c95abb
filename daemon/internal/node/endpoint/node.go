// Package endpoint does the slow work on one pod's sandbox: inspecting,
// attaching, adopting and repairing it. That work runs outside the reconcile
// loop and under a lock for that sandbox alone, so one pod's failure delays no other.
package endpoint

import (
	"errors"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// Config is what an operator can choose.
type Config struct {
	// NetnsDirs are where the runtime mounts sandboxes' network namespaces.
	NetnsDirs     []string
	CheckInterval time.Duration
	OutsidePolicy model.OutsidePolicy
}

// Node is what the CNI calls and the periodic check share. The sandboxes themselves are the loop's.
type Node struct {
	Config
	Loop     *reconcile.Loop
	Datapath *datapath.Datapath
	Source   model.Source
	Store    *Store
	Health   *health.Health
	Log      *slog.Logger

	locks locks
	// departed has the pods whose sandbox has gone, and whose status may still list its addresses.
	departed podSet
	// verdictLost is set when any pod may have opened connections that have no flow.
	verdictLost atomic.Bool
}

// repairNode puts back the pins and the verdict's hook, which every pod depends on.
func (n *Node) repairNode(attachVerdict bool) error {
	restored, pinErr := n.Datapath.RestorePins()
	n.Health.Report(health.Pins, pinErr)
	if restored > 0 {
		n.Log.Warn("pinned again what had lost its pin", "pins", restored)
		n.Health.Repairs.Add(1)
	}
	if !attachVerdict {
		return pinErr
	}
	lost, err := n.Datapath.AttachVerdict()
	n.Health.Report(health.Verdict, err)
	if lost {
		n.verdictLost.Store(true)
	}
	if lost && err == nil {
		n.repaired("the verdict's hook was missing, or a veth's while no daemon ran")
	}
	return errors.Join(pinErr, err)
}

func (n *Node) repaired(cause string) {
	n.Log.Warn("repaired a lost hook", "cause", cause)
	n.Health.Repairs.Add(1)
}

// locks has a lock for each network namespace, by the node's number for it. The kernel reuses those numbers.
type locks struct {
	mu      sync.Mutex
	byNetns map[int]*sync.Mutex
}

func (l *locks) of(netnsID int) *sync.Mutex {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byNetns == nil {
		l.byNetns = map[int]*sync.Mutex{}
	}
	if l.byNetns[netnsID] == nil {
		l.byNetns[netnsID] = &sync.Mutex{}
	}
	return l.byNetns[netnsID]
}

// lockOf returns the lock for a sandbox. One without a namespace has a lock of its own.
func (n *Node) lockOf(s *reconcile.Sandbox) *sync.Mutex {
	if s.Interfaces[0].Virtual() {
		return n.locks.of(s.Interfaces[0].Index)
	}
	return n.locks.of(s.Netns())
}

// podSet is safe for concurrent use. The zero value is empty.
type podSet struct {
	mu   sync.Mutex
	pods map[model.PodID]bool
}

func (s *podSet) add(id model.PodID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pods == nil {
		s.pods = map[model.PodID]bool{}
	}
	s.pods[id] = true
}

func (s *podSet) has(id model.PodID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pods[id]
}

func (s *podSet) keep(wanted func(model.PodID) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.pods, func(id model.PodID, _ bool) bool { return !wanted(id) })
}
