package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/transport"
	"k8s.io/klog/v2"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/daemon/internal/hubclient"
	"github.com/latch-policy/latch/daemon/internal/kube"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/ack"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/fqdn"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/nodeaddr"
	"github.com/latch-policy/latch/daemon/internal/node/podstate"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/node/reject"
	"github.com/latch-policy/latch/daemon/internal/node/rundir"
	"github.com/latch-policy/latch/daemon/internal/node/server"
	"github.com/latch-policy/latch/daemon/internal/node/summary"
)

// run claims the node and opens its kernel state, and then serves until ctx ends or a part fails.
func run(ctx context.Context, o *options) error {
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: o.logLevel}))
	klog.SetSlogLogger(log)
	hub, err := openHub(o, log)
	if err != nil {
		return err
	}
	source, err := openSource(o, hub, log, nil)
	if err != nil {
		return err
	}
	dir := &rundir.Dir{Path: o.runDir}
	if err := dir.Claim(); err != nil {
		return err
	}
	defer dir.Close()
	release, err := datapath.ClaimNode()
	if err != nil {
		return err
	}
	defer release()
	dp, err := datapath.Open(o.datapath, log)
	if err != nil {
		return err
	}
	defer dp.Close()
	dp.SetDisabled(dir.Disabled())
	if dp.Disabled() {
		log.Warn("enforcement is off on this node until `latchd enable`")
	}
	tc, verdict := dp.Hooks()
	log.Info("starting", "version", version, "node", o.loop.Node, "source", source.Status().Name, "tc", tc, "verdict", verdict)
	return serve(ctx, o, source, hub, dir, dp, log)
}

// serve wires the daemon's parts together. hub is nil without --hub.
func serve(ctx context.Context, o *options, source model.Source, hub *hubclient.Client, dir *rundir.Dir, dp *datapath.Datapath, log *slog.Logger) error {
	interval := o.loop.CheckInterval
	h := health.New(log)
	names, err := fqdn.NewCache(rundir.Names(dir.Path), dp)
	if err != nil {
		return err
	}
	loop := reconcile.New(o.loop, dp, names, source.Record, h, log)
	node := &endpoint.Node{
		Config: endpoint.Config{NetnsDirs: o.netnsDirs, CheckInterval: interval, OutsidePolicy: o.outsidePolicy},
		Loop:   loop, Datapath: dp, Source: source, Health: h, Log: log,
		Store: endpoint.NewStore(rundir.Records(dir.Path), loop, h, log),
	}
	if err := node.Restore(); err != nil {
		return err
	}
	addrs, err := nodeaddr.Open(loop)
	if err != nil {
		return err
	}
	defer addrs.Close()
	snooper := &fqdn.Snooper{Config: o.names, Cache: names, Loop: loop, Datapath: dp, Health: h, Log: log}
	states := podstate.Reader{Datapath: dp, Source: source, Health: h, OutsidePolicy: o.outsidePolicy, DNSBypass: snooper.Bypass}
	publisher := podstate.NewPublisher(states, loop, log)

	parts := server.Admin{NodeName: o.loop.Node, Version: version, Node: node, States: states, Names: names}
	reporter := ack.Reporter{Hub: hub, Node: parts}
	if hub != nil {
		parts.Survey = reporter.Survey
	}
	metrics := server.NewMetrics(parts)
	cni := server.NewCNISocket(api.CNISocket(dir.Path), metrics)
	admin := server.NewAdminSocket(api.AdminSocket(dir.Path))
	server.RegisterCNI(cni.Server, endpoint.CNI{Node: node}, publisher)
	summaries := summary.Config{Node: o.loop.Node, Loop: loop, Datapath: dp, Record: func(model.Event) {}, Peers: o.admin.peers}
	if o.admin.events {
		summaries.Record = source.Record
	}
	if hub != nil {
		summaries.Outbox, err = summary.OpenOutbox(rundir.Summaries(dir.Path))
		h.Report(health.Summaries, err)
		defer func() { h.Report(health.Summaries, summaries.Outbox.Close()) }()
	}
	summarizer := summary.New(summaries)
	recorder, stopFlowLog, err := o.admin.recordFlows(parts, metrics, summarizer)
	if err != nil {
		return err
	}
	defer stopFlowLog()
	server.RegisterAdmin(admin.Server, parts, recorder)

	// The loop stops last, so that every call that waits for it gets its answer.
	loopCtx, stopLoop := context.WithCancel(context.WithoutCancel(ctx))
	var writer errgroup.Group
	writer.Go(func() error { loop.Run(loopCtx); return nil })
	defer func() { stopLoop(); _ = writer.Wait(); node.Store.Save() }()

	group, ctx := errgroup.WithContext(ctx)
	start := func(job func(context.Context)) { group.Go(func() error { job(ctx); return nil }) }
	repeat := func(job health.Job, interval time.Duration, run func() error) {
		start(func(ctx context.Context) { h.Repeat(ctx, job, interval, run) })
	}
	start(func(ctx context.Context) { tuneCollector(ctx, loop) })
	group.Go(func() error { return source.Run(ctx, loop.Submit) })
	start(endpoint.NewChecker(node).Run)
	start(node.Store.Run)
	start(snooper.Run)
	if hub != nil {
		start(reporter.Run)
		start(func(ctx context.Context) { hub.WithLeader(ctx, "traffic", summaries.Outbox.Send) })
		repeat(health.Summaries, interval, summaries.Outbox.SaveFresh)
	}
	start(func(ctx context.Context) { summarizer.Run(ctx, names.NameOf) })
	repeat(health.Publishing, interval, func() error { return publisher.PublishAll(ctx) })
	repeat(health.ManifestList, interval, func() error { return saveUsedManifests(source, dir.Path) })
	start(func(ctx context.Context) { addrs.Follow(ctx, h, interval) })
	if o.reportAddresses {
		repeat(health.Reporting, interval, func() error { return addrs.Report(ctx, source) })
	}
	repeat(health.Sweep, o.sweepInterval, dp.Sweep)
	repeat(health.RunDir, interval, func() error {
		if err := dir.Claim(); err != nil {
			return err
		}
		return errors.Join(cni.Restore(log), admin.Restore(log), dir.RestoreDisabled(dp))
	})
	group.Go(func() error { return cni.Serve(ctx) })
	group.Go(func() error { return admin.Serve(ctx) })
	rejecter := reject.New(loop, h)
	defer rejecter.Close()
	group.Go(func() error { return recorder.Run(ctx, rejecter.Answer) })
	if o.admin.metricsAddress != "" {
		group.Go(func() error { return metrics.Serve(ctx, o.admin.metricsAddress) })
	}
	err = group.Wait()
	h.Report(health.ManifestList, saveUsedManifests(source, dir.Path))
	return err
}

// openSource sends requests to an API server through wrap, unless that is nil.
func openSource(o *options, hub *hubclient.Client, log *slog.Logger, wrap transport.WrapperFunc) (model.Source, error) {
	if o.manifests != "" {
		return openManifests(o, log)
	}
	config, err := kube.Config(o.kubeconfig, "--kubeconfig or --manifests")
	if err != nil {
		return nil, err
	}
	config.Wrap(wrap)
	return kube.New(config, o.loop.Node, hub, log)
}

// openHub returns nil without --hub.
func openHub(o *options, log *slog.Logger) (*hubclient.Client, error) {
	if o.hub.Address == "" {
		return nil, nil
	}
	config, err := kube.Config(o.kubeconfig, "--kubeconfig or --manifests")
	if err != nil {
		return nil, err
	}
	return hubclient.New(o.hub, config, o.loop.Node, log)
}
