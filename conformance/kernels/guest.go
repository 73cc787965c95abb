package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/latch-policy/latch/internal/must"
)

const (
	kernelOptions = "loglevel=3 panic=-1 oops=panic mitigations=off no_timer_check"
	// slowdown stretches the tests' waits, on top of this machine's LATCH_SLOW.
	// The kernel hands the setting to init as part of its environment.
	slowdown = 3
	// Guests share the tests, and have one CPU each. With more, the emulator
	// can crash a kernel that patches its own code, as loading eBPF does.
	guests = 2
)

// A machine is what qemu emulates.
type machine struct {
	arch, console      string
	emulator, provider string // a program, and Debian's package of it
	options            []string
}

var (
	amd64 = machine{"amd64", "ttyS0", "qemu-system-x86_64", "qemu-system-x86", nil}
	arm64 = machine{"arm64", "ttyAMA0", "qemu-system-aarch64", "qemu-system-arm", []string{"-machine", "virt", "-cpu", "neoverse-n1"}}
)

var errNoTest = errors.New("no test ran")

// boot starts the kernel in kernelDir with the tests as its initramfs, and
// returns nil only if the guest says that they passed.
func (m machine) boot(ctx context.Context, kernelDir string, tests []byte, work string, timeout time.Duration) error {
	system, err := os.ReadFile(filepath.Join(kernelDir, systemFile))
	if err != nil {
		return err
	}
	// The kernel unpacks one archive after another.
	initramfs := filepath.Join(work, "initramfs")
	if err := os.WriteFile(initramfs, append(system, tests...), 0o644); err != nil {
		return err
	}

	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the guest still ran after %s", timeout))
	defer cancel()
	// Software emulation works wherever CI runs, also in a virtual machine.
	verdicts := make([]error, guests)
	var running sync.WaitGroup
	for n := range guests {
		running.Go(func() { verdicts[n] = m.runGuest(ctx, filepath.Join(kernelDir, imageFile), initramfs, n) })
	}
	running.Wait()
	// A pattern may leave some guests with nothing to do.
	verdicts = slices.DeleteFunc(verdicts, func(err error) bool { return errors.Is(err, errNoTest) })
	if len(verdicts) == 0 {
		return errNoTest
	}
	return errors.Join(verdicts...)
}

// runGuest runs the nth share of the tests.
func (m machine) runGuest(ctx context.Context, image, initramfs string, n int) error {
	cmd := exec.CommandContext(ctx, m.emulator, "-accel", "tcg", "-smp", "1", "-m", "3G",
		"-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", image, "-initrd", initramfs,
		"-append", fmt.Sprint(kernelOptions, " console=", m.console, " GUEST=", n, " GUESTS=", guests, " LATCH_SLOW=", must.Scale(slowdown*time.Second).Seconds()))
	cmd.Args = append(cmd.Args, m.options...)
	cmd.Stderr = os.Stderr
	console, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	verdict := relay(console, os.Stdout)
	if err := errors.Join(cmd.Wait(), context.Cause(ctx)); err != nil {
		return err
	}
	return verdict
}

// relay copies a guest's console to out and returns the outcome of its tests.
func relay(console io.Reader, out io.Writer) error {
	verdict := errors.New("the guest stopped before its tests ended")
	ran := false
	lines := bufio.NewReader(console)
	for {
		line, err := lines.ReadString('\n')
		line = strings.TrimRight(line, "\r\n")
		if line != "" {
			fmt.Fprintln(out, line)
		}
		switch {
		case line == "testing: warning: no tests to run":
			// That binary's PASS, on the next line, counts for nothing.
			_, err = lines.ReadString('\n')
		case line == "PASS":
			ran = true
		case line == "guest exit status 0" && ran:
			verdict = nil
		case line == "guest exit status 0":
			verdict = errNoTest
		case strings.HasPrefix(line, "guest exit status "):
			verdict = errors.New("tests failed")
		}
		if err != nil {
			return verdict
		}
	}
}
