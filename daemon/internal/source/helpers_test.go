package source

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t testing.TB, path, text string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(text), 0o644))
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// recorder runs a Source until the test ends, and keeps its updates.
type recorder struct {
	Source
	t testing.TB
	// gate holds apply back while it is locked.
	gate sync.Mutex

	mu      sync.Mutex
	updates []string
}

func record(t testing.TB, source Source) *recorder {
	r := &recorder{Source: source, t: t}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() {
		done <- source.Run(ctx, func(u cluster.Update) {
			r.mu.Lock()
			r.updates = append(r.updates, "["+summary(u)+"]")
			r.mu.Unlock()
			r.gate.Lock()
			defer r.gate.Unlock()
		})
	}()
	t.Cleanup(func() { cancel(); must(t, <-done) })
	return r
}

func (r *recorder) take() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	taken := strings.Join(r.updates, " ")
	r.updates = nil
	return taken
}

// flushed checks the updates since the last check, as they stand after Flush.
func (r *recorder) flushed(want string) {
	r.t.Helper()
	must(r.t, r.Flush(r.t.Context()))
	if got := r.take(); got != want {
		r.t.Fatalf("updates = %q, want %q; problems: %q", got, want, r.Status().Problems)
	}
}

// next waits for an update that comes unasked, and checks it.
func (r *recorder) next(want string) {
	r.t.Helper()
	var got string
	eventually(r.t, "the update "+want+" comes", func() bool { got = r.take(); return got != "" })
	if got != want {
		r.t.Fatalf("updates = %q, want %q", got, want)
	}
}

// hasProblem reports whether a problem contains text.
func (r *recorder) hasProblem(text string) bool {
	return strings.Contains(strings.Join(r.Status().Problems, "\n"), text)
}

func (r *recorder) healthy() bool {
	status := r.Status()
	return status.Synced && status.StaleSince.IsZero() && len(status.Problems) == 0
}
