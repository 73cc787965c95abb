package lab

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// scratchDir stays empty on the machine: each process mounts a tmpfs over
	// it that only that process and its children see.
	scratchDir = "/run/latch-lab"
	enteredVar = "LATCH_LAB_ENTERED"
)

var errNotEntered = errors.New("lab: call lab.Main from TestMain, or lab.Run from main")

// Main runs a package's tests in a mount namespace of their own. It starts
// the process anew, so it must come first in TestMain. The tests mostly wait,
// so more run at once than there are CPUs.
func Main(m interface{ Run() int }) { MainAtOnce(m, 4) }

// MainAtOnce is Main with another default for -parallel.
func MainAtOnce(m interface{ Run() int }, tests int) {
	enter()
	_ = flag.Set("test.parallel", strconv.Itoa(tests))
	os.Exit(m.Run())
}

// Run is Main for a program: it calls f, cleans up and exits, with 1 if f failed.
func Run(f func(T)) {
	enter()
	if !succeeds(f) {
		os.Exit(1)
	}
	os.Exit(0)
}

// Scope is a subtest for a program: what f makes is taken down when it returns.
func Scope(t T, f func(T)) {
	if !succeeds(f) {
		t.Errorf("that part failed")
	}
}

func succeeds(f func(T)) bool {
	t := &program{}
	wait(func() { f(t) })
	for _, cleanup := range slices.Backward(t.cleanups) {
		wait(cleanup)
	}
	return !t.Failed()
}

// wait runs f on a goroutine of its own, which Fatalf may end.
func wait(f func()) {
	var wg sync.WaitGroup
	wg.Go(f)
	wg.Wait()
}

func enter() {
	if os.Getenv(enteredVar) != "" {
		return
	}
	fmt.Fprintln(os.Stderr, "lab:", execInPrivateMounts())
	os.Exit(1)
}

// execInPrivateMounts returns only on failure. Every file, namespace and pin of
// a lab hangs off the new mount namespace, so the kernel frees them all however
// the process ends. Unsharing moves one thread; the exec makes it the only one.
func execInPrivateMounts() error {
	if os.Geteuid() != 0 {
		return errors.New("making network namespaces and loading eBPF needs root")
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(scratchDir, 0o755); err != nil {
		return err
	}
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("keep mounts from the machine: %w", err)
	}
	if err := unix.Mount("tmpfs", scratchDir, "tmpfs", 0, "mode=0755"); err != nil {
		return fmt.Errorf("mount %s: %w", scratchDir, err)
	}
	return unix.Exec(self, os.Args, append(os.Environ(), enteredVar+"=1"))
}

// program is the T of a main program.
type program struct {
	failed   atomic.Bool
	mu       sync.Mutex
	cleanups []func()
}

func (p *program) Helper()      {}
func (p *program) Failed() bool { return p.failed.Load() }

func (p *program) Logf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
}

func (p *program) Errorf(format string, args ...any) {
	p.failed.Store(true)
	p.Logf(format, args...)
}

func (p *program) Fatalf(format string, args ...any) {
	p.Errorf(format, args...)
	runtime.Goexit()
}

func (p *program) Cleanup(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, f)
}
