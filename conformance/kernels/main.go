// Command kernels runs Go test packages on Debian's kernels, each booted under
// qemu without a network. Run it from the root of the checkout:
//
//	go run ./conformance/kernels [-kernels 5.10,6.1] [-run PATTERN] [PACKAGE...]
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

var defaultPackages = []string{"./daemon/internal/node/datapath", "./conformance/packets"}

type options struct {
	kernels  string
	cacheDir string
	timeout  time.Duration
	suite    suite
}

func main() {
	var opts options
	flag.StringVar(&opts.kernels, "kernels", strings.Join(knownNames(), ","), "kernels to boot, separated by commas or spaces")
	flag.StringVar(&opts.cacheDir, "cache", filepath.Join(".cache", "kernels"), "directory for the fetched kernels")
	flag.DurationVar(&opts.timeout, "timeout", 30*time.Minute, "longest time that one guest may run")
	flag.StringVar(&opts.suite.pattern, "run", "", "run only the tests that match this pattern")
	flag.BoolVar(&opts.suite.verbose, "v", false, "print every test")
	flag.Parse()
	opts.suite.packages = flag.Args()
	if len(opts.suite.packages) == 0 {
		opts.suite.packages = defaultPackages
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, opts)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "kernels:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, opts options) error {
	kernels, err := pickKernels(opts.kernels)
	if err != nil {
		return err
	}
	needs := map[string]string{"busybox": "busybox-static"}
	for _, k := range kernels {
		needs[k.machine.emulator] = k.machine.provider
	}
	for program, pkg := range needs {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("install Debian's %s: %w", pkg, err)
		}
	}
	work, err := os.MkdirTemp("", "latch-kernels-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)

	tests := map[string][]byte{}
	var failures []error
	for _, k := range kernels {
		arch := k.machine.arch
		if tests[arch] == nil {
			tests[arch], err = opts.suite.build(ctx, arch, filepath.Join(work, arch))
			if err != nil {
				return fmt.Errorf("build the guest's files: %w", err)
			}
		}
		fetched, err := k.fetch(ctx, opts.cacheDir)
		if err != nil {
			return fmt.Errorf("fetch Linux %s: %w", k.name, err)
		}
		start := time.Now()
		if err := k.machine.boot(ctx, fetched, tests[arch], work, opts.timeout); err != nil {
			failures = append(failures, fmt.Errorf("on Linux %s: %w", k.name, err))
			continue
		}
		fmt.Printf("ok\tLinux %s\t%s\n", k.name, time.Since(start).Round(time.Second))
	}
	return errors.Join(failures...)
}

// output runs a command and returns what it printed. An error quotes its complaints.
func output(cmd *exec.Cmd) ([]byte, error) {
	var complaints bytes.Buffer
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", cmd, err, &complaints)
	}
	return out, nil
}
