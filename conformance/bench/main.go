// Bench measures Latch against its targets, with the built programs, in network
// namespaces of its own. It prints one table; docs/performance.md explains it.
package main

import (
	"flag"
	"os"
	"slices"
	"strings"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// A part measures some rows of the table.
type part struct {
	name string
	run  func(t lab.T) []row
}

var parts = []part{
	// First, since a child's peak memory is at least this program's own.
	{"analysis", analysisRows},
	{"program", programTime},
	{"open", openConnections},
	{"new", newConnections},
	{"first", firstPacket},
	{"reject", refusals},
	{"flood", deniedFlood},
	{"add", measureAdd},
	{"memory", memoryRows},
	{"scale", scaleRows},
	{"hub", hubRows},
	{"full", fullRows},
	{"reports", reportRows},
}

var (
	only  = flag.String("only", "", "the parts to run, separated by commas (default: all)")
	quick = flag.Bool("quick", false, "use tiny sizes, to check that the benchmarks work; the figures mean nothing")
)

// size returns full, or with -quick, tiny.
func size[N any](full, tiny N) N {
	if *quick {
		return tiny
	}
	return full
}

func main() {
	flag.Parse()
	lab.Run(func(t lab.T) {
		var rows []row
		for _, p := range chosen(t) {
			t.Logf("measuring %s", p.name)
			lab.Scope(t, func(t lab.T) { rows = append(rows, p.run(t)...) })
		}
		must.NoError(t, printTable(os.Stdout, rows))
	})
}

func chosen(t lab.T) []part {
	if *only == "" {
		return parts
	}
	var picked []part
	for name := range strings.SplitSeq(*only, ",") {
		i := slices.IndexFunc(parts, func(p part) bool { return p.name == name })
		if i < 0 {
			t.Fatalf("-only: there is no part %q", name)
		}
		picked = append(picked, parts[i])
	}
	return picked
}
