package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/latch-policy/latch/install/internal/chain"
	"github.com/latch-policy/latch/install/internal/cri"
	"github.com/latch-policy/latch/internal/preflight"
)

// preflightCommand is the installer's part of `latchctl preflight`.
func preflightCommand() *cobra.Command {
	var node chain.Node
	cmd := nodeCommand(&node, "preflight", "Print what is wrong with the primary plugin and the runtime, as JSON",
		func(context.Context) error { return inspect(node).Print(os.Stdout) })
	cmd.Hidden = true
	return cmd
}

func inspect(node chain.Node) *preflight.Report {
	r := preflight.NewReport()
	network := node.Preflight(r)
	cri.Preflight(r, node.ConfDir, network)
	return r
}

// blockers returns why a node that has never had the plugin must not get it.
func blockers(node chain.Node) (err error) {
	if node.Installed() {
		return nil
	}
	for _, f := range inspect(node).Findings {
		if f.Level == preflight.Blocker {
			err = errors.Join(err, fmt.Errorf("%s. %s", f.Message, f.Remedy))
		}
	}
	return err
}

// awaitPreflight reports whether the node had no blocker before ctx ended.
func awaitPreflight(ctx context.Context, node chain.Node) bool {
	var logged string
	return wait.PollUntilContextCancel(ctx, 2*time.Second, true, func(context.Context) (bool, error) {
		err := blockers(node)
		if err != nil && err.Error() != logged {
			slog.Error("not installing", "error", err)
			logged = err.Error()
		}
		return err == nil, nil
	}) == nil
}
