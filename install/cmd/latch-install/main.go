// Command latch-install chains the Latch plugin into a node's CNI
// configuration, keeps it there, and removes Latch from the node.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/install/internal/chain"
)

var version = "devel"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := command().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "latch-install:", err)
		os.Exit(1)
	}
}

func command() *cobra.Command {
	root := &cobra.Command{
		Use:               "latch-install",
		Short:             "Chain Latch behind a node's primary CNI plugin, or remove it",
		Version:           version,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(onceCommand(), keepCommand(), checkCommand(), preflightCommand(), removeCommand(), finishRemovalCommand(), idleCommand())
	return root
}

// nodeCommand makes a command that works on this node's CNI directories.
func nodeCommand(node *chain.Node, use, short string, run func(context.Context) error) *cobra.Command {
	cmd := &cobra.Command{
		Use:   use,
		Short: short,
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			// The plugin reads these paths from another working directory.
			for _, dir := range []*string{&node.RunDir, &node.ConfDir} {
				*dir, err = filepath.Abs(*dir)
				if err != nil {
					return err
				}
			}
			return run(cmd.Context())
		},
	}
	cmd.Flags().StringVar(&node.ConfDir, "conf-dir", "/etc/cni/net.d", "the runtime's CNI configuration directory")
	cmd.Flags().StringVar(&node.BinDir, "bin-dir", "/opt/cni/bin", "the runtime's CNI binary directory")
	cmd.Flags().StringVar(&node.RunDir, "run-dir", api.DefaultRunDir, "latchd's run directory")
	return cmd
}

// locked runs a step that changes the node while no other installer does.
func locked(node *chain.Node, step func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		lock, err := node.Lock()
		if err != nil {
			return err
		}
		defer lock.Close()
		return step(ctx)
	}
}

// sibling returns the path of a program that was shipped with this one.
func sibling(name string) string {
	self, err := os.Executable()
	if err != nil {
		return name
	}
	return filepath.Join(filepath.Dir(self), name)
}
