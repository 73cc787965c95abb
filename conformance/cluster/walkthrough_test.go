//go:build e2e

package cluster

import (
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

func TestTheWalkthroughLocksAnApplicationDownWithoutAFailedRequest(t *testing.T) {
	c := clusterlab.Connect(t)
	c.Lab(t) // Another cluster has a resolver of its own.
	app := deployShop(t, c)
	tenant := tenantShell(t, c, "shop"+app.suffix, "edit")
	// The namespaces' suffix goes into commands, and comes out of their output.
	sh := func(line string) (string, int) {
		out, code := tenant(strings.ReplaceAll(line, "shop", "shop"+app.suffix))
		return strings.ReplaceAll(out, app.suffix, ""), code
	}
	app.start(t)

	// This connection is all that anything sees of the backup before the policies are written.
	expectAtOnce(t, standin.Answered, app.backup, app.db.Port(5432)[0])
	for _, workload := range []string{"daemonset/latch", "deployment/latch-hub"} {
		must.Get(c.Kubectl("", "rollout", "restart", workload, "-n", clusterlab.ReleaseNamespace))
	}
	must.Get(c.Kubectl("", "rollout", "status", "daemonset/latch", "deployment/latch-hub", "-n", clusterlab.ReleaseNamespace, "--timeout", clusterlab.Patience.String()))

	var intruder net.Conn
	for _, step := range stepsOf(t, "../../docs/walkthrough.md") {
		switch {
		case strings.Contains(step.command, "--verdict audit"):
			intruder = hold(t, app.debug, app.db)
			app.awaitRounds(t)
		case strings.Contains(step.command, "describe pod"):
			expectAtOnce(t, standin.TimedOut, app.debug, app.db.Port(5432)...)
		}
		step.run(t, sh)
	}
	expectAtOnce(t, standin.Answered, app.backup, app.db.Port(5432)...)

	// The database answers the application after the intruder has spoken, but not the intruder.
	_, err := fmt.Fprintln(intruder, "late")
	must.NoError(t, err)
	app.awaitRounds(t)
	must.NoError(t, intruder.SetReadDeadline(time.Now().Add(silence)))
	if n, err := intruder.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the intruder's connection lives: read %d bytes, %v", n, err)
	}

	// TCP would hide a dropped packet, but the records do not.
	out := must.Get(pluginCommand(t)("flows --verdict deny,cut,audit -n shop" + app.suffix).Output())
	for line := range strings.Lines(string(out)) {
		if !strings.Contains(line, " TCP lab"+app.suffix+"/debug ") {
			t.Errorf("the application was, or would have been, denied: %s", line)
		}
	}
}

// step is a command of the page, and the lines that the page shows it printing.
type step struct {
	command string
	shown   []string
	// whole is set if the page leaves none of the output out.
	whole bool
}

func stepsOf(t *testing.T, path string) []*step {
	page, err := os.ReadFile(path)
	must.NoError(t, err)
	var steps []*step
	for _, block := range regexp.MustCompile("(?s)```console\n(.*?)\n```").FindAllSubmatch(page, -1) {
		for line := range strings.SplitSeq(string(block[1]), "\n") {
			if command, ok := strings.CutPrefix(line, "$ "); ok {
				steps = append(steps, &step{command: command, whole: true})
			} else if line == "..." {
				steps[len(steps)-1].whole = false
			} else if line != "" {
				steps[len(steps)-1].shown = append(steps[len(steps)-1].shown, line)
			}
		}
	}
	return steps
}

// run runs the command once or, if it only reads records, until they have come.
func (s *step) run(t *testing.T, sh shell) {
	attempt := func() error {
		want := 0
		if regexp.MustCompile(`latch (diff|explain|suggest)`).MatchString(s.command) {
			want = 1
		}
		out, code := sh(s.command)
		if missing := firstMissing(s.shown, out); missing != "" || code != want {
			return fmt.Errorf("%s: want exit %d, got %d; missing %q in:\n%s", s.command, want, code, missing, out)
		}
		if s.whole && strings.Count(out, "\n") != len(s.shown) {
			return fmt.Errorf("%s prints more than the page shows:\n%s", s.command, out)
		}
		return nil
	}
	if strings.Contains(s.command, "latch traffic") || strings.Contains(s.command, "describe pod") {
		must.Within(t, clusterlab.Patience, attempt)
	} else {
		must.NoError(t, attempt())
	}
}

// firstMissing looks for the shown lines in order. Spacing, addresses, counts and ages may differ, and ... is any text.
func firstMissing(shown []string, output string) string {
	varies := regexp.MustCompile(`\d+(\.\d+){3}(:\d+)?|(\d+ \w+ ago )?\w+ ago`)
	plain := func(line string) string {
		return varies.ReplaceAllString(strings.Join(strings.Fields(line), " "), "X")
	}
	lines := strings.Split(output, "\n")
	for _, line := range shown {
		pattern := regexp.MustCompile("^" + strings.ReplaceAll(regexp.QuoteMeta(plain(line)), `\.\.\.`, ".*") + "$")
		i := slices.IndexFunc(lines, func(got string) bool { return pattern.MatchString(plain(got)) })
		if i < 0 {
			return line
		}
		lines = lines[i+1:]
	}
	return ""
}
