package main

import (
	"context"
	"debug/elf"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

//go:embed init.sh
var initScript []byte

// guestTag builds the tests that need IPVS or SCTP sockets.
const guestTag = "guest"

// A suite says which tests a guest runs.
type suite struct {
	packages []string
	pattern  string
	verbose  bool
}

// build lays out the guest's files under root and returns them as an archive.
func (s suite) build(ctx context.Context, root string) ([]byte, error) {
	busybox, err := staticBusybox()
	if err != nil {
		return nil, err
	}
	arguments := []string{"-test.run=" + s.pattern, "-test.v=" + strconv.FormatBool(s.verbose)}
	err = errors.Join(
		os.MkdirAll(filepath.Join(root, "bin"), 0o755),
		os.WriteFile(filepath.Join(root, "bin", "busybox"), busybox, 0o755),
		os.WriteFile(filepath.Join(root, "init"), initScript, 0o755),
		os.WriteFile(filepath.Join(root, "arguments"), []byte(strings.Join(arguments, "\x00")), 0o644),
	)
	if err != nil {
		return nil, err
	}
	for _, pkg := range s.packages {
		name := strings.ReplaceAll(filepath.Clean(pkg), "/", "-")
		if err := buildTest(ctx, pkg, filepath.Join(root, "tests", name)); err != nil {
			return nil, err
		}
	}
	if slices.ContainsFunc(s.packages, usesLab) {
		if err := buildPrograms(ctx, filepath.Join(root, "programs")); err != nil {
			return nil, err
		}
	}
	return archive(ctx, root)
}

func usesLab(pkg string) bool {
	pkg = filepath.Clean(pkg)
	return strings.HasPrefix(pkg, "conformance/") && pkg != "conformance/kernels"
}

// buildTest leaves a package's test binary and its testdata in dir.
func buildTest(ctx context.Context, pkg, dir string) error {
	binary := filepath.Join(dir, "test")
	if err := goTool(ctx, "test", "-c", "-vet=off", "-tags", guestTag, "-ldflags=-s -w", "-o", binary, pkg); err != nil {
		return err
	}
	if _, err := os.Stat(binary); err != nil {
		return fmt.Errorf("%s has no tests", pkg)
	}
	err := os.CopyFS(filepath.Join(dir, "testdata"), os.DirFS(filepath.Join(pkg, "testdata")))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// buildPrograms builds what a lab would otherwise build for itself: a guest has no Go.
func buildPrograms(ctx context.Context, dir string) error {
	build := []string{"build", "-tags=grpcnotrace", "-buildvcs=false", "-ldflags=-s -w", "-o", dir + "/", lab.Latch, lab.Latchd, lab.Latchctl}
	return goTool(ctx, append(build, lab.ReferencePlugins...)...)
}

func goTool(ctx context.Context, args ...string) error {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOARCH=amd64")
	_, err := output(cmd)
	return err
}

func staticBusybox() ([]byte, error) {
	path, err := exec.LookPath("busybox")
	if err != nil {
		return nil, err
	}
	program, err := elf.Open(path)
	if err != nil {
		return nil, err
	}
	defer program.Close()
	if program.Machine != elf.EM_X86_64 || program.Section(".interp") != nil {
		return nil, fmt.Errorf("%s is not a static amd64 program: install Debian's busybox-static", path)
	}
	return os.ReadFile(path)
}

// archive returns a folder's contents in the format of an initramfs.
func archive(ctx context.Context, root string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, "busybox", "sh", "-o", "pipefail", "-c", "busybox find . | busybox cpio -o -H newc")
	cmd.Dir = root
	return output(cmd)
}
