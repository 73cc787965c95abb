package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// The packages of the product's programs, for Build.
const (
	Latch    = "github.com/latch-policy/latch/plugins/latch"
	Latchd   = "github.com/latch-policy/latch/daemon/cmd/latchd"
	LatchHub = "github.com/latch-policy/latch/daemon/cmd/latch-hub"
	Latchctl = "github.com/latch-policy/latch/daemon/cmd/latchctl"
)

// ReferencePlugins are the packages of the CNI plugins that every node has.
var ReferencePlugins = []string{
	"github.com/containernetworking/plugins/plugins/main/ptp",
	"github.com/containernetworking/plugins/plugins/main/bridge",
	"github.com/containernetworking/plugins/plugins/ipam/host-local",
	"github.com/containernetworking/plugins/plugins/meta/portmap",
	"github.com/containernetworking/plugins/plugins/meta/bandwidth",
}

// FirstRelease is the commit whose stored state and chart every later one must take over.
const FirstRelease = "ed84536bcc5376946986271de6f465adc4c34b8d"

// builds holds a func() error for each package or commit that was asked for.
var builds sync.Map

// BinDir is where Build leaves programs, and where nodes look for CNI plugins.
func BinDir() string {
	if dir := os.Getenv("LATCH_BIN_DIR"); dir != "" {
		return dir
	}
	return filepath.Join(scratchDir, "bin")
}

// Build builds main packages, once in a process, and returns the path of the first.
func Build(t T, pkgs ...string) string {
	t.Helper()
	file, err := built(pkgs...)
	must.NoError(t, err)
	return file
}

func built(pkgs ...string) (string, error) {
	file := filepath.Join(BinDir(), path.Base(pkgs[0]))
	if os.Getenv("LATCH_BIN_DIR") != "" {
		_, err := os.Stat(file)
		return file, err
	}
	if os.Getenv(enteredVar) == "" {
		return "", errNotEntered
	}
	once, _ := builds.LoadOrStore(fmt.Sprint(pkgs), sync.OnceValue(func() (err error) {
		// The caller's thread may be in a namespace that cannot fetch modules.
		wait(func() { err = buildCheckout(pkgs) })
		return err
	}))
	return file, once.(func() error)()
}

func buildCheckout(pkgs []string) error {
	root, err := ModuleRoot()
	if err != nil {
		return err
	}
	return build(root, filepath.Join(root, ".cache", "lab"), BinDir(), pkgs)
}

// BuildCommit builds latch, latchd and latchctl as they were at a commit of the
// checkout's history, once in a process, and returns the directory that holds them.
func BuildCommit(t T, commit string) string {
	t.Helper()
	dir := filepath.Join(scratchDir, commit, "bin")
	once, _ := builds.LoadOrStore(commit, sync.OnceValue(func() error { return buildCommit(commit, dir) }))
	must.NoError(t, once.(func() error)())
	return dir
}

func buildCommit(commit, dir string) error {
	root, err := ModuleRoot()
	if err != nil {
		return err
	}
	// Go's build cache is keyed by the source's path, and this one is the same in every run.
	source := filepath.Join(scratchDir, commit, "src")
	if err := Unpack(root, commit, source); err != nil {
		return err
	}
	return build(source, filepath.Join(root, ".cache", "lab", commit), dir, []string{Latch, Latchd, Latchctl})
}

// Unpack writes the files of a commit of the checkout at root to the directory source.
func Unpack(root, commit, source string) error {
	if err := os.MkdirAll(source, 0o755); err != nil {
		return err
	}
	archive := source + ".tar"
	if out, err := exec.Command("git", "-C", root, "archive", "--output", archive, commit).CombinedOutput(); err != nil {
		return fmt.Errorf("read commit %s from the history of %s (a shallow clone needs `git fetch --unshallow`): %w\n%s", commit, root, err, out)
	}
	if out, err := exec.Command("tar", "--extract", "--file", archive, "--directory", source).CombinedOutput(); err != nil {
		return fmt.Errorf("unpack commit %s: %w\n%s", commit, err, out)
	}
	return nil
}

// build links into a directory that lasts, where Go leaves an unchanged program
// alone, and takes a copy that no other process's build can replace.
func build(source, cache, dir string, pkgs []string) error {
	if err := errors.Join(os.MkdirAll(cache, 0o755), os.MkdirAll(dir, 0o755)); err != nil {
		return err
	}
	lock, err := os.Create(filepath.Join(cache, path.Base(pkgs[0])+".lock"))
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return fmt.Errorf("lock %s: %w", lock.Name(), err)
	}

	cmd := exec.Command("go", append([]string{"build", "-tags=grpcnotrace", "-buildvcs=false", "-ldflags=-s -w", "-o", cache + "/"}, pkgs...)...)
	cmd.Dir = source
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build %v: %w\n%s", pkgs, err, out)
	}
	for _, pkg := range pkgs {
		program, err := os.ReadFile(filepath.Join(cache, path.Base(pkg)))
		if err != nil {
			return err
		}
		if err := writeProgram(filepath.Join(dir, path.Base(pkg)), program); err != nil {
			return err
		}
	}
	return nil
}

// writeProgram holds off forks: a child that inherited the open file would
// make running the program fail with "text file busy".
func writeProgram(file string, program []byte) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return replaceFile(file, program, 0o755)
}

// ModuleRoot returns the top directory of the checkout that holds the working directory.
func ModuleRoot() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "plugins", "latch")); err == nil {
			return dir, nil
		}
	}
	return "", errors.New("not inside Latch's checkout: run from there, or set LATCH_BIN_DIR")
}
