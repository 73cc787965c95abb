package main

import (
	"context"
	"os"
	"runtime/debug"
)

// tuneMemory trades a little CPU for memory, of which a node has less to spare.
func tuneMemory(ctx context.Context, started <-chan struct{}) {
	collectAt := func(growth int) {
		if os.Getenv("GOGC") == "" {
			debug.SetGCPercent(growth)
		}
	}
	collectAt(50)
	select {
	case <-started:
		// Loading the programs and the first list leave much behind.
		collectAt(25)
		debug.FreeOSMemory()
	case <-ctx.Done():
	}
}
