package daemon_test

import (
	"go/build"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// order is how data flows. A package may import only those before it.
var order = []string{
	"sandboxed", "cluster", "source", "policy", "wire", "explain", "analyze", "tables", "compile",
	"datapath", "podnet", "endpoint", "dnsnames", "flowlog", "server", "ctl",
}

// barred lists what a package must not import even so.
var barred = map[string][]string{
	"policy":   {"source"},
	"analyze":  {"source"},
	"tables":   {"cluster"},
	"compile":  {"source", "policy"}, // or it could not be tested against the evaluator
	"datapath": {"cluster", "source", "compile"},
	"podnet":   {"cluster", "source"},
	"ctl":      {"datapath", "endpoint"},
}

func TestImportsPointOneWay(t *testing.T) {
	entries, err := os.ReadDir("internal")
	if err != nil {
		t.Fatal(err)
	}
	for _, e := range entries {
		place := slices.Index(order, e.Name())
		if place < 0 {
			t.Errorf("package %s has no place in the order", e.Name())
		}
		pkg, err := build.ImportDir(filepath.Join("internal", e.Name()), 0)
		if err != nil {
			t.Fatal(err)
		}
		for _, path := range pkg.Imports {
			_, name, ours := strings.Cut(path, "/daemon/internal/")
			if ours && (slices.Index(order, name) > place || slices.Contains(barred[e.Name()], name)) {
				t.Errorf("%s imports %s", e.Name(), name)
			}
		}
	}
}
