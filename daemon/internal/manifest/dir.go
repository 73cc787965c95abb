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

// Dir is a Source that follows a folder of manifests. A file takes effect
// whole or not at all, and a bad one leaves its last good objects in force.
type Dir struct {
	dir     string
	log     *slog.Logger
	flushes chan chan<- struct{}

	// These belong to Run.
	files   map[string]*file
	folders []string
	// dirty is set while the files hold something that commit has not settled.
	dirty bool
	// heldSince is when the oldest change that commit holds back began, or zero.
	heldSince time.Time
	faults    []string

	mu      sync.Mutex
	objects map[model.ObjectID]model.Object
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
		status:  model.SourceStatus{Name: dir},
	}
}

// flush is a caller of Flush, who waits for what was amiss at the scan after its call.
type flush struct {
	done chan<- struct{}
	scan time.Time
}

// Run implements Source.
func (f *Dir) Run(ctx context.Context, apply func(model.Update)) error {
	// Polling alone is slower but as right, so a lack of watches is no failure.
	var events <-chan fsnotify.Event
	var overflows <-chan error
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		f.log.Warn("cannot watch the manifests, so polling them", "error", err)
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
		case done := <-f.flushes:
			callers = append(drain(f.flushes), done)
		case <-timer.C:
		}
		now := time.Now()
		for _, done := range callers {
			waiting = append(waiting, flush{done, now})
		}
		unsettled := f.sync(now, len(waiting) > 0, apply)
		waiting = slices.DeleteFunc(waiting, func(w flush) bool {
			served := unsettled.IsZero() || unsettled.After(w.scan)
			if served {
				close(w.done)
			}
			return served
		})
		if watcher != nil {
			for _, dir := range f.folders {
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

func (f *Dir) report(now time.Time, problems []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, problem := range problems {
		if !slices.Contains(f.status.Problems, problem) {
			f.log.Error("manifest refused", "error", problem)
		}
	}
	if len(problems) > 0 {
		f.status.StaleSince = earliest(f.status.StaleSince, now)
	} else if len(f.status.Problems) > 0 {
		f.log.Info("every manifest is good again")
		f.status.StaleSince = time.Time{}
	}
	f.status.Problems = problems
}

// Flush implements Source. Callers that arrive together share one scan. A bad
// file is no error here: Status has it.
func (f *Dir) Flush(ctx context.Context) error {
	done := make(chan struct{})
	select {
	case f.flushes <- done:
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
func (f *Dir) Fetch(ctx context.Context, id model.PodID) (*model.Pod, error) {
	if err := f.Flush(ctx); err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.status.Synced {
		return nil, errors.New("the manifests have not yet been read without a fault")
	}
	return f.objects[model.ObjectID{Kind: model.KindPod, Key: id.Key}].Pod, nil
}

// Publish implements Source. A folder has no other nodes to tell.
func (f *Dir) Publish(context.Context, *model.Pod, model.PodStatus, []netip.Addr) error { return nil }

// Record implements Source. A folder's author reads the log.
func (f *Dir) Record(model.Event) {}

// Status implements Source.
func (f *Dir) Status() model.SourceStatus {
	f.mu.Lock()
	defer f.mu.Unlock()
	status := f.status
	status.Problems = slices.Clone(status.Problems)
	return status
}
