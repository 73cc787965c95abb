package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/latch-policy/latch/internal/must"
)

// programs fills a directory with the headers of programs, each with one segment.
func programs(t *testing.T, machine elf.Machine, segment elf.ProgType) string {
	t.Helper()
	header := elf.Header64{Machine: uint16(machine), Version: 1, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	var program bytes.Buffer
	must.NoError(t, binary.Write(&program, binary.LittleEndian, header))
	must.NoError(t, binary.Write(&program, binary.LittleEndian, elf.Prog64{Type: uint32(segment)}))
	dir := t.TempDir()
	for _, file := range []string{"latch", "latchd", "latchctl", "latch-hub", "latch-install", "unrelated"} {
		must.NoError(t, os.WriteFile(filepath.Join(dir, file), program.Bytes(), 0o600))
	}
	return dir
}

func run(args ...string) (string, error) {
	var out bytes.Buffer
	cmd := command()
	cmd.SetArgs(args)
	cmd.SetOut(&out)
	cmd.SetErr(io.Discard)
	err := cmd.Execute()
	return strings.TrimSpace(out.String()), err
}

func TestPushedImageHoldsTheProgramsOfEachArchitecture(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	t.Setenv("HOME", t.TempDir())
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	out, err := run("--name", server.Listener.Addr().String()+"/latch:1", "--push",
		"amd64="+programs(t, elf.EM_X86_64, elf.PT_LOAD), "arm64="+programs(t, elf.EM_AARCH64, elf.PT_LOAD))
	must.NoError(t, err)
	pushed, err := name.ParseReference(out)
	must.NoError(t, err)

	for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		img, err := remote.Image(pushed, remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch}))
		must.NoError(t, err)
		must.NoError(t, validate.Image(img))
		config, err := img.ConfigFile()
		must.NoError(t, err)
		if config.Architecture != arch || !slices.Equal(config.Config.Env, []string{"PATH=/usr/bin"}) {
			t.Errorf("%s: config %+v", arch, config)
		}
		var files []string
		for root := tar.NewReader(mutate.Extract(img)); ; {
			h, err := root.Next()
			if errors.Is(err, io.EOF) {
				break
			}
			must.NoError(t, err)
			if h.Typeflag != tar.TypeReg {
				continue
			}
			data, err := io.ReadAll(root)
			must.NoError(t, err)
			if f, err := elf.NewFile(bytes.NewReader(data)); err != nil || f.Machine != machine || h.Mode != 0o755 {
				t.Errorf("%s: %s has mode %o, or is not for that machine (error %v)", arch, h.Name, h.Mode, err)
			}
			files = append(files, h.Name)
		}
		if want := []string{"usr/bin/latch", "usr/bin/latch-hub", "usr/bin/latch-install", "usr/bin/latchctl", "usr/bin/latchd"}; !slices.Equal(files, want) {
			t.Errorf("%s: files = %v, want %v", arch, files, want)
		}
	}
}

func TestArchiveIsAReproducibleLayout(t *testing.T) {
	dir := t.TempDir()
	amd, arm := programs(t, elf.EM_X86_64, elf.PT_LOAD), programs(t, elf.EM_AARCH64, elf.PT_LOAD)
	_, err := run("--name", "team/latch:1", "--output", dir+"/a.tar", "amd64="+amd, "arm64="+arm)
	must.NoError(t, err)
	amd = programs(t, elf.EM_X86_64, elf.PT_LOAD)
	must.NoError(t, os.Chtimes(amd+"/latchd", time.Time{}, time.Now().Add(-time.Hour)))
	_, err = run("--name", "team/latch:1", "--output", dir+"/b.tar", "arm64="+arm, "amd64="+amd)
	must.NoError(t, err)
	a, errA := os.ReadFile(dir + "/a.tar")
	b, errB := os.ReadFile(dir + "/b.tar")
	must.NoError(t, errors.Join(errA, errB))
	if !bytes.Equal(a, b) {
		t.Error("the same programs gave two archives")
	}

	must.NoError(t, exec.Command("tar", "-xf", dir+"/a.tar", "-C", dir).Run())
	index, err := layout.ImageIndexFromPath(dir)
	must.NoError(t, err)
	must.NoError(t, validate.Index(index))
	manifest, err := index.IndexManifest()
	must.NoError(t, err)
	if got := manifest.Manifests[0].Annotations["io.containerd.image.name"]; got != "docker.io/team/latch:1" {
		t.Errorf("containerd would store it as %q", got)
	}
}

func TestUnusableInputIsRefused(t *testing.T) {
	good, script := programs(t, elf.EM_X86_64, elf.PT_LOAD), programs(t, elf.EM_X86_64, elf.PT_LOAD)
	must.NoError(t, os.WriteFile(script+"/latchctl", []byte("#!/bin/sh\nexit 0\n"), 0o755))
	for want, args := range map[string][]string{
		"built for EM_X86_64, not EM_AARCH64": {"arm64=" + good},
		"CGO_ENABLED=0":                       {"amd64=" + programs(t, elf.EM_X86_64, elf.PT_INTERP)},
		"latchctl: not a Linux program":       {"amd64=" + script},
		"latch: no such file":                 {"amd64=" + t.TempDir()},
		"want amd64 or arm64":                 {"s390x=" + good},
		"given twice":                         {"amd64=" + good, "amd64=" + good},
		"want ARCH=DIR":                       {good},
	} {
		_, err := run(append(args, "--name", "localhost/latch:1", "--output", t.TempDir()+"/a.tar")...)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
