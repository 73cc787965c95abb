// Package must has the helpers that end a test, a demo or a benchmark when a step fails.
package must

import (
	"fmt"
	"os"
	"strconv"
	"time"
)

// T is the part of testing.T that the helpers need.
type T interface {
	Helper()
	Fatalf(format string, args ...any)
}

// NoError ends the test if err is not nil.
func NoError(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Get returns the value of a call that cannot fail with the test's input.
func Get[V any](value V, err error) V {
	if err != nil {
		panic(err)
	}
	return value
}

// Scale stretches a wait by the factor $LATCH_SLOW, for slow machines.
func Scale(d time.Duration) time.Duration {
	if factor, err := strconv.ParseFloat(os.Getenv("LATCH_SLOW"), 64); err == nil && factor > 0 {
		return time.Duration(float64(d) * factor)
	}
	return d
}

// Patience is how long to wait for something that should happen.
func Patience() time.Duration { return Scale(time.Minute) }

// Eventually ends the test unless check returns nil within Patience.
func Eventually(t T, check func() error) {
	t.Helper()
	Within(t, Patience(), check)
}

// Within ends the test unless check returns nil within timeout.
func Within(t T, timeout time.Duration, check func() error) {
	t.Helper()
	NoError(t, Poll(timeout, check))
}

// Become is Eventually for a condition, which what describes.
func Become(t T, what string, holds func() bool) {
	t.Helper()
	Eventually(t, func() error {
		if !holds() {
			return fmt.Errorf("waiting until %s", what)
		}
		return nil
	})
}

// Poll calls check until it returns nil, and gives up with its last error after timeout.
func Poll(timeout time.Duration, check func() error) error {
	deadline := time.Now().Add(timeout)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		err := check()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("still after %v: %w", timeout, err)
		}
		time.Sleep(Scale(pause))
	}
}
