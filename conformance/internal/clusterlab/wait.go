package clusterlab

import (
	"fmt"
	"testing"
	"time"
)

// Patience is how long the lab waits for anything that must happen.
const Patience = 3 * time.Minute

// Poll calls check until it returns nil, and gives up with its last error after Patience.
func Poll(check func() error) error {
	deadline := time.Now().Add(Patience)
	for {
		err := check()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("still after %v: %w", Patience, err)
		}
		time.Sleep(250 * time.Millisecond)
	}
}

// Eventually ends the test unless check returns nil within Patience.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	Must(t, Poll(check))
}

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
