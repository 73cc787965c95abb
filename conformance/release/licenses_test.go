//go:build e2e

package release

import (
	"debug/buildinfo"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/latch-policy/latch/internal/must"
)

// holdsLicences compares a directory of licences with what the programs in bin say that they link.
func holdsLicences(t *testing.T, bin, licences string) {
	for _, program := range programs {
		info, err := buildinfo.ReadFile(filepath.Join(bin, program))
		must.NoError(t, err)
		for _, module := range append(info.Deps, &info.Main) {
			dir := filepath.Join(licences, module.Path)
			if must.Get(filepath.Glob(dir+"/LICENSE*")) == nil && must.Get(filepath.Glob(dir+"/COPYING*")) == nil {
				t.Errorf("%s links %s, whose licence is missing", program, module.Path)
			}
		}
	}
	for file, want := range map[string]string{
		"go/LICENSE":                        "The Go Authors",
		"google.golang.org/grpc/NOTICE.txt": "gRPC authors",
		"k8s.io/apimachinery/third_party/forked/golang/LICENSE": "The Go Authors",
	} {
		if !strings.Contains(read(t, filepath.Join(licences, file)), want) {
			t.Errorf("%s does not name %s", file, want)
		}
	}
	if _, err := os.Stat(licences + "/github.com/google/go-containerregistry"); err == nil {
		t.Error("it has the licence of a module that only the build uses")
	}
}

// unpackImage returns a directory with the files of the image for this machine.
func unpackImage(t *testing.T, archive string) string {
	blobs, root := t.TempDir(), t.TempDir()
	run(t, blobs, "tar", "--extract", "--file", archive)
	outer, err := layout.ImageIndexFromPath(blobs)
	must.NoError(t, err)
	manifest, err := outer.IndexManifest()
	must.NoError(t, err)
	index, err := outer.ImageIndex(manifest.Manifests[0].Digest)
	must.NoError(t, err)
	manifest, err = index.IndexManifest()
	must.NoError(t, err)
	for _, entry := range manifest.Manifests {
		if entry.Platform.Architecture == runtime.GOARCH {
			image, err := index.Image(entry.Digest)
			must.NoError(t, err)
			files, err := io.ReadAll(mutate.Extract(image))
			must.NoError(t, err)
			must.NoError(t, os.WriteFile(blobs+"/root.tar", files, 0o600))
		}
	}
	run(t, root, "tar", "--extract", "--file", blobs+"/root.tar")
	return root
}

func TestALinkedModuleWithoutALicenceFailsTheBuild(t *testing.T) {
	dir := t.TempDir()
	for file, text := range map[string]string{
		"LICENSE":         "Ours.",
		"go.mod":          "module example.com/main\nrequire example.com/bare v0.0.0\nreplace example.com/bare => ./bare\n",
		"main.go":         "package main\nimport _ \"example.com/bare\"\nfunc main() {}\n",
		"bare/go.mod":     "module example.com/bare\n",
		"bare/license.go": "package bare\n",
		"bare/NOTICE":     "Not a licence.",
	} {
		must.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, file)), 0o755))
		must.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(text), 0o644))
	}
	script, err := filepath.Abs(checkout + "/install/licenses.sh")
	must.NoError(t, err)
	cmd := exec.Command(script, "out", ".")
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), "example.com/bare is linked, but has no licence file") {
		t.Errorf("got %v: %s", err, out)
	}
	must.NoError(t, os.WriteFile(dir+"/bare/COPYING", []byte("Theirs."), 0o644))
	run(t, dir, script, "out", ".")
	if got := read(t, dir+"/out/example.com/bare/COPYING"); got != "Theirs." {
		t.Errorf("its licence reads %q", got)
	}
}
