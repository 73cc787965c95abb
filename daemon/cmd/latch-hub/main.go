// Command latch-hub watches a cluster once for all of Latch's daemons, and collects their reports.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/hub/reports"
	"github.com/latch-policy/latch/daemon/internal/hub/taint"
	"github.com/latch-policy/latch/daemon/internal/kube"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

var version = "devel"

type options struct {
	kubeconfig, namespace             string
	listen, advertise, metricsAddress string
	certificateLifetime, tokenRecheck time.Duration
	rebalance                         time.Duration
	taint                             taint.Config
	reports                           reports.Config
	logLevel                          slog.Level
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := command().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "latch-hub:", err)
		os.Exit(1)
	}
}

func command() *cobra.Command {
	o := &options{reports: reports.Config{Peers: traffic.DiscloseWorkload}}
	root := &cobra.Command{
		Use:   "latch-hub [--kubeconfig FILE]",
		Short: "Feed the cluster's objects to latchd on every node, and collect their reports",
		Long: "latch-hub watches the API server once for all daemons. Without --kubeconfig it uses the cluster\n" +
			"that it runs in. It stores nothing, and stopping it leaves everything enforced.",
		Version:           version,
		Args:              cobra.NoArgs,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		PreRunE:           func(*cobra.Command, []string) error { return o.check() },
		RunE:              func(cmd *cobra.Command, _ []string) error { return run(cmd.Context(), o) },
	}
	f := root.Flags()
	f.SortFlags = false
	root.PersistentFlags().StringVar(&o.kubeconfig, "kubeconfig", "", "watch the cluster that this file names")
	root.PersistentFlags().StringVar(&o.namespace, "namespace", hubv1.DefaultNamespace, "the namespace that Latch is installed in")
	f.StringVar(&o.listen, "listen", ":9848", "serve daemons on this HOST:PORT")
	f.StringVar(&o.advertise, "advertise-host", "", "the address at which daemons reach this replica (default: the host of --listen, or else the address that reaches the API server)")
	f.StringVar(&o.metricsAddress, "metrics-address", "", "serve /metrics, /healthz and /readyz on this HOST:PORT")
	f.DurationVar(&o.certificateLifetime, "certificate-lifetime", 7*24*time.Hour, "how long a certificate is valid; it is replaced after a third of that")
	f.DurationVar(&o.tokenRecheck, "token-recheck", 5*time.Minute, "how often the API server reviews a connected daemon's token again")
	f.DurationVar(&o.rebalance, "rebalance-interval", 5*time.Minute, "how often each daemon chooses a replica again, on average")
	f.DurationVar(&o.taint.After, taint.Flag, 0, "taint new nodes, and those whose daemon has not been ready for this long (default: taint none)")
	f.IntVar(&o.taint.MaxPercent, "taint-max-percent", 10, "the greatest share of nodes to taint for a daemon that is away")
	f.DurationVar(&o.reports.Retention, "report-retention", 30*24*time.Hour, "how long a TrafficReport keeps a connection after it was last seen")
	f.DurationVar(&o.reports.Interval, "report-interval", time.Hour, "how often a TrafficReport that has no new entry is written")
	f.IntVar(&o.reports.MaxBytes, "report-max-bytes", 16_000, "the size limit of a TrafficReport")
	f.Var(&o.reports.Peers, "report-peers", "what a TrafficReport tells of a peer in another namespace: workload, namespace or nothing")
	f.TextVar(&o.logLevel, "log-level", slog.LevelInfo, "debug, info, warn or error")
	root.AddCommand(&cobra.Command{
		Use: "untaint", Short: "Remove Latch's taints from every node, after an uninstall", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return untaint(cmd.Context(), o) },
	})
	return root
}

func untaint(ctx context.Context, o *options) error {
	config, err := kube.Config(o.kubeconfig, "--kubeconfig")
	if err != nil {
		return err
	}
	tainter, err := taint.New(taint.Config{Namespace: o.namespace}, config, prometheus.NewRegistry(), slog.Default())
	if err != nil {
		return err
	}
	return tainter.Uninstall(ctx)
}

func (o *options) check() error {
	if _, _, err := net.SplitHostPort(o.listen); err != nil {
		return fmt.Errorf("--listen: %q is not HOST:PORT or :PORT", o.listen)
	}
	if _, _, err := net.SplitHostPort(o.metricsAddress); err != nil && o.metricsAddress != "" {
		return fmt.Errorf("--metrics-address: %q is not HOST:PORT or :PORT", o.metricsAddress)
	}
	if _, _, err := net.SplitHostPort(o.advertise); err == nil {
		return fmt.Errorf("--advertise-host: %q has a port, which comes from --listen", o.advertise)
	}
	switch {
	case o.namespace == "":
		return errors.New("--namespace must not be empty")
	case o.certificateLifetime < 3*time.Second:
		return errors.New("--certificate-lifetime must be at least 3s")
	case o.tokenRecheck < time.Second || o.rebalance < time.Second:
		return errors.New("--token-recheck and --rebalance-interval must be at least 1s")
	case o.reports.Retention < time.Second || o.reports.Interval < time.Second:
		return errors.New("--report-retention and --report-interval must be at least 1s")
	case o.reports.MaxBytes < 4000 || o.reports.MaxBytes > 1_000_000:
		return errors.New("--report-max-bytes must be from 4000 to 1000000")
	case o.taint.After < 0 || o.taint.MaxPercent < 0 || o.taint.MaxPercent > 100:
		return errors.New("--taint-after must not be negative, and --taint-max-percent must be from 0 to 100")
	}
	return nil
}
