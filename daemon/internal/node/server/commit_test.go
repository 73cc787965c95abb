package server

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/fqdn"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/internal/must"
)

// heldNames stops the loop just before a commit's writes, and again just after them.
type heldNames struct {
	reconcile.Names
	armed        atomic.Bool
	held, resume chan struct{}
	ended        <-chan struct{}
}

func (h *heldNames) Prepare(next map[model.PodID]*compile.Domains) {
	h.Names.Prepare(next)
	h.hold()
}

func (h *heldNames) Commit() {
	h.hold()
	h.Names.Commit()
}

func (h *heldNames) hold() {
	if h.armed.Load() {
		h.held <- struct{}{}
		select {
		case <-h.resume:
		case <-h.ended:
		}
	}
}

const clientManifests = `
apiVersion: v1
kind: Pod
metadata: {namespace: shop, name: client}
---
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: names}
spec: {tier: Admin, priority: 1, subject: {pods: {namespaceSelector: {}, podSelector: {}}}, egress: [%s
  {action: Accept, to: [{networks: [192.0.2.53/32]}]},
  {action: Accept, to: [{domainNames: ['*.allowed.test']}]},
  {action: Deny, to: [{networks: [0.0.0.0/0]}]}]}
`

// sites are names whose addresses are on the outside host.
var sites = map[string]netip.Addr{
	"earlier.allowed.test.": netip.MustParseAddr("192.0.2.101"),
	"before.allowed.test.":  netip.MustParseAddr("192.0.2.102"),
	"after.allowed.test.":   netip.MustParseAddr("192.0.2.103"),
}

var resolver = netip.MustParseAddrPort("192.0.2.53:53")

// serveSites starts a host that resolves the sites, and listens on their port 443.
func serveSites(t *testing.T) {
	addrs := []netip.Addr{resolver.Addr()}
	for _, addr := range sites {
		addrs = append(addrs, addr)
	}
	server := &dns.Server{Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply, name := new(dns.Msg).SetReply(query), query.Question[0].Name
		reply.Answer = []dns.RR{must.Get(dns.NewRR(fmt.Sprintf("%s 3600 A %s", name, sites[name])))}
		_ = w.WriteMsg(reply)
	})}
	var listener net.Listener
	must.NoError(t, newHost(t, "outside", netip.MustParseAddr("192.0.2.1"), addrs...).do(func() (err error) {
		server.PacketConn = must.Get(net.ListenPacket("udp4", resolver.String()))
		listener, err = net.Listen("tcp4", ":443")
		return err
	}))
	t.Cleanup(func() { listener.Close(); server.PacketConn.Close() })
	go func() { _ = server.ActivateAndServe() }()
}

func (h host) resolve(name string) error {
	return h.do(func() error {
		_, _, err := (&dns.Client{Timeout: must.Patience()}).Exchange(new(dns.Msg).SetQuestion(name, dns.TypeA), resolver.String())
		return err
	})
}

func (h host) connect(name string, wait time.Duration) error {
	return h.do(func() error {
		conn, err := net.DialTimeout("tcp4", netip.AddrPortFrom(sites[name], 443).String(), wait)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// remotePods returns pods of another node, each with an address.
func remotePods(count int) model.Update {
	update, addr := model.NewUpdate(), netip.MustParseAddr("10.128.0.0")
	for n := range count {
		addr = addr.Next()
		pod := &model.Pod{Key: model.Key{Namespace: "far", Name: fmt.Sprint("pod-", n)}, Node: "other", Labels: model.LabelsOf(map[string]string{"app": "far"}), Claims: []model.Claim{{Addr: addr}}}
		update.Pods[pod.Key] = pod
	}
	return update
}

func TestAnswersAndReadsDoNotWaitForACommit(t *testing.T) {
	const rewritten = 50_000
	ctx, cancel := context.WithTimeout(t.Context(), 2*must.Patience())
	defer cancel()
	dir := t.TempDir()
	writePolicy := func(firstRule string) {
		draft := filepath.Join(t.TempDir(), "draft")
		must.NoError(t, os.WriteFile(draft, fmt.Appendf(nil, clientManifests, firstRule), 0o600))
		must.NoError(t, os.Rename(draft, filepath.Join(dir, "cluster.yaml")))
	}
	writePolicy("")
	names := &heldNames{held: make(chan struct{}, 2), resume: make(chan struct{}), ended: ctx.Done()}
	d := startDaemon(t, dir, fqdn.Config{Trusted: []netip.Prefix{netip.PrefixFrom(resolver.Addr(), 32)}}, func(cache reconcile.Names) reconcile.Names {
		names.Names = cache
		return names
	})
	serveSites(t)
	client, id := newHost(t, "client", netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")), model.PodID{Key: model.Key{Namespace: "shop", Name: "client"}}
	must.NoError(t, endpoint.CNI{Node: d.Node}.Add(ctx, reconcile.Attachment{ContainerID: "client", Ifname: "eth0"}, client.path(), id))
	d.Loop.Submit(remotePods(rewritten))
	old, oldTables := must.Get(d.Loop.Sync(ctx)), must.Get(d.Datapath.Read())
	must.Eventually(t, func() error { // the snooper may still be starting
		must.NoError(t, client.resolve("earlier.allowed.test."))
		return client.connect("earlier.allowed.test.", must.Scale(2*time.Second))
	})

	names.armed.Store(true)
	writePolicy("{action: Accept, to: [{pods: {namespaceSelector: {}, podSelector: {matchLabels: {app: far}}}}]},")
	must.NoError(t, d.Source.Flush(ctx))
	for commits, site := range []string{"before.allowed.test.", "after.allowed.test."} {
		select {
		case <-names.held:
		case <-ctx.Done():
			t.Fatal("the commit never came")
		}
		if err := client.connect(site, 200*time.Millisecond); err == nil {
			t.Fatalf("%s was open before its answer", site)
		}
		must.NoError(t, client.resolve(site))
		d.expectAllowed(ctx, t, site)
		must.NoError(t, client.connect(site, must.Patience()))
		d.expectReads(ctx, t)
		d.expectStatusToWait(ctx, t)
		if got, want := d.Datapath.Epoch(), old.Epoch+uint64(commits); got != want || d.Loop.Snapshot().Epoch != old.Epoch {
			t.Fatalf("at %s the kernel's epoch is %d, want %d, and the snapshot's %d, want %d", site, got, want, d.Loop.Snapshot().Epoch, old.Epoch)
		}
		names.resume <- struct{}{}
	}

	if resp := must.Get(d.client.Status(ctx, &adminv1.StatusRequest{})); !resp.Ready || len(resp.Problems) > 0 {
		t.Errorf("after the commit, the status is %v", resp)
	}
	changed := 0
	for addr, binding := range must.Get(d.Datapath.Read()).Addresses {
		if binding != oldTables.Addresses[addr] {
			changed++
		}
	}
	if changed < rewritten || d.Loop.Snapshot().Compiled.Pod(id).RuleSets[model.Egress] == old.Compiled.Pod(id).RuleSets[model.Egress] {
		t.Errorf("the commit rewrote %d addresses, or left the pod's egress rule set as it was", changed)
	}
	for site := range sites {
		must.NoError(t, client.connect(site, must.Patience()))
	}
	if differences := must.Get(d.client.Verify(ctx, &adminv1.VerifyRequest{})).Differences; len(differences) > 0 {
		t.Errorf("verify finds %q", differences)
	}
}

// expectAllowed wants explain and the kernel to allow a site, with a note that a change is under way.
func (d *daemon) expectAllowed(ctx context.Context, t *testing.T, site string) {
	t.Helper()
	resp, err := d.client.Explain(ctx, &adminv1.ExplainRequest{From: "shop/client", To: sites[site].String(), Port: "443", Services: &adminv1.ServiceList{}})
	must.NoError(t, err)
	noted := slices.ContainsFunc(resp.Notes, func(note string) bool { return strings.Contains(note, "still applying a change") })
	if resp.Egress.GetKernel().GetVerdict() != adminv1.VerdictAllow || resp.Verdict != adminv1.VerdictAllow || !noted {
		t.Errorf("explain says of %s: %v", site, resp)
	}
}

// expectReads wants an answer from every other read.
func (d *daemon) expectReads(ctx context.Context, t *testing.T) {
	t.Helper()
	if resp := must.Get(d.client.ListEndpoints(ctx, &adminv1.ListEndpointsRequest{})); len(resp.Endpoints) != 1 || resp.Endpoints[0].State != model.Enforced.String() {
		t.Errorf("the endpoints are %v", resp)
	}
	if resp := must.Get(d.client.ListMaps(ctx, &adminv1.ListMapsRequest{})); !slices.ContainsFunc(resp.Maps, func(m *adminv1.Map) bool { return m.Name == "names" && m.Entries > 0 }) {
		t.Errorf("the maps are %v", resp)
	}
	// Records made under the new epoch can be named only from its snapshot, so they come when the commit ends.
	flows := must.Get(d.client.StreamFlows(ctx, &adminv1.StreamFlowsRequest{Follow: true, Last: new(uint32(100))}))
	for seen := false; !seen; {
		resp, err := flows.Recv()
		must.NoError(t, err)
		seen = strings.Contains(resp.String(), sites["before.allowed.test."].String())
	}
	scrape, err := http.DefaultClient.Do(must.Get(http.NewRequestWithContext(ctx, http.MethodGet, "http://"+metricsAddress+"/metrics", nil)))
	must.NoError(t, err)
	defer scrape.Body.Close()
	if text := string(must.Get(io.ReadAll(scrape.Body))); !strings.Contains(text, `latch_pods{state="Enforced"} 1`) {
		t.Errorf("the metrics are %s", text)
	}
}

func (d *daemon) expectStatusToWait(ctx context.Context, t *testing.T) {
	t.Helper()
	ctx, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
	defer cancel()
	// Either end may notice the deadline first.
	resp, err := d.client.Status(ctx, &adminv1.StatusRequest{})
	if status.Code(err) != codes.DeadlineExceeded && !strings.Contains(fmt.Sprint(err), "wait for pending changes") {
		t.Errorf("status did not wait for the commit: %v, %v", resp, err)
	}
}
