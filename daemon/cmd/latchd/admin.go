package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
	"github.com/latch-policy/latch/daemon/internal/node/server"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// adminOptions say how operators can watch the daemon.
type adminOptions struct {
	metricsAddress string
	flowHistory    int
	flowLog        flowlog.File
	flowVerdicts   []string
}

func (o *adminOptions) addFlags(f *pflag.FlagSet) {
	f.StringVar(&o.metricsAddress, "metrics-address", "", "serve /metrics, /healthz and /readyz on this HOST:PORT")
	f.IntVar(&o.flowHistory, "flow-history", 8192, "flow records to keep in memory, of plain allowances and of the rest each")
	f.StringVar(&o.flowLog.Path, "flow-log", "", "write flow records as JSON lines to this file, or - for standard output")
	f.StringSliceVar(&o.flowVerdicts, "flow-log-verdicts", nil, "write only these of allow, deny, cut and audit")
	f.Int64Var(&o.flowLog.MaxBytes, "flow-log-max-bytes", 100<<20, "size at which the flow log is renamed to FILE.1; 0 for never")
}

// serveAdmin runs the admin service, the flow records and the metrics until ctx ends or one fails.
func serveAdmin(ctx context.Context, o *options, admin *grpc.Server, parts server.Admin, metrics *server.Metrics) error {
	history := flowlog.NewHistory(o.admin.flowHistory)
	recorder, err := flowlog.NewRecorder(parts.Datapath, flowlog.Namer{Node: parts.Node, Manager: parts.Manager}, history, metrics.CountFlow)
	if err != nil {
		return err
	}
	if o.admin.flowLog.Path != "" {
		if metrics.Shipper, err = o.admin.shipper(history, func(err error) { parts.Manager.Note("flow log", err) }); err != nil {
			return err
		}
		stop := metrics.Shipper.Start()
		defer stop()
	}
	server.RegisterAdmin(admin, parts, recorder)

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return recorder.Run(ctx) })
	group.Go(func() error { return server.Serve(ctx, admin, api.AdminSocket(o.endpoint.RunDir)) })
	if o.admin.metricsAddress != "" {
		group.Go(func() error { return metrics.Serve(ctx, o.admin.metricsAddress) })
	}
	return group.Wait()
}

func (o *adminOptions) shipper(history *flowlog.History, report func(error)) (*flowlog.Shipper, error) {
	filter, err := wire.NewFilter(&adminv1.FlowFilter{Verdicts: o.flowVerdicts})
	if err != nil {
		return nil, fmt.Errorf("--flow-log-verdicts: %w", err)
	}
	var out io.Writer = o.flowLog
	if o.flowLog.Path == "-" {
		// Otherwise a collector that goes away would take the daemon with it.
		signal.Ignore(syscall.SIGPIPE)
		out = os.Stdout
	}
	return flowlog.NewShipper(history, filter, out, report), nil
}
