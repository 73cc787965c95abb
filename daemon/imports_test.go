package daemon_test

import (
	"errors"
	"go/build"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/internal/must"
)

// order is how data flows. A package may import only those before it.
var order = []string{
	"sandboxed", "cow", "probe", "crd", "model", "model/modeltest", "policy", "wire", "traffic", "hubclient", "kube", "manifest", "explain",
	"node/health", "node/tables", "node/compile", "node/datapath", "node/rundir", "node/podnet", "node/reconcile",
	"node/nodeaddr", "node/endpoint", "node/podstate", "node/fqdn", "node/flowlog", "node/reject", "node/summary",
	"node/server", "node/ack", "node/survey",
	"hub/trust", "hub/leader", "hub/feed", "hub/fleet", "hub/status", "hub/taint", "hub/reports",
	"cli/analyze", "cli",
}

// barred lists what a package must not import even so.
var barred = map[string][]string{
	"node/tables":   {"model"},
	"node/compile":  {"policy"}, // or it could not be tested against the evaluator
	"node/datapath": {"model", "node/compile"},
	"node/podnet":   {"model"},
}

// sources are chosen by the commands. Other packages see a model.Source at most.
var sources = []string{"kube", "manifest"}

func program(name string) string {
	first, _, _ := strings.Cut(name, "/")
	if first == "node" || first == "hub" || first == "cli" {
		return first
	}
	return ""
}

func TestImportsPointOneWay(t *testing.T) {
	must.NoError(t, fs.WalkDir(os.DirFS("internal"), ".", func(name string, e fs.DirEntry, err error) error {
		if err != nil || !e.IsDir() {
			return err
		}
		pkg, err := build.ImportDir(path.Join("internal", name), 0)
		if _, empty := errors.AsType[*build.NoGoError](err); empty {
			return nil
		}
		place := slices.Index(order, name)
		if place < 0 {
			t.Errorf("package %s has no place in the order", name)
		}
		for _, full := range pkg.Imports {
			_, other, ours := strings.Cut(full, "/daemon/internal/")
			foreign := program(other) != "" && program(other) != program(name)
			source := slices.Contains(sources, other) && name != "cli" && program(name) != "hub"
			if ours && (slices.Index(order, other) > place || foreign || source || slices.Contains(barred[name], other)) {
				t.Errorf("%s imports %s", name, other)
			}
		}
		return err
	}))
}
