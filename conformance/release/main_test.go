//go:build e2e

// Package release checks what `make dist` makes of the last commit, and what a
// release promises to keep.
package release

import (
	"os"
	"os/exec"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const checkout = "../.."

func TestMain(m *testing.M) { lab.Main(m) }

// run returns what a program prints in dir.
func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return string(out)
}

func read(t *testing.T, file string) string {
	t.Helper()
	text, err := os.ReadFile(file)
	must.NoError(t, err)
	return string(text)
}
