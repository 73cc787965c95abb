// Package health keeps track of the daemon's jobs that fail, and says from that whether it can serve.
package health

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/latch-policy/latch/internal/printable"
)

// Job is something that the daemon does again and again. Its text begins a problem's line.
type Job string

// While one of these fails, the daemon cannot enforce or cannot serve ADD.
const (
	Policy  Job = "policy"
	Verdict Job = "verdict"
	Pins    Job = "pins"
	RunDir  Job = "run directory"
)

// These can fail while the daemon goes on enforcing and serving.
const (
	Interfaces   Job = "interfaces"
	Hooks        Job = "hooks"
	Adoption     Job = "adoption"
	Records      Job = "records"
	Limits       Job = "limits"
	Labels       Job = "labels"
	Services     Job = "services"
	Summaries    Job = "summaries"
	Rejecting    Job = "reject"
	Publishing   Job = "publish"
	NodeAddrs    Job = "node addresses"
	Reporting    Job = "report addresses"
	Sweep        Job = "sweep"
	DNSSnooping  Job = "domain names"
	LearnedNames Job = "learned names"
	ManifestList Job = "manifest list"
	FlowLog      Job = "flow log"
)

var vital = []Job{Policy, Verdict, Pins, RunDir}

// ErrNotReady is wrapped by every reason why ADD cannot be served.
var ErrNotReady = errors.New("latchd is not ready")

// stuckAfter is far longer than any commit or check takes.
const stuckAfter = 2 * time.Minute

// Health is safe for concurrent use, and no method blocks.
type Health struct {
	// Adoptions and Repairs count since the daemon started.
	Adoptions, Repairs atomic.Uint64

	log     *slog.Logger
	started chan struct{}

	mu       sync.Mutex
	problems map[Job]error
	running  map[Job]time.Time
}

// New returns the health of a daemon that has yet to start.
func New(log *slog.Logger) *Health {
	return &Health{log: log, started: make(chan struct{}), problems: map[Job]error{}, running: map[Job]time.Time{}}
}

// Report keeps a job's error until the job succeeds, and logs it once.
func (h *Health) Report(job Job, err error) {
	h.mu.Lock()
	old := h.problems[job]
	if err == nil {
		delete(h.problems, job)
	} else {
		h.problems[job] = err
	}
	h.mu.Unlock()
	if err != nil && (old == nil || old.Error() != err.Error()) {
		h.log.Error("problem", "job", job, "error", err)
	}
}

// Err returns what a job last reported.
func (h *Health) Err(job Job) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.problems[job]
}

// Problems returns a line for each job that failed when it last ran.
func (h *Health) Problems() (lines []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, job := range slices.Sorted(maps.Keys(h.problems)) {
		lines = append(lines, printable.Text(fmt.Sprintf("%s: %v", job, h.problems[job])))
	}
	return lines
}

// Watch makes Live fail if end is not called in good time.
func (h *Health) Watch(job Job) (end func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.running[job] = time.Now()
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.running, job)
	}
}

// Repeat runs a job at an interval and reports each outcome, until ctx ends.
func (h *Health) Repeat(ctx context.Context, job Job, interval time.Duration, run func() error) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(interval):
			h.Report(job, run())
		}
	}
}

// Live fails if a job without which the daemon is of no use has failed, or if any is stuck.
func (h *Health) Live() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, job := range vital {
		if err := h.problems[job]; err != nil {
			return fmt.Errorf("%w: %s: %w", ErrNotReady, job, err)
		}
	}
	for job, since := range h.running {
		if time.Since(since) > stuckAfter {
			return fmt.Errorf("%w: %s: stuck since %s", ErrNotReady, job, since.Format(time.RFC3339))
		}
	}
	return nil
}

// WantsRestart is Live, except while the pins are lost: the daemon's descriptors are then all that keeps the programs attached.
func (h *Health) WantsRestart() error {
	if h.Err(Pins) == nil {
		return h.Live()
	}
	return nil
}

// Ready is Live, and also fails until Start.
func (h *Health) Ready() error {
	if err := h.Live(); err != nil || h.HasStarted() {
		return err
	}
	return fmt.Errorf("%w: it is starting", ErrNotReady)
}

// Start says, once, that the kernel has the whole cluster and that the running pods have been adopted.
func (h *Health) Start() { close(h.started) }

// HasStarted reports whether Start has been called.
func (h *Health) HasStarted() bool {
	select {
	case <-h.started:
		return true
	default:
		return false
	}
}
