package clusterlab

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/sync/errgroup"

	"github.com/latch-policy/latch/conformance/internal/standin"
)

// The stand-in is also the sandbox image, and goes by the name that the
// network-policy-api suite asks for.
const (
	standinImage = "lab.invalid/standin:1"
	pauseImage   = standinImage
	agnhostImage = "registry.k8s.io/e2e-test-images/agnhost:2.45"
)

// WriteStandinImage builds the stand-in and writes its image to an archive.
func WriteStandinImage(archive string) error {
	var files []byte
	err := withBuilt(productModule, []string{"./conformance/cmd/standin"}, func(binDir string) (err error) {
		files, err = standinFiles(filepath.Join(binDir, "standin"))
		return err
	})
	if err != nil {
		return err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files)), nil })
	if err != nil {
		return err
	}
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS:           "linux",
		Architecture: runtime.GOARCH,
		RootFS:       v1.RootFS{Type: "layers"},
		Config:       v1.Config{Entrypoint: []string{standin.Path}, Cmd: []string{"pause"}},
	})
	if err != nil {
		return err
	}
	image, err = mutate.AppendLayers(image, layer)
	if err != nil {
		return err
	}
	return tarball.MultiRefWriteToFile(archive, map[name.Reference]v1.Image{
		name.MustParseReference(standinImage): image,
		name.MustParseReference(agnhostImage): image,
	})
}

func standinFiles(program string) ([]byte, error) {
	content, err := os.ReadFile(program)
	if err != nil {
		return nil, err
	}
	var files bytes.Buffer
	w := tar.NewWriter(&files)
	if err := w.WriteHeader(&tar.Header{Name: standin.Path[1:], Mode: 0o755, Size: int64(len(content))}); err != nil {
		return nil, err
	}
	_, err = w.Write(content)
	err = errors.Join(err,
		w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: "bin/", Mode: 0o755}),
		w.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "bin/bash", Linkname: standin.Path}),
		w.Close())
	return files.Bytes(), err
}

// ImportImage loads an OCI or Docker archive on every node.
func (l *Lab) ImportImage(archive string) error {
	var imports errgroup.Group
	for _, node := range l.Nodes() {
		imports.Go(func() error {
			file, err := os.Open(archive)
			if err != nil {
				return err
			}
			defer file.Close()
			cmd := node.Command("ctr", "--namespace", "k8s.io", "--connect-timeout", Patience.String(), "images", "import", "-")
			cmd.Stdin = file
			_, err = output(cmd, (*exec.Cmd).Run)
			return err
		})
	}
	return imports.Wait()
}
