package main

import (
	"context"
	"os"
	"runtime/debug"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// thrifty trades a little CPU for memory, of which a node has less to spare.
type thrifty struct{ model.Source }

func (t thrifty) Run(ctx context.Context, apply func(model.Update)) error {
	collectAt(40) // while listing, which keeps less than the first update does
	first := true
	return t.Source.Run(ctx, func(update model.Update) {
		if first {
			first = false
			// The peak is here: the whole cluster is in the update and in the model.
			collectAt(10)
			defer debug.FreeOSMemory()
			defer collectAt(25)
		}
		apply(update)
	})
}

// collectAt sets by how many percent the heap grows between collections.
func collectAt(growth int) {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(growth)
	}
}
