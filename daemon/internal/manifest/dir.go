package manifest

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/latch-policy/latch/daemon/internal/model"
)

const (
	// settleTime is how long an editor may take to save: while it does, the
	// file can be absent, empty or open.
	settleTime      = 500 * time.Millisecond
	awaitedPodDelay = 25 * time.Millisecond
	// pollInterval catches what no watch reports, such as a change behind a symbolic link.
	pollInterval  = time.Second
	retryInterval = 10 * time.Millisecond
)

// Dir is a Source that follows a directory of manifests. A file takes effect
// whole or not at all, and a bad one leaves its last good objects in force.
type Dir struct {
	dir     string
	log     *slog.Logger
	flushes chan chan<- struct{}
	// inherited is the last daemon's Used.
	inherited []string

	// These belong to Run.
	files map[string]*file
	dirs  []string
	// dirty is set while the files hold something that commit has not settled.
	dirty bool
	// heldSince is when the oldest change that commit holds back began, or zero.
	heldSince time.Time
	// refused has an error for each file whose latest version is not in force.
	refused []string
	// services are those that the model has.
	services map[model.Key]*model.Service

	mu      sync.Mutex
	objects objectSet
	used    []string
	status  model.SourceStatus
}

// NewDir returns a Source for the manifests in and below dir.
func NewDir(dir string, log *slog.Logger) *Dir {
	return &Dir{
		dir:     dir,
		log:     log,
		flushes: make(chan chan<- struct{}),
		files:   map[string]*file{},
		dirty:   true,
		status:  model.SourceStatus{Name: dir, AllServices: true},
	}
}

// Used returns the files whose objects are in force. The next daemon needs it to
// tell a manifest that has been overwritten from a file that never was one.
func (d *Dir) Used() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.used
}

// Inherit takes the last daemon's Used. Call it before Run.
func (d *Dir) Inherit(used []string) { d.inherited, d.used = used, used }

// flush is a caller of Flush, who waits for the changes that the scan after its call found.
type flush struct {
	done chan<- struct{}
	scan time.Time
}

// Run implements Source.
func (d *Dir) Run(ctx context.Context, apply func(model.Update)) error {
	// Without inotify, polling finds the same changes, only later.
	var events <-chan fsnotify.Event
	var overflows <-chan error
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		d.log.Warn("cannot watch the manifests, so polling them", "error", err)
	} else {
		defer watcher.Close()
		events, overflows = watcher.Events, watcher.Errors
	}
	timer := time.NewTimer(0)
	defer timer.Stop()
	var waiting []flush
	for {
		var callers []chan<- struct{}
		select {
		case <-ctx.Done():
			return nil
		case <-events:
			drain(events)
		case <-overflows:
		case done := <-d.flushes:
			callers = append(drain(d.flushes), done)
		case <-timer.C:
		}
		now := time.Now()
		for _, done := range callers {
			waiting = append(waiting, flush{done, now})
		}
		unsettled := d.sync(now, len(waiting) > 0, apply)
		waiting = slices.DeleteFunc(waiting, func(w flush) bool {
			served := unsettled.IsZero() || unsettled.After(w.scan)
			if served {
				close(w.done)
			}
			return served
		})
		if watcher != nil {
			for _, dir := range d.dirs {
				_ = watcher.Add(dir)
			}
		}
		if unsettled.IsZero() {
			timer.Reset(pollInterval)
		} else {
			timer.Reset(retryInterval)
		}
	}
}

// drain takes what c has ready.
func drain[T any](c <-chan T) []T {
	var taken []T
	for {
		select {
		case v := <-c:
			taken = append(taken, v)
		default:
			return taken
		}
	}
}

func (d *Dir) report(now time.Time, problems []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, problem := range problems {
		if !slices.Contains(d.status.Problems, problem) {
			d.log.Error("manifest refused", "error", problem)
		}
	}
	if len(problems) > 0 {
		d.status.StaleSince = earliest(d.status.StaleSince, now)
	} else if len(d.status.Problems) > 0 {
		d.log.Info("every manifest is good again")
		d.status.StaleSince = time.Time{}
	}
	d.status.Problems = problems
}

// Flush implements Source. Callers that arrive together share one scan. A bad
// file is no error here: Status has it.
func (d *Dir) Flush(ctx context.Context) error {
	done := make(chan struct{})
	select {
	case d.flushes <- done:
	case <-ctx.Done():
		return ctx.Err()
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Fetch implements Source.
func (d *Dir) Fetch(ctx context.Context, id model.PodID) (*model.Pod, error) {
	if err := d.Flush(ctx); err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.status.Synced {
		return nil, errors.New("the manifests have not yet been read without an error")
	}
	return d.objects[model.ObjectID{Kind: model.KindPod, Key: id.Key}].Pod, nil
}

// Publish implements Source. A directory has nowhere to keep a pod's condition.
func (d *Dir) Publish(context.Context, *model.Pod, model.PodStatus, []netip.Addr) error { return nil }

// ReportAddrs implements Source. Whoever writes the Nodes' manifests lists their addresses.
func (d *Dir) ReportAddrs(context.Context, []netip.Addr) error { return nil }

// Record implements Source. A directory has nowhere to keep Events.
func (d *Dir) Record(model.Event) {}

// Status implements Source.
func (d *Dir) Status() model.SourceStatus {
	d.mu.Lock()
	defer d.mu.Unlock()
	status := d.status
	status.Problems = slices.Clone(status.Problems)
	return status
}
