//go:build e2e

package release

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/internal/must"
)

// A baseline that had lost a file would let any change to it pass.
func TestARenumberedFieldStopsMakeGenerate(t *testing.T) {
	buf, err := controlplane.Tool("buf")
	must.NoError(t, err)
	t.Setenv("PATH", filepath.Dir(buf)+":"+os.Getenv("PATH"))
	dir := t.TempDir()
	run(t, checkout, "cp", "--recursive", "api", "buf.yaml", "Makefile", dir)
	protos, err := filepath.Glob(dir + "/api/*/*/*.proto")
	must.NoError(t, err)
	for _, proto := range protos {
		text := regexp.MustCompile(`(?m)^(  \w+ \w+) = 1;`).ReplaceAllString(read(t, proto), "$1 = 999;")
		must.NoError(t, os.WriteFile(proto, []byte(text), 0o644))
	}

	generate := func() []byte {
		out, err := exec.Command("make", "-C", dir, "generate").CombinedOutput()
		if err == nil || !strings.Contains(string(out), "was deleted") {
			t.Fatalf("%d files were broken, and it says:\n%s", len(protos), out)
		}
		return out
	}
	// Rewriting the moving baseline must not hide a break of what was released.
	baseline := read(t, dir+"/api/baseline.binpb")
	run(t, dir, buf, "build", "--output", "api/baseline.binpb")
	generate()

	must.NoError(t, os.WriteFile(dir+"/api/baseline.binpb", []byte(baseline), 0o644))
	run(t, dir, "sh", "-c", "rm api/baseline-*.binpb")
	out := generate()
	for _, proto := range protos {
		if !regexp.MustCompile(regexp.QuoteMeta(strings.TrimPrefix(proto, dir+"/")) + `:.* was deleted`).Match(out) {
			t.Errorf("no complaint about %s in:\n%s", proto, out)
		}
	}
}
