// Command latchctl inspects latchd and explains policy. Installed as
// kubectl-latch, it reaches the daemons of a cluster through its API server.
package main

import (
	"context"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/latch-policy/latch/daemon/internal/cli"
)

var version = "devel"

func main() {
	// docs/manifests.md says how much memory a manifest may take.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends a command that does not heed the first.
	context.AfterFunc(ctx, stop)
	os.Exit(cli.Run(ctx, version, os.Args, os.Stdin, os.Stdout, os.Stderr))
}
