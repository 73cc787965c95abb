//go:build e2e

package cluster

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

func TestTheWalkthroughLocksAnApplicationDownWithoutAFailedRequest(t *testing.T) {
	c := clusterlab.Connect(t)
	c.Lab(t) // Another cluster has a resolver of its own.
	app := deployShop(t, c)
	shell := userShell(t, app.suffix)
	app.start(t)

	var intruder net.Conn
	for _, step := range stepsOf(t, "../../docs/walkthrough.md") {
		switch {
		case strings.Contains(step.command, "latch diff"):
			intruder = hold(t, app.debug, app.db)
		case strings.Contains(step.command, "--verdict audit"):
			// Only a connection made after the policies arrive has an audit record.
			step.each = func() { await(t, standin.Answered, app.debug, "tcp", app.db.Port(5432)[0]) }
			app.awaitRounds(t)
		case strings.Contains(step.command, "--verdict deny"):
			await(t, standin.TimedOut, app.debug, "tcp", app.db.Port(5432)...)
		}
		step.run(t, shell)
	}

	// The database answers the application after the intruder has spoken, but not the intruder.
	_, err := fmt.Fprintln(intruder, "late")
	must.NoError(t, err)
	app.awaitRounds(t)
	must.NoError(t, intruder.SetReadDeadline(time.Now().Add(silence)))
	if n, err := intruder.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the intruder's connection lives: read %d bytes, %v", n, err)
	}

	// TCP would hide a dropped packet, but the records do not.
	out, _ := shell("kubectl latch flows -n shop --verdict deny,cut,audit")
	for line := range strings.Lines(out) {
		if !strings.Contains(line, " TCP edge/debug ") && !strings.HasPrefix(line, "note: the records cover") {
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
	// each runs before every attempt.
	each func()
}

func stepsOf(t *testing.T, path string) []*step {
	page, err := os.ReadFile(path)
	must.NoError(t, err)
	var steps []*step
	for _, block := range regexp.MustCompile("(?s)```console\n(.*?)\n```").FindAllSubmatch(page, -1) {
		for line := range strings.SplitSeq(string(block[1]), "\n") {
			if command, ok := strings.CutPrefix(line, "$ "); ok {
				steps = append(steps, &step{command: command, whole: !strings.Contains(command, "latch flows"), each: func() {}})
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
func (s *step) run(t *testing.T, shell func(string) (string, int)) {
	attempt := func() error {
		s.each()
		want := 0
		if strings.Contains(s.command, "latch diff") {
			want = 1
		}
		out, code := shell(s.command)
		if missing := firstMissing(s.shown, out); missing != "" || code != want {
			return fmt.Errorf("%s: want exit %d, got %d; missing %q in:\n%s", s.command, want, code, missing, out)
		}
		if s.whole && strings.Count(out, "\n") != len(s.shown) {
			return fmt.Errorf("%s prints more than the page shows:\n%s", s.command, out)
		}
		return nil
	}
	if strings.Contains(s.command, "latch flows") {
		must.Within(t, clusterlab.Patience, attempt)
	} else {
		must.NoError(t, attempt())
	}
}

// firstMissing looks for the shown lines in order. Spacing and sockets may differ, and ... is any text.
func firstMissing(shown []string, output string) string {
	socket := regexp.MustCompile(`\d+(\.\d+){3}:\d+`)
	plain := func(line string) string {
		return socket.ReplaceAllString(strings.Join(strings.Fields(line), " "), "SOCKET")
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

// userShell runs commands in an empty directory, with kubectl and the plugin on
// PATH. It adds the namespaces' suffix to commands, and takes it out of their output.
func userShell(t *testing.T, suffix string) func(string) (output string, code int) {
	kubectl, err := controlplane.Tool("kubectl")
	must.NoError(t, err)
	plugin, dir := pluginCommand(t)(""), t.TempDir()
	path := strings.Join([]string{filepath.Dir(plugin.Path), filepath.Dir(kubectl), os.Getenv("PATH")}, ":")
	// The daemons keep reporting records that they lost under an earlier test's load.
	losses := regexp.MustCompile(`(?m)^warning: \d+ records were lost.*\n`)
	return func(line string) (string, int) {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", strings.ReplaceAll(line, "shop", "shop"+suffix))
		cmd.Dir, cmd.Env = dir, slices.Concat(plugin.Env, []string{"PATH=" + path, "KUBECACHEDIR=" + filepath.Join(dir, "cache")})
		out, _ := cmd.CombinedOutput()
		return strings.ReplaceAll(losses.ReplaceAllString(string(out), ""), suffix, ""), cmd.ProcessState.ExitCode()
	}
}
