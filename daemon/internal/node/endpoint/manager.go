// Package endpoint keeps this node's sandboxes, and is the one owner of what
// should be in the kernel.
package endpoint

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Config is what an operator can choose.
type Config struct {
	Node, RunDir string
	// NetnsDirs are where the runtime mounts sandboxes' network namespaces.
	NetnsDirs []string
	// RoutingNamespaces have pods that may send from any address.
	RoutingNamespaces            []string
	Audit                        bool
	CheckInterval, SweepInterval time.Duration
}

// Manager joins the source's cluster and the runtime's sandboxes, and keeps the kernel in step.
type Manager struct {
	config   Config
	source   model.Source
	datapath *datapath.Datapath
	store    store
	log      *slog.Logger
	ready    chan struct{} // closed once the kernel has the whole cluster

	// hooks orders all that adds, removes or hooks a sandbox. That can be slow,
	// and changes of policy do not wait for it. Take it before mu.
	hooks  sync.Mutex
	strays strays
	unseen bool // any pod may have connections that have no flow

	mu       sync.Mutex
	state    *model.State
	compiler *compile.Compiler
	records  map[string]*record
	learning map[string]bool      // records being adopted
	unsaved  map[string]bool      // records that the store has wrong
	telling  map[string]bool      // records being published
	loaded   bool                 // state has the whole cluster
	synced   bool                 // and the sandboxes, so the kernel may be written
	written  tables.Tables        // the Endpoints and Locals in the kernel
	unsure   bool                 // the kernel may differ from what was last compiled
	problems map[string]error     // by the job that failed
	refused  map[model.Event]bool // policies that have been reported as too large
	resting  map[string]*rest     // by namespace
	adopted  uint64
	repairs  uint64
}

// New opens the records of an earlier daemon. It writes no policy.
func New(config Config, src model.Source, dp *datapath.Datapath, log *slog.Logger) (*Manager, error) {
	if config.CheckInterval <= 0 || config.SweepInterval <= 0 {
		return nil, errors.New("the check and sweep intervals must be above zero")
	}
	m := &Manager{
		config: config, source: src, datapath: dp, store: storeIn(config.RunDir), log: log,
		ready:    make(chan struct{}),
		state:    model.NewState(),
		compiler: compile.New(dp.Salt(), dp.RowBudget(), dp.AddressRoom()),
		learning: map[string]bool{},
		unsaved:  map[string]bool{},
		telling:  map[string]bool{},
		resting:  map[string]*rest{},
		unsure:   true,
		problems: map[string]error{},
	}
	m.state.AuditAll, m.state.Here = config.Audit, config.Node
	var damaged []error
	var err error
	if m.records, damaged, err = m.store.load(); err != nil {
		return nil, fmt.Errorf("read the endpoint records: %w", err)
	}
	for _, err := range damaged {
		log.Warn("discarded a damaged endpoint record", "error", err)
	}
	if m.written.Endpoints, err = dp.Endpoints(); err != nil {
		return nil, err
	}
	m.obeyDisabledFile()
	return m, nil
}

func storeIn(runDir string) store { return store(filepath.Join(runDir, "endpoints")) }

// Run follows the source and looks after the node until ctx ends.
func (m *Manager) Run(ctx context.Context) error {
	defer m.forgetRests()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return m.source.Run(ctx, m.apply) })
	repeat := func(interval time.Duration, job func()) {
		group.Go(func() error {
			for {
				select {
				case <-ctx.Done():
					return nil
				case <-time.After(interval):
					job()
				}
			}
		})
	}
	repeat(m.config.CheckInterval, m.check)
	repeat(m.config.CheckInterval, func() { m.publishAll(ctx) })
	repeat(m.config.SweepInterval, func() { m.Note("sweep", m.datapath.Sweep()) })
	return group.Wait()
}

// apply takes a change from the source.
func (m *Manager) apply(update model.Update) {
	m.mu.Lock()
	first := !m.loaded
	if m.loaded = true; first {
		m.state.Apply(update)
	} else {
		m.take(update)
		_ = m.write(false) // noted, and tried again by check
	}
	m.mu.Unlock()
	if first {
		m.check()
	}
}

// Change edits the model, and returns once the kernel has the result. Before
// the source has synced it only edits.
func (m *Manager) Change(edit func(*model.State)) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	edit(m.state)
	return m.commit()
}

// commit brings the kernel up to date. If it fails, the last good state stays in force.
func (m *Manager) commit() error { return m.write(true) }

// write is commit for a caller who knows whether a record may have changed.
func (m *Manager) write(records bool) (err error) {
	if !m.synced {
		return nil
	}
	change := m.compiler.Update(m.state)
	m.reportLimits()
	want := m.written
	if records = records || m.unsure || m.compiler.Reassigned(); records {
		want = m.interfaces(tables.New())
	}
	if m.unsure {
		err = m.datapath.Replace(m.interfaces(m.compiler.Tables()))
	} else {
		if records {
			change.Endpoints = tables.DiffMap(m.written.Endpoints, want.Endpoints)
			change.Locals = tables.DiffMap(m.written.Locals, want.Locals)
		}
		if m.compiler.Tight() {
			err = m.datapath.Vacate(change)
		}
		if err == nil {
			err = m.datapath.Apply(change)
		}
	}
	if m.unsure = err != nil; m.unsure {
		err = fmt.Errorf("the kernel still has the last good policy: %w", err)
	} else {
		m.written = want
	}
	m.note("policy", err)
	return err
}

// interfaces adds to t the tables that depend on veths.
func (m *Manager) interfaces(t tables.Tables) tables.Tables {
	salt := compile.Salt(m.datapath.Salt())
	// Of two sandboxes with one address, the older is on its way out.
	holders := map[netip.Addr]*record{}
	for _, r := range m.records {
		owner := salt.Owner(r.Pod.id())
		for _, v := range r.Veths {
			t.Endpoints[v.Index] = tables.Endpoint{
				RuleSets: m.compiler.RuleSets(r.Pod.id()),
				Owner:    owner,
				Pod:      r.Veths[0].Index,
				Bridge:   v.Bridge,
				Routes:   slices.Contains(m.config.RoutingNamespaces, r.Pod.Namespace),
				Learning: m.learning[r.ID],
			}
			for _, addr := range v.Addrs {
				if holder := holders[addr]; holder == nil || r.Since.After(holder.Since) {
					holders[addr], t.Locals[addr] = r, tables.Local{Owner: owner, Ifindex: v.Index}
				}
			}
		}
	}
	return t
}

// Note keeps a job's error for Status until the job succeeds, and logs it once.
func (m *Manager) Note(job string, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.note(job, err)
}

func (m *Manager) note(job string, err error) {
	old := m.problems[job]
	if err == nil {
		delete(m.problems, job)
		return
	}
	m.problems[job] = err
	if old == nil || old.Error() != err.Error() {
		m.log.Error("problem", "job", job, "error", err)
	}
}
