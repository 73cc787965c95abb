package main

import (
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/pflag"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/server"
	"github.com/latch-policy/latch/daemon/internal/node/summary"
	"github.com/latch-policy/latch/daemon/internal/traffic"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// adminOptions say how operators can watch the daemon.
type adminOptions struct {
	metricsAddress string
	flowHistory    int
	flowLog        flowlog.File
	flowVerdicts   []string
	events         bool
	peers          traffic.Disclosure
}

func (o *adminOptions) addFlags(f *pflag.FlagSet) {
	f.StringVar(&o.metricsAddress, "metrics-address", "", "serve /metrics, /healthz, /livez and /readyz on this HOST:PORT")
	f.BoolVar(&o.events, "traffic-events", true, "record an Event on a pod whose policy denies a connection")
	o.peers = traffic.DiscloseWorkload
	f.Var(&o.peers, "report-peers", "what such an Event tells of a peer in another namespace: workload, namespace or nothing")
	f.IntVar(&o.flowHistory, "flow-history", 8192, "flow records to keep in memory, of plain allowances and of the rest each")
	f.StringVar(&o.flowLog.Path, "flow-log", "", "write flow records as JSON lines to this file, or - for standard output")
	f.StringSliceVar(&o.flowVerdicts, "flow-log-verdicts", nil, "write only these of allow, deny, cut and audit")
	f.Int64Var(&o.flowLog.MaxBytes, "flow-log-max-bytes", 100<<20, "size at which the flow log is renamed to FILE.1; 0 for never")
}

// recordFlows returns the recorder of flows, and starts the flow log if there is one.
func (o *adminOptions) recordFlows(parts server.Admin, metrics *server.Metrics, summaries *summary.Summarizer) (_ *flowlog.Recorder, stopLog func(), _ error) {
	history := flowlog.NewHistory(o.flowHistory)
	recorder, err := flowlog.NewRecorder(parts.Datapath, flowlog.Namer{Node: parts.NodeName, Loop: parts.Loop, NameOf: parts.Names.NameOf}, history,
		func(f *adminv1.Flow, e datapath.Event) { metrics.CountFlow(f); summaries.Observe(f, e) })
	if err != nil || o.flowLog.Path == "" {
		return recorder, func() {}, err
	}
	metrics.Shipper, err = o.shipper(history, func(err error) { parts.Health.Report(health.FlowLog, err) })
	if err != nil {
		return nil, nil, err
	}
	return recorder, metrics.Shipper.Start(), nil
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
