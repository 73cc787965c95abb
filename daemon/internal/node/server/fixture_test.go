package server

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/manifest"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
	"github.com/latch-policy/latch/daemon/internal/node/fqdn"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/podstate"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/sandboxed"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { sandboxed.Main(m) }

// The tests have a network namespace to themselves.
const metricsAddress = "127.0.0.1:9090"

// daemon has latchd's parts in this process, so that a test can come between them.
type daemon struct {
	Admin
	client adminv1.AdminServiceClient
}

// startDaemon follows a directory of manifests. The loop gets what wrap makes of the FQDN cache.
func startDaemon(t *testing.T, manifests string, config fqdn.Config, wrap func(reconcile.Names) reconcile.Names) *daemon {
	must.NoError(t, netlink.LinkSetUp(must.Get(netlink.LinkByName("lo"))))
	log, dir := slog.New(slog.NewTextHandler(t.Output(), nil)), t.TempDir()
	sizes := datapath.DefaultConfig()
	sizes.Dir = sandboxed.BPFDir(t)
	dp, err := datapath.Open(sizes, log)
	must.NoError(t, err)
	t.Cleanup(dp.Close)

	h, source := health.New(log), manifest.NewDir(manifests, log)
	names := must.Get(fqdn.NewCache(filepath.Join(dir, "names.jsonl"), dp))
	loop := reconcile.New(reconcile.Config{Node: "node", CheckInterval: time.Hour}, dp, wrap(names), source.Record, h, log)
	node := &endpoint.Node{
		Config: endpoint.Config{CheckInterval: time.Hour}, Loop: loop, Datapath: dp, Source: source, Health: h, Log: log,
		Store: endpoint.NewStore(filepath.Join(dir, "endpoints"), loop, h, log),
	}
	must.NoError(t, node.Restore())
	snooper := &fqdn.Snooper{Config: config, Cache: names, Loop: loop, Datapath: dp, Health: h, Log: log}
	parts := Admin{NodeName: "node", Node: node, States: podstate.Reader{Datapath: dp, Source: source, Health: h, DNSBypass: snooper.Bypass}, Names: names}
	metrics, socket := NewMetrics(parts), NewAdminSocket(filepath.Join(dir, "admin"))
	recorder := must.Get(flowlog.NewRecorder(dp, flowlog.Namer{Node: "node", Loop: loop, NameOf: names.NameOf}, flowlog.NewHistory(100), func(f *adminv1.Flow, _ datapath.Event) { metrics.CountFlow(f) }))
	RegisterAdmin(socket.Server, parts, recorder)

	var jobs sync.WaitGroup
	t.Cleanup(jobs.Wait)
	for _, job := range []func(context.Context){loop.Run, endpoint.NewChecker(node).Run, snooper.Run} {
		jobs.Go(func() { job(t.Context()) })
	}
	for _, job := range []func(context.Context) error{
		socket.Serve, func(ctx context.Context) error { return recorder.Run(ctx, func(datapath.Event) {}) },
		func(ctx context.Context) error { return source.Run(ctx, loop.Submit) },
		func(ctx context.Context) error { return metrics.Serve(ctx, metricsAddress) },
	} {
		jobs.Go(func() {
			if err := job(t.Context()); err != nil && t.Context().Err() == nil {
				t.Error(err)
			}
		})
	}
	must.Become(t, "the daemon has started", h.HasStarted)
	conn := must.Get(grpc.NewClient("unix:"+socket.path, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.WaitForReady(true))))
	t.Cleanup(func() { conn.Close() })
	return &daemon{parts, adminv1.NewAdminServiceClient(conn)}
}

// host is a network namespace behind a veth of the node.
type host struct{ netns netns.NsHandle }

// newHost gives the node's end of the veth one address, and the host's eth0 the others of the same /24.
func newHost(t *testing.T, veth string, gateway netip.Addr, addrs ...netip.Addr) (h host) {
	must.NoError(t, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
	must.NoError(t, onOwnThread(func() (err error) { h.netns, err = netns.New(); return err }))
	t.Cleanup(func() { h.netns.Close() })
	link := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: veth, Flags: net.FlagUp}, PeerName: "eth0", PeerNamespace: netlink.NsFd(h.netns)}
	must.NoError(t, netlink.LinkAdd(link))
	t.Cleanup(func() { must.NoError(t, netlink.LinkDel(link)) })
	must.NoError(t, netlink.AddrAdd(link, must.Get(netlink.ParseAddr(gateway.String()+"/24"))))
	inside := must.Get(netlink.NewHandleAt(h.netns))
	defer inside.Close()
	eth0 := must.Get(inside.LinkByName("eth0"))
	must.NoError(t, inside.LinkSetUp(eth0))
	for _, addr := range addrs {
		must.NoError(t, inside.AddrAdd(eth0, must.Get(netlink.ParseAddr(addr.String()+"/24"))))
	}
	must.NoError(t, inside.RouteAdd(&netlink.Route{Gw: gateway.AsSlice()}))
	return h
}

func (h host) path() string { return fmt.Sprint("/proc/self/fd/", int(h.netns)) }

// do calls f inside the host.
func (h host) do(f func() error) error {
	return onOwnThread(func() error {
		if err := netns.Set(h.netns); err != nil {
			return err
		}
		return f()
	})
}

// onOwnThread calls f on a thread that ends with it.
func onOwnThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		done <- f()
	}()
	return <-done
}
