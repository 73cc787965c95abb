package clusterlab

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

// BuildPlugin builds kubectl-latch for one test, and returns its path.
func BuildPlugin(t *testing.T) string {
	t.Helper()
	plugin := filepath.Join(t.TempDir(), "kubectl-latch")
	build := exec.Command("go", "build", "-o", plugin, lab.Latchctl)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return plugin
}
