package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/bigcluster"
	"github.com/latch-policy/latch/conformance/internal/dnszone"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// One outside host is the resolver, and answers on all of siteNet.
var (
	resolverAddr = netip.MustParseAddr("198.51.100.53")
	siteNet      = netip.MustParsePrefix("198.18.0.0/15")
)

const (
	siteName = "api.shop.example"
	sitePort = 8443
)

// waits are the milliseconds that each probe took.
type waits struct{ lookups, reads sample }

// besideCommits compares the probes during commits, whose lengths it has, and at rest.
type besideCommits struct {
	commits      sample
	during, rest waits
}

// prober does, as the first local pod and as an operator, what must not wait for a commit.
type prober struct {
	pod   *lab.Pod
	zone  dnszone.Zone
	site  netip.Addr // the last one published
	admin adminv1.AdminServiceClient
}

func (r *rig) newProber() *prober {
	p, world := &prober{pod: r.pods[0], site: siteNet.Addr()}, r.lab.AddOutside(resolverAddr.String())
	must.NoError(r.t, r.lab.Router.Do(func() error {
		routes, err := netlink.RouteGet(resolverAddr.AsSlice())
		if err != nil {
			return err
		}
		return netlink.RouteAdd(&netlink.Route{Dst: lab.IPNet(siteNet), Gw: routes[0].Gw})
	}))
	must.NoError(r.t, world.Link("lo", func(lo netlink.Link) error {
		return netlink.RouteAdd(&netlink.Route{
			Dst: lab.IPNet(siteNet), LinkIndex: lo.Attrs().Index, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST,
		})
	}))
	lab.Serve(r.t, world, lab.TCP(sitePort))
	p.zone.Serve(r.t, world)
	conn, err := grpc.NewClient("unix:"+api.AdminSocket(r.node.RunDir), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must.NoError(r.t, err)
	r.t.Cleanup(func() { conn.Close() })
	p.admin = adminv1.NewAdminServiceClient(conn)
	return p
}

// lookUp resolves the site to an address that it has never had, and connects to that.
func (p *prober) lookUp() error {
	p.site = p.site.Next()
	p.zone.Publish(1, []netip.Addr{p.site}, siteName)
	return p.pod.Do(func() error {
		if _, _, err := (&dns.Client{Timeout: must.Patience()}).Exchange(dnszone.Query(siteName, lab.IPv4), netip.AddrPortFrom(resolverAddr, 53).String()); err != nil {
			return err
		}
		conn, err := net.DialTimeout("tcp4", netip.AddrPortFrom(p.site, sitePort).String(), must.Patience())
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

func (p *prober) listEndpoints() error {
	_, err := p.admin.ListEndpoints(context.Background(), &adminv1.ListEndpointsRequest{})
	return err
}

// explain fails unless a site that was never resolved is denied. Otherwise a late answer would not show.
func (p *prober) explain() error {
	resp, err := p.admin.Explain(context.Background(), &adminv1.ExplainRequest{From: p.pod.Name, To: siteNet.Addr().String(), Port: fmt.Sprint(sitePort)})
	if err == nil && resp.Verdict != adminv1.VerdictDeny {
		return fmt.Errorf("the verdict on an unresolved site is %s", resp.Verdict)
	}
	return err
}

// sample repeats the lookup and the reads side by side, for as long as during runs.
func (p *prober) sample(to *waits, during func()) error {
	stop := make(chan struct{})
	repeat := func(took *sample, probes ...func() error) error {
		for n := 0; ; n++ {
			began := time.Now()
			if err := probes[n%len(probes)](); err != nil {
				return err
			}
			*took = append(*took, time.Since(began).Seconds()*1000)
			select {
			case <-stop:
				return nil
			case <-time.After(2 * time.Millisecond):
			}
		}
	}
	var lookupErr, readErr error
	var wg sync.WaitGroup
	wg.Go(func() { lookupErr = repeat(&to.lookups, p.lookUp) })
	wg.Go(func() { readErr = repeat(&to.reads, p.listEndpoints, p.explain) })
	func() {
		defer wg.Wait()
		defer close(stop)
		during()
	}()
	return errors.Join(lookupErr, readErr)
}

// probeBesideCommits has broad commits of its own, so that the probes slow no other row.
// Each is followed by as long a time at rest.
func (r *rig) probeBesideCommits() (b besideCommits) {
	p, policy := r.newProber(), bigcluster.DomainPolicy(r.cluster.Locals[0], resolverAddr, siteName)
	r.editOne(0, func(*bigcluster.Pod, int) runtime.Object { return policy })
	defer r.write(policy, true)
	must.NoError(r.t, p.lookUp()) // ARP is no part of it
	r.editOne(0, broad)           // from here on, each version undoes the last
	r.settle()
	for range size(10, 2) {
		var took float64
		must.NoError(r.t, p.sample(&b.during, func() { took = r.editOne(0, broad) }))
		b.commits = append(b.commits, took)
		r.settle()
		must.NoError(r.t, p.sample(&b.rest, func() { time.Sleep(time.Duration(took * float64(time.Millisecond))) }))
	}
	return b
}

func (b besideCommits) describe(during, rest sample) string {
	return fmt.Sprintf("worst %.1f ms, median %.1f, of %d; at rest %.1f and %.1f; commit median %.0f ms",
		during.quantile(1), during.median(), len(during), rest.quantile(1), rest.median(), b.commits.median())
}
