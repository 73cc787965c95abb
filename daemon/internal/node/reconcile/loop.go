// Package reconcile has the loop that is the only writer of policy. It takes
// events from a queue, compiles, commits, and publishes a read-only snapshot.
package reconcile

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/health"
)

// Config is what an operator can choose.
type Config struct {
	Node string
	// RoutingNamespaces have pods that may send from any address.
	RoutingNamespaces []string
	Audit             bool
	// DenyAction is for the namespaces that have no label for it.
	DenyAction string
	// CheckInterval is how often a failed commit is tried again.
	CheckInterval time.Duration
}

// Loop keeps the kernel in step with the source's cluster and the node's
// sandboxes. Its methods are safe for concurrent use, and none delays it.
type Loop struct {
	config Config
	health *health.Health
	log    *slog.Logger

	queue            queue
	snapshot         atomic.Pointer[Snapshot]
	began            atomic.Pointer[time.Time] // of the step under way, if any
	sandboxesChanged chan struct{}
	versionsChanged  chan struct{}

	// Only Run uses these.
	stage    Stage
	versions Versions // of the updates taken so far, some of which the interval may hold
	editor   Editor
	interval interval
	writer   writer
	warnings warnings
}

// New returns a loop that writes nothing until it has had the cluster and a call of Open.
// record puts an Event on an object.
func New(config Config, dp *datapath.Datapath, names Names, record func(model.Event), h *health.Health, log *slog.Logger) *Loop {
	state := model.NewState()
	state.AuditAll, state.Here = config.Audit, config.Node
	l := &Loop{
		config: config, health: h, log: log,
		queue:            queue{wake: make(chan struct{}, 1)},
		sandboxesChanged: make(chan struct{}, 1),
		versionsChanged:  make(chan struct{}, 1),
		editor:           Editor{state: state},
		warnings:         warnings{health: h, record: record, modes: map[model.ObjectID]model.Event{}, naming: map[model.ObjectID]*model.Policy{}},
		writer: writer{
			datapath: dp, names: names, routing: config.RoutingNamespaces, denyAction: config.DenyAction,
			compiler: compile.New(dp.Salt(), dp.RowBudget(), dp.AddressRoom()),
		},
	}
	l.snapshot.Store(&Snapshot{Model: state.Clone(), Compiled: l.writer.compiler.Result(), superseded: make(chan struct{})})
	return l
}

// checksPerRetry spaces the attempts to compile what did not fit, which are costly.
const checksPerRetry = 15

// Run takes events until ctx ends. All that came during one commit go into the next.
func (l *Loop) Run(ctx context.Context) {
	check := time.NewTicker(l.config.CheckInterval)
	defer check.Stop()
	retry := time.NewTicker(checksPerRetry * l.config.CheckInterval)
	defer retry.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-l.queue.wake:
		case <-l.interval.over:
			l.apply(l.interval.end())
			l.queue.push(event{})
		case <-retry.C:
			due := l.writer.compiler.Retry()
			if !due {
				continue
			}
			l.queue.push(event{})
		case <-check.C:
			l.warnings.checkServices(l.editor.state)
			if !l.needsRewrite() {
				continue
			}
			l.writer.inSync = false
			l.queue.push(event{})
		}
		l.step()
	}
}

func (l *Loop) needsRewrite() bool {
	if l.stage != Writing || !l.writer.inSync {
		return l.stage == Writing
	}
	changed := l.writer.endpointsChanged()
	if changed {
		l.log.Warn("another program has changed the map of endpoints, so the maps are written again")
		l.health.Repairs.Add(1)
	}
	return changed
}

func (l *Loop) step() {
	events, number := l.queue.take()
	if len(events) == 0 {
		return
	}
	defer l.health.Watch(health.Policy)()
	l.began.Store(new(time.Now()))
	defer l.began.Store(nil)
	var released []string
	for i, e := range events {
		if e.adding != "" && l.interval.holdsPolicyOf(e.adding) {
			released = append(released, e.adding)
		}
		l.handle(e)
		events[i] = event{} // the first update is as large as the model
	}
	var err error
	if l.stage == Writing {
		incremental := l.writer.inSync
		err = l.writer.commit(l.editor.state, l.editor.sandboxes, l.editor.changed)
		l.editor.changed = false
		l.health.Report(health.Policy, err)
		l.warnings.compiled(l.writer.compiler.Result())
		if incremental && l.writer.compiler.Costly() {
			l.interval.start()
			l.interval.costly = append(l.interval.costly, released...)
		}
	}
	l.publish(number, err)
}

func (l *Loop) handle(e event) {
	if e.update != nil {
		l.apply(l.interval.admit(&l.editor, *e.update))
		l.stage, l.versions = max(l.stage, Loaded), l.versions.advanced(*e.update)
	}
	if e.adding != "" {
		l.apply(l.interval.release(e.adding))
	}
	if e.edit != nil {
		e.edit(&l.editor)
	}
	if e.open {
		l.stage = Writing
	}
}

func (l *Loop) apply(update model.Update) {
	l.editor.apply(update)
	l.warnings.objectsChanged(update)
}

func (l *Loop) publish(number uint64, err error) {
	last := l.Snapshot()
	next := &Snapshot{
		Number: number, Complete: last.Complete, Stage: l.stage, Err: err, Epoch: l.writer.datapath.Epoch(),
		Model: l.editor.state.Clone(), Sandboxes: l.editor.sandboxes, Compiled: l.writer.compiler.Result(), Faulty: l.warnings.faulty,
		interfaces: l.writer.interfaces, costly: l.interval.costly, superseded: make(chan struct{}),
	}
	if l.interval.held.Empty() {
		next.Complete = number
	}
	next.Versions = l.inKernel(last, next)
	l.snapshot.Store(next)
	close(last.superseded)
	if len(l.versionsChanged) == 0 && !maps.Equal(last.Versions, next.Versions) {
		l.versionsChanged <- struct{}{}
	}
	if len(l.sandboxesChanged) == 0 && !slices.Equal(last.Sandboxes, next.Sandboxes) {
		l.sandboxesChanged <- struct{}{}
	}
}
