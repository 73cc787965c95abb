// Package upstream runs two outside suites against the installed chart:
// cyclonus's generated NetworkPolicy cases, and the conformance tests of
// network-policy-api. It is a module of its own to keep their dependencies out
// of the product's.
package upstream

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

var (
	slice    = flag.Bool("slice", false, "run only a few cases of each suite")
	progress = flag.String("progress", "", "a file that lists the cases that have passed: they are left out, and new passes are added")
)

func TestMain(m *testing.M) { clusterlab.Main(m) }

// A tally runs the cases of one suite, and keeps the progress file.
type tally struct {
	t                       *testing.T
	done                    []string
	passed, earlier, failed int
}

func newTally(t *testing.T) *tally {
	s := &tally{t: t}
	if *progress != "" {
		text, err := os.ReadFile(*progress)
		if !errors.Is(err, fs.ErrNotExist) {
			must.NoError(t, err)
		}
		s.done = strings.Split(string(text), "\n")
	}
	t.Cleanup(func() { t.Logf("%d passed, %d failed, %d passed in an earlier run", s.passed, s.failed, s.earlier) })
	return s
}

// run runs one case as a subtest, unless it has passed before. A case that
// skips itself has not passed.
func (s *tally) run(name string, test func(t *testing.T)) {
	key := s.t.Name() + "/" + name
	if slices.Contains(s.done, key) {
		s.earlier++
		return
	}
	var subtest *testing.T
	s.t.Run(name, func(t *testing.T) {
		subtest = t
		test(t)
	})
	switch {
	case subtest == nil: // left out by -run or -skip
	case subtest.Failed() || subtest.Skipped():
		s.failed++
		s.t.Errorf("%s did not pass", name)
	default:
		s.passed++
		if *progress != "" {
			file, err := os.OpenFile(*progress, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
			must.NoError(s.t, err)
			_, err = fmt.Fprintln(file, key)
			must.NoError(s.t, errors.Join(err, file.Close()))
		}
	}
}
