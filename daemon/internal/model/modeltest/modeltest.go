// Package modeltest helps to test a model.Source.
package modeltest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

// Recorder runs a Source until the test ends, and keeps its updates.
type Recorder struct {
	model.Source
	// Gate holds apply back while it is locked.
	Gate sync.Mutex

	t       testing.TB
	mu      sync.Mutex
	updates []string
}

// Record starts a source.
func Record(t testing.TB, source model.Source) *Recorder {
	r := &Recorder{Source: source, t: t}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() {
		applied := false
		done <- source.Run(ctx, func(u model.Update) {
			if applied && u.Empty() {
				return
			}
			applied = true
			r.mu.Lock()
			r.updates = append(r.updates, "["+Summary(u)+"]")
			r.mu.Unlock()
			r.Gate.Lock()
			defer r.Gate.Unlock()
		})
	}()
	t.Cleanup(func() { cancel(); must.NoError(t, <-done) })
	return r
}

// Take returns the summaries of the updates since the last check.
func (r *Recorder) Take() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	taken := strings.Join(r.updates, " ")
	r.updates = nil
	return taken
}

// Flushed checks the updates since the last check, as they stand after Flush.
func (r *Recorder) Flushed(want string) {
	r.t.Helper()
	must.NoError(r.t, r.Flush(r.t.Context()))
	if got := r.Take(); got != want {
		r.t.Fatalf("updates = %q, want %q; problems: %q", got, want, r.Status().Problems)
	}
}

// Next waits for an update that comes unasked, and checks it.
func (r *Recorder) Next(want string) {
	r.t.Helper()
	var got string
	must.Become(r.t, "the update "+want+" comes", func() bool { got = r.Take(); return got != "" })
	if got != want {
		r.t.Fatalf("updates = %q, want %q", got, want)
	}
}

// HasProblem reports whether a problem contains text.
func (r *Recorder) HasProblem(text string) bool {
	return strings.Contains(strings.Join(r.Status().Problems, "\n"), text)
}

// Healthy reports whether the source is in sync and has no problem.
func (r *Recorder) Healthy() bool {
	status := r.Status()
	return status.Synced && status.StaleSince.IsZero() && len(status.Problems) == 0
}

// Summary names the objects of an update, with a minus before each deletion.
func Summary(u model.Update) string {
	all := slices.Concat(names("namespace", u.Namespaces), names("node", u.Nodes), names("pod", u.Pods), names("policy", u.Policies), names("service", u.Services))
	return strings.Join(all, ", ")
}

func names[K comparable, V any](kind string, objects map[K]*V) []string {
	var all []string
	for key, object := range objects {
		words := strings.Fields(fmt.Sprint(key)) // a policy's starts with its kind
		if name := kind + " " + words[len(words)-1]; object == nil {
			all = append(all, "-"+name)
		} else {
			all = append(all, name)
		}
	}
	slices.Sort(all)
	return all
}
