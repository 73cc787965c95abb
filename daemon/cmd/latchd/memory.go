package main

import (
	"context"
	"os"
	"runtime/debug"

	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// tuneCollector trades a little CPU for memory, of which a node has less to spare.
func tuneCollector(ctx context.Context, loop *reconcile.Loop) {
	collectAt(40) // while listing, which keeps less than the first commit does
	_, _ = loop.Await(ctx, func(s *reconcile.Snapshot) bool { return s.Stage >= reconcile.Loaded })
	collectAt(10) // the peak is here
	_, _ = loop.Await(ctx, func(s *reconcile.Snapshot) bool { return s.Stage == reconcile.Writing })
	collectAt(25)
	debug.FreeOSMemory()
}

// collectAt sets by how many percent the heap grows between collections.
func collectAt(growth int) {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(growth)
	}
}
