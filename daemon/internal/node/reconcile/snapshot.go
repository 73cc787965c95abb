package reconcile

import (
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Stage is how far the loop has come since the daemon started.
type Stage uint8

// The stages, in order.
const (
	// Loading: the source has yet to send the cluster.
	Loading Stage = iota
	// Loaded: the model has it, and the kernel is left as it was found until Open.
	Loaded
	// Writing: every change goes to the kernel.
	Writing
)

// Snapshot is the node after some number of events. Nothing in it ever
// changes, and it shares with the last one whatever those events left alone.
type Snapshot struct {
	// Number is that of the last event taken. Complete is the last up to which none waits for the minimum commit interval.
	Number, Complete uint64
	Stage            Stage
	// Err is set if the last commit failed. The kernel then has an older policy than Model's.
	Err error
	// Epoch is the kernel's after the last commit.
	Epoch uint64
	// Versions are those that the kernel holds. They stay behind while a change waits, or has failed to commit.
	Versions Versions

	Model     *model.State
	Sandboxes Sandboxes
	Compiled  *compile.Result
	// Faulty are the policies that were not wholly understood.
	Faulty []*model.Policy

	interfaces tables.Tables // Endpoints and Locals
	costly     []string      // the interval's
	superseded chan struct{}
}

// InForce reports whether the kernel has the snapshot.
func (s *Snapshot) InForce() bool { return s.Stage == Writing && s.Err == nil }

// Tables returns what the kernel should hold, apart from learned names.
func (s *Snapshot) Tables() tables.Tables { return withInterfaces(s.Compiled.Tables(), s.interfaces) }

func withInterfaces(t, interfaces tables.Tables) tables.Tables {
	t.Endpoints, t.Locals = interfaces.Endpoints, interfaces.Locals
	return t
}
