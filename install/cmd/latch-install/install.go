package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/latch-policy/latch/api"
	cniv1 "github.com/latch-policy/latch/api/cni/v1"
	"github.com/latch-policy/latch/install/internal/chain"
	"github.com/latch-policy/latch/install/internal/kube"
	"github.com/latch-policy/latch/internal/taints"
)

func onceCommand() *cobra.Command {
	var node chain.Node
	cmd := nodeCommand(&node, "once", "Install the plugin, chain it, and exit",
		locked(&node, func(context.Context) error {
			if err := blockers(node); err != nil {
				return err
			}
			err := node.Install()
			if errors.Is(err, chain.ErrRestartMultus) { // which may not even run yet
				slog.Warn(err.Error())
				return nil
			}
			return err
		}))
	installFlags(cmd, &node)
	return cmd
}

func checkCommand() *cobra.Command {
	var node chain.Node
	cmd := nodeCommand(&node, "check", "Exit 0 if the plugin is installed and chained",
		func(context.Context) error { return node.Check() })
	installFlags(cmd, &node)
	return cmd
}

func keepCommand() *cobra.Command {
	var (
		node                 chain.Node
		nodeName, kubeconfig string
	)
	cmd := nodeCommand(&node, "keep", "Install the plugin and keep it chained; stopping undoes nothing",
		locked(&node, func(ctx context.Context) error {
			if nodeName != "" {
				if err := startRemovingTaint(ctx, node, nodeName, kubeconfig); err != nil {
					return err
				}
			}
			// Where latchd has never run and perhaps cannot, a chained plugin
			// would stop every pod from starting.
			mayInstall := node.Installed() || awaitDaemon(ctx, node.RunDir) && awaitPreflight(ctx, node)
			if !mayInstall {
				return nil
			}
			return node.Keep(ctx)
		}))
	installFlags(cmd, &node)
	cmd.Flags().StringVar(&nodeName, "node-name", "",
		"remove the taints "+strings.Join(taints.Keys, ", ")+" from this node once Latch enforces policy there")
	cmd.Flags().StringVar(&kubeconfig, "kubeconfig", "", "how to reach the API server, if not from a pod")
	return cmd
}

func installFlags(cmd *cobra.Command, node *chain.Node) {
	cmd.Flags().StringVar(&node.Plugin, "plugin", sibling("latch"), "the plugin binary to install")
	cmd.Flags().BoolVar(&node.DropIn, "drop-in", true, "also list the plugin in the network's drop-in directory")
}

func startRemovingTaint(ctx context.Context, node chain.Node, name, kubeconfig string) error {
	client, err := kube.NewClient(kubeconfig)
	if err != nil {
		return err
	}
	daemon := func(ctx context.Context) error { return daemonReady(ctx, node.RunDir) }
	go client.RemoveTaint(ctx, name, readiness(daemon, node.Check, primaryPatience))
	return nil
}

// primaryPatience is how long a node may lack a primary before the taint is taken for the cause.
const primaryPatience = 2 * time.Minute

// readiness returns the check on which the taint waits. A primary that does not tolerate
// the taint would wait for Latch, and Latch for it. Without a primary no pod can start,
// and Keep chains as soon as there is one, so Latch gives way.
func readiness(daemon func(context.Context) error, chained func() error, patience time.Duration) func(context.Context) error {
	var waitingSince time.Time
	return func(ctx context.Context) error {
		err := daemon(ctx)
		if err == nil {
			err = chained()
		}
		switch {
		case !errors.Is(err, chain.ErrNoNetwork):
			waitingSince = time.Time{}
		case waitingSince.IsZero():
			waitingSince = time.Now()
		case time.Since(waitingSince) >= patience:
			return kube.ErrOnlyAutomatic
		}
		return err
	}
}

// awaitDaemon reports whether latchd became ready before ctx ended.
func awaitDaemon(ctx context.Context, runDir string) bool {
	slog.Info("first install on this node: waiting for latchd", "socket", api.CNISocket(runDir))
	return wait.PollUntilContextCancel(ctx, 200*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		return daemonReady(ctx, runDir) == nil, nil
	}) == nil
}

func daemonReady(ctx context.Context, runDir string) error {
	conn, err := grpc.NewClient("unix://"+api.CNISocket(runDir), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	if _, err := cniv1.NewCNIServiceClient(conn).Status(ctx, &cniv1.StatusRequest{}); err != nil {
		return fmt.Errorf("latchd is not ready: %w", err)
	}
	return nil
}
