package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/daemon/internal/kube"
	"github.com/latch-policy/latch/daemon/internal/manifest"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/fqdn"
	"github.com/latch-policy/latch/daemon/internal/node/server"
	"github.com/latch-policy/latch/internal/dirlock"
)

// run wires the daemon's parts together, and runs them until ctx ends or one fails.
func run(ctx context.Context, o *options) error {
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: o.logLevel}))
	klog.SetSlogLogger(log)
	src, err := openSource(o, log)
	if err != nil {
		return err
	}
	release, err := claimNode(o.endpoint.RunDir)
	if err != nil {
		return err
	}
	defer release()
	dp, err := datapath.Open(o.datapath, log)
	if err != nil {
		return err
	}
	defer dp.Close()
	manager, err := endpoint.New(o.endpoint, thrifty{src}, dp, log)
	if err != nil {
		return err
	}
	names, err := fqdn.New(o.names, o.endpoint.RunDir, manager, dp, log)
	if err != nil {
		return err
	}
	tc, verdict := dp.Hooks()
	log.Info("starting", "version", version, "node", o.endpoint.Node, "source", src.Status().Name, "tc", tc, "verdict", verdict)

	parts := server.Admin{Node: o.endpoint.Node, Version: version, Manager: manager, Datapath: dp, Source: src}
	metrics := server.NewMetrics(parts)
	cni, admin := server.NewServers(metrics)
	server.RegisterCNI(cni, manager, log)

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return manager.Run(ctx) })
	group.Go(func() error { names.Run(ctx); return nil })
	group.Go(func() error { return server.Serve(ctx, cni, api.CNISocket(o.endpoint.RunDir)) })
	group.Go(func() error { return serveAdmin(ctx, o, admin, parts, metrics) })
	return group.Wait()
}

// claimNode keeps other daemons off the node, until its result is called.
func claimNode(runDir string) (func(), error) {
	var info unix.Stat_t
	if err := errors.Join(os.MkdirAll(runDir, 0o700), unix.Stat(runDir, &info)); err != nil {
		return nil, fmt.Errorf("make the run folder: %w", err)
	}
	if int(info.Uid) != os.Geteuid() || info.Mode&0o022 != 0 {
		return nil, fmt.Errorf("another user could replace the sockets and records in %s (owner %d, mode %o): let only root write there",
			runDir, info.Uid, info.Mode&0o777)
	}
	lock, err := dirlock.Take(runDir, datapath.ErrLocked)
	if err != nil {
		return nil, err
	}
	release, err := datapath.ClaimNode()
	if err != nil {
		lock.Close()
		return nil, err
	}
	return func() { release(); lock.Close() }, nil
}

// teardown makes the daemon's checks, so that wrong flags cannot harm one that runs.
func teardown(o *options) error {
	if lock, err := dirlock.Take(o.endpoint.RunDir, datapath.ErrLocked); err == nil {
		defer lock.Close()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	release, err := datapath.ClaimNode()
	if err != nil {
		return err
	}
	defer release()
	return endpoint.Teardown(o.endpoint.RunDir, o.datapath.Dir)
}

func openSource(o *options, log *slog.Logger) (model.Source, error) {
	if o.manifests != "" {
		return manifest.NewDir(o.manifests, log), nil
	}
	if o.kubeconfig != "" {
		config, err := clientcmd.BuildConfigFromFlags("", o.kubeconfig)
		if err != nil {
			return nil, fmt.Errorf("--kubeconfig: %w", err)
		}
		return kube.New(config, o.endpoint.Node, log)
	}
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("outside a cluster, give --kubeconfig or --manifests: %w", err)
	}
	return kube.New(config, o.endpoint.Node, log)
}
