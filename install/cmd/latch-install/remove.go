package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/install/internal/chain"
	"github.com/latch-policy/latch/install/internal/kube"
	"github.com/latch-policy/latch/internal/settings"
)

func removeCommand() *cobra.Command {
	var (
		node           chain.Node
		bpfDir, latchd string
		keepBinary     bool
	)
	cmd := nodeCommand(&node, "remove", "Unchain the plugin and undo all that a stopped latchd left on this node",
		locked(&node, func(ctx context.Context) error {
			// Unchaining comes first: whatever fails later, pods can start.
			if err := node.Unchain(); err != nil {
				return err
			}
			teardown := exec.CommandContext(ctx, latchd, "teardown", "--run-dir", node.RunDir, "--bpf-dir", bpfDir)
			teardown.Stdout, teardown.Stderr = os.Stdout, os.Stderr
			if err := teardown.Run(); err != nil {
				return fmt.Errorf("the plugin is unchained, but latchd teardown failed: %w", err)
			}
			_ = os.Remove(settings.LastReadyFile(node.RunDir))
			_ = syscall.Rmdir(node.RunDir) // it stays if it holds others' files
			if !keepBinary {
				if err := node.RemoveBinary(); err != nil {
					return err
				}
			}
			slog.Info("removed Latch from this node")
			return nil
		}))
	cmd.Flags().StringVar(&node.CacheDir, "cache-dir", "/var/lib/cni", "the runtime's CNI cache directory")
	cmd.Flags().StringVar(&bpfDir, "bpf-dir", "/sys/fs/bpf/latch", "latchd's directory of pinned maps and links")
	cmd.Flags().StringVar(&latchd, "latchd", sibling("latchd"), "the latchd binary, for its teardown command")
	cmd.Flags().BoolVar(&keepBinary, "keep-binary", false, "leave the plugin binary, and the runtime's cache, as they are")
	return cmd
}

// finishRemovalCommand is the chart's last step.
func finishRemovalCommand() *cobra.Command {
	var (
		kubeconfig string
		timeout    time.Duration
	)
	cmd := &cobra.Command{
		Use:    "finish-removal NAMESPACE DAEMONSET",
		Short:  "Wait until a DaemonSet has cleaned every node, then delete it",
		Hidden: true,
		Args:   cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			client, err := kube.NewClient(kubeconfig)
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
			defer cancel()
			return client.FinishRemoval(ctx, args[0], args[1])
		},
	}
	cmd.Flags().StringVar(&kubeconfig, "kubeconfig", "", "how to reach the API server, if not from a pod")
	cmd.Flags().DurationVar(&timeout, "timeout", 4*time.Minute, "how long to wait")
	return cmd
}

// idleCommand gives a DaemonSet whose init container does the work something to run.
func idleCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "idle",
		Short:  "Do nothing until stopped",
		Hidden: true,
		Args:   cobra.NoArgs,
		Run:    func(cmd *cobra.Command, _ []string) { <-cmd.Context().Done() },
	}
}
