// Command latchd is Latch's node daemon.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/api"
	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/hubclient"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/fqdn"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/node/rundir"
)

var version = "devel"

type options struct {
	loop                  reconcile.Config
	runDir                string
	netnsDirs             []string
	outsidePolicy         []string
	sweepInterval         time.Duration
	datapath              datapath.Config
	names                 fqdn.Config
	kubeconfig, manifests string
	hub                   hubclient.Config
	reportAddresses       bool
	logLevel              slog.Level
	admin                 adminOptions
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := command().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "latchd:", err)
		os.Exit(1)
	}
}

func command() *cobra.Command {
	o := &options{datapath: datapath.DefaultConfig()}
	root := &cobra.Command{
		Use:   "latchd --node-name NAME [--kubeconfig FILE | --manifests DIR] [--hub HOST:PORT]",
		Short: "Enforce network policy on this node",
		Long: "latchd keeps this node's network policy in the kernel. Without --kubeconfig or --manifests\n" +
			"it uses the cluster that it runs in. Stopping it leaves everything enforced.",
		Version:           version,
		Args:              cobra.NoArgs,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		PreRunE:           func(*cobra.Command, []string) error { return o.check() },
		RunE:              func(cmd *cobra.Command, _ []string) error { return run(cmd.Context(), o) },
	}
	root.PersistentFlags().StringVar(&o.runDir, "run-dir", api.DefaultRunDir, "directory for sockets and endpoint records")
	root.PersistentFlags().StringVar(&o.datapath.Dir, "bpf-dir", o.datapath.Dir, "directory for pins, on a BPF file system; one is mounted if need be")

	f := root.Flags()
	f.SortFlags = false
	f.StringVar(&o.loop.Node, "node-name", "", "this node's name in the cluster (required)")
	f.StringVar(&o.kubeconfig, "kubeconfig", "", "watch the cluster that this file names")
	f.StringVar(&o.manifests, "manifests", "", "watch this directory of manifests instead of a cluster")
	f.StringVar(&o.hub.Address, "hub", "", "use latch-hub at this HOST:PORT; a HOST of the form NAME.NAMESPACE.svc stands for that Service's endpoints")
	f.StringVar(&o.hub.Namespace, "hub-namespace", hubv1.DefaultNamespace, "the hub's namespace, unless --hub names a Service")
	f.StringVar(&o.hub.TokenFile, "hub-token-file", "", "the service account token to show the hub (default: ask the API server for one, bound to this node)")
	f.BoolVar(&o.loop.Audit, "audit", false, "enforce no policy, and record what each would do")
	f.StringVar(&o.loop.DenyAction, "deny-action", model.DenyDrop, "drop or reject what policy denies, in a namespace without the label "+model.DenyLabel)
	f.StringSliceVar(&o.loop.RoutingNamespaces, "routing-namespaces", nil, "namespaces whose pods may send from any address")
	f.StringSliceVar(&o.outsidePolicy, "networks-outside-policy", nil, "Multus networks, as NAMESPACE/NAME, that isolated pods may have; nothing is enforced there")
	f.StringSliceVar(&o.netnsDirs, "netns-dirs", []string{"/run/netns", "/var/run/netns"}, "where the runtime mounts network namespaces")
	f.BoolVar(&o.reportAddresses, "report-addresses", true, "list this node's further addresses on its Node, so that other nodes' Deny rules cover them")
	f.Func("trusted-resolvers", "addresses or CIDRs whose DNS answers count for domain-name rules (default: the kube-dns pods, and a cache on the node)", o.trust)
	f.DurationVar(&o.names.MinTTL, "dns-min-ttl", time.Minute, "the least time for which a DNS answer allows new connections")
	f.TextVar(&o.logLevel, "log-level", slog.LevelInfo, "debug, info, warn or error")
	f.DurationVar(&o.loop.CheckInterval, "check-interval", 2*time.Second, "how often to repair hooks, pins and sockets, clear away dead endpoints and adopt pods")
	f.DurationVar(&o.sweepInterval, "sweep-interval", 10*time.Second, "how often to free expired flows")

	d := &o.datapath
	f.BoolVar(&d.NoMount, "no-mount", false, "fail if --bpf-dir is not on a BPF file system, rather than mount one")
	f.StringVar((*string)(&d.TCHook), "tc-hook", string(d.TCHook), "how to attach to veths: auto, tcx or clsact")
	f.StringVar((*string)(&d.VerdictHook), "verdict-hook", string(d.VerdictHook), "how to attach the verdict: auto, netfilter or xt_bpf")
	f.Uint32Var(&d.Mark, "packet-mark", d.Mark, "the one bit of the packet mark that the xt_bpf hook uses")
	f.Lookup("packet-mark").DefValue = fmt.Sprintf("%#x", d.Mark)
	f.Uint32Var(&d.MaxFlows, "max-flows", d.MaxFlows, "answered flows outside the direct flow table, on the node")
	f.Uint32Var(&d.MaxFlowsPerPod, "max-flows-per-pod", d.MaxFlowsPerPod, "answered flows outside the direct flow table, of one pod")
	f.Uint32Var(&d.MaxPendingFlows, "max-pending-flows", d.MaxPendingFlows, "size of each of the two tables of unanswered flows")
	f.Uint32Var(&d.MaxAddresses, "max-addresses", d.MaxAddresses, "addresses of pods and nodes in the cluster")
	f.Uint32Var(&d.MaxRows, "max-rows", d.MaxRows, "rows in each table of compiled rules")
	f.Uint32Var(&d.EventRate, "event-rate", d.EventRate, "flow records a second for one pod, for drops and for new flows each")
	f.Uint32Var(&d.DirectEntries, "seats", d.DirectEntries, "entries of the direct-mapped flow table that flows may take")
	f.Lookup("seats").Hidden = true // only tests have a reason to close any
	for stage := range datapath.Stages {
		f.DurationVar(&d.Timeouts[stage], "timeout-"+stage.String(), d.Timeouts[stage], "how long a flow in the "+stage.String()+" stage lives idle")
	}
	o.admin.addFlags(f)
	root.MarkFlagsMutuallyExclusive("kubeconfig", "manifests")
	root.MarkFlagsMutuallyExclusive("hub", "manifests")

	root.AddCommand(
		preflightCommand(o, f),
		action("disable", "Let everything pass, at once, whether or not the daemon runs", "Enforcement is off on this node. `latchd enable` turns it on.",
			func() error { return rundir.SetDisabled(o.runDir, d.Dir, true) }),
		action("enable", "Enforce again after disable", "Enforcement is on.",
			func() error { return rundir.SetDisabled(o.runDir, d.Dir, false) }),
		action("mount", "From a container, mount a BPF file system on the node if --bpf-dir lacks one", "The directory for pins is on a BPF file system.",
			func() error { return datapath.MountOnNode(d.Dir) }),
		action("teardown", "Remove every hook, pin and record; stop the daemon first", "Latch has left the kernel.",
			func() error { return rundir.Teardown(o.runDir, d.Dir) }),
	)
	return root
}

func action(name, short, done string, do func() error) *cobra.Command {
	return &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
		if err := do(); err != nil {
			return err
		}
		_, err := fmt.Fprintln(cmd.OutOrStdout(), done)
		return err
	}}
}
