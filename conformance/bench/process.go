package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// cpuSeconds is the CPU time that all of a process's threads have had.
func cpuSeconds(t lab.T, pid int) float64 {
	const scheduledTime = 2 // the kind of clock, as clock_getcpuclockid(3) names it
	var now unix.Timespec
	must.NoError(t, unix.ClockGettime(int32(^pid<<3|scheduledTime), &now))
	return float64(now.Nano()) / 1e9
}

// numberAfter reads a field of a file in /proc, and is zero if there is none.
func numberAfter(text []byte, field string) (n float64) {
	_, rest, _ := strings.Cut(string(text), field+":")
	_, _ = fmt.Sscan(rest, &n)
	return n
}

// statusMebibytes reads a size, such as VmRSS, from a process's status.
func statusMebibytes(t lab.T, pid int, field string) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	must.NoError(t, err)
	kibibytes := numberAfter(status, field)
	if kibibytes == 0 {
		t.Fatalf("process %d has no %s", pid, field)
	}
	return kibibytes / 1024
}

// mapMebibytes is what the kernel charges for all the maps that a process has open.
func mapMebibytes(t lab.T, pid int) (sum float64) {
	files, err := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", pid))
	must.NoError(t, err)
	seen := map[float64]bool{0: true}
	for _, file := range files {
		info, _ := os.ReadFile(file) // it may have been closed since
		if id := numberAfter(info, "map_id"); !seen[id] {
			seen[id], sum = true, sum+numberAfter(info, "memlock")/(1<<20)
		}
	}
	if sum == 0 {
		t.Fatalf("process %d has no maps", pid)
	}
	return sum
}
