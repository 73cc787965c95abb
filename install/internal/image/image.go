// Package image packs Latch's programs into an OCI image. The same programs
// always give the same digest.
package image

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	binDir     = "/usr/bin"
	licenseDir = "/usr/share/licenses"
)

var (
	programs = []string{"latch", "latch-hub", "latch-install", "latchctl", "latchd"}
	machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}
)

// Platform is an architecture and the directory that holds the programs built for it, and their licences.
type Platform struct {
	Arch string
	Dir  string
}

// Build returns an index with one image for each platform.
func Build(platforms []Platform) (v1.ImageIndex, error) {
	byArch := func(a, b Platform) int { return strings.Compare(a.Arch, b.Arch) }
	platforms = slices.SortedFunc(slices.Values(platforms), byArch)

	index := mutate.IndexMediaType(empty.Index, types.OCIImageIndex)
	for i, p := range platforms {
		if i > 0 && platforms[i-1].Arch == p.Arch {
			return nil, fmt.Errorf("architecture %s is given twice", p.Arch)
		}
		img, err := build(p)
		if err != nil {
			return nil, err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add:        img,
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: p.Arch}},
		})
	}
	return index, nil
}

func build(p Platform) (v1.Image, error) {
	root, err := rootFS(p)
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(root)), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, fmt.Errorf("compress the %s layer: %w", p.Arch, err)
	}

	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		OS:           "linux",
		Architecture: p.Arch,
		RootFS:       v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Env:    []string{"PATH=" + binDir},
			Cmd:    []string{"latchd"},
			Labels: map[string]string{"org.opencontainers.image.source": "https://github.com/latch-policy/latch"},
		},
	})
	if err != nil {
		return nil, fmt.Errorf("configure the %s image: %w", p.Arch, err)
	}
	return mutate.AppendLayers(base, layer)
}

// rootFS returns the image's files as a tar archive.
func rootFS(p Platform) ([]byte, error) {
	machine, ok := machines[p.Arch]
	if !ok {
		return nil, fmt.Errorf("architecture %q: want amd64 or arm64", p.Arch)
	}
	var entries []entry
	for _, dir := range []string{"run", "usr", "usr/bin", "usr/share", "var"} {
		entries = append(entries, directory(dir))
	}
	// Runtimes name a sandbox's namespace under either path.
	entries = append(entries, entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: "var/run", Linkname: "../run", Mode: 0o777}})

	for _, program := range programs {
		file := filepath.Join(p.Dir, program)
		data, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		if err := checkProgram(data, machine); err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		entries = append(entries, regular(path.Join(binDir[1:], program), 0o755, data))
	}
	texts, err := licenses(filepath.Join(p.Dir, "licenses"))
	if err != nil {
		return nil, err
	}
	var root bytes.Buffer
	err = writeTar(&root, append(entries, texts...))
	return root.Bytes(), err
}

// licenses returns the files of the licence directory, which only a build for tests may lack.
func licenses(dir string) (entries []entry, _ error) {
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	files := os.DirFS(dir)
	err := fs.WalkDir(files, ".", func(name string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		inImage := path.Join(licenseDir[1:], name)
		if d.IsDir() {
			entries = append(entries, directory(inImage))
			return nil
		}
		data, err := fs.ReadFile(files, name)
		entries = append(entries, regular(inImage, 0o644, data))
		return err
	})
	return entries, err
}

func directory(name string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: 0o755}}
}

// checkProgram refuses what would fail only once a node tries to run it.
func checkProgram(data []byte, machine elf.Machine) error {
	f, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return fmt.Errorf("not a Linux program: %w", err)
	}
	if f.Machine != machine {
		return fmt.Errorf("built for %s, not %s", f.Machine, machine)
	}
	if slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return fmt.Errorf("needs a dynamic loader, which the image lacks: build it with CGO_ENABLED=0")
	}
	return nil
}
