package cli

import (
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

// heapFloor is how much memory an analysis may take before any is collected.
const heapFloor = 192 << 20

// collectLate saves a quarter of the time to read many manifests, which makes much garbage and keeps little.
var collectLate = sync.OnceFunc(func() {
	if os.Getenv("GOGC")+os.Getenv("GOMEMLIMIT") == "" {
		percent := debug.SetGCPercent(-1)
		debug.SetMemoryLimit(heapFloor)
		restoreCollector(percent)
	}
})

// restoreCollector restores the GC percentage once that would leave more room than the floor does.
func restoreCollector(percent int) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	if live[0].Value.Uint64() < heapFloor/2 {
		// Look again after the next collection.
		runtime.AddCleanup(new(*int), restoreCollector, percent)
		return
	}
	debug.SetGCPercent(percent)
	debug.SetMemoryLimit(math.MaxInt64)
}
