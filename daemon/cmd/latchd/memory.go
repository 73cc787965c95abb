package main

import (
	"context"
	"os"
	"runtime/debug"
)

// tuneMemory trades a little CPU for memory, of which a node has less to spare.
func tuneMemory(ctx context.Context, started <-chan struct{}) {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
	select {
	case <-started:
		// Loading the programs and the first list leave much behind.
		debug.FreeOSMemory()
	case <-ctx.Done():
	}
}
