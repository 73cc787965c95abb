package main

import (
	"context"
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
func (s suite) build(ctx context.Context, arch, root string) ([]byte, error) {
	arguments := []string{"-test.run=" + s.pattern, "-test.v=" + strconv.FormatBool(s.verbose)}
	err := errors.Join(
		os.MkdirAll(root, 0o755),
		os.WriteFile(filepath.Join(root, "init"), initScript, 0o755),
		os.WriteFile(filepath.Join(root, "arguments"), []byte(strings.Join(arguments, "\x00")), 0o644),
	)
	if err != nil {
		return nil, err
	}
	for _, pkg := range s.packages {
		name := strings.ReplaceAll(filepath.Clean(pkg), "/", "-")
		if err := buildTest(ctx, arch, pkg, filepath.Join(root, "tests", name)); err != nil {
			return nil, err
		}
	}
	if slices.ContainsFunc(s.packages, usesLab) {
		if err := buildPrograms(ctx, arch, filepath.Join(root, "programs")); err != nil {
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
func buildTest(ctx context.Context, arch, pkg, dir string) error {
	binary := filepath.Join(dir, "test")
	if err := goTool(ctx, arch, "test", "-c", "-vet=off", "-tags", guestTag, "-ldflags=-s -w", "-o", binary, pkg); err != nil {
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
func buildPrograms(ctx context.Context, arch, dir string) error {
	build := []string{"build", "-tags=grpcnotrace", "-buildvcs=false", "-ldflags=-s -w", "-o", dir + "/", lab.Latch, lab.Latchd, lab.Latchctl}
	return goTool(ctx, arch, append(build, lab.ReferencePlugins...)...)
}

func goTool(ctx context.Context, arch string, args ...string) error {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOARCH="+arch)
	_, err := output(cmd)
	return err
}

// archive returns a directory's contents in the format of an initramfs.
func archive(ctx context.Context, root string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, "busybox", "sh", "-o", "pipefail", "-c", "busybox find . | busybox cpio -o -H newc")
	cmd.Dir = root
	return output(cmd)
}
