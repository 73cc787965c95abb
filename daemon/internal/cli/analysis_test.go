package cli

import (
	"context"
	"encoding/json"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

const (
	onShop = " -f testdata/shop.yaml "
	// noEgress and auditedNoEgress are proposals.
	noEgress        = `{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: shop, name: web}, spec: {podSelector: {matchLabels: {app: web}}, policyTypes: [Egress]}}`
	auditedNoEgress = noEgress + "\n---\n{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {latch-mode: audit}}}"
	webToAPI        = `{"verdict":"allow","direction":"egress","protocol":"TCP",` +
		`"source":{"kind":"pod","address":"10.0.0.1","port":4000,"namespace":"shop","pod":"web-1-a","workload":"Deployment/web"},` +
		`"destination":{"kind":"pod","address":"10.0.0.2","port":9000,"namespace":"shop","pod":"api-1-a","workload":"Deployment/api"}}` + "\n"
)

func wantRun(t *testing.T, stdin, line string, wantCode int, want ...string) string {
	t.Helper()
	out, errOut, code := runLine(t, stdin, "latchctl "+line)
	all := strings.Join(strings.FieldsFunc(out+errOut, func(r rune) bool { return r == ' ' }), " ")
	for _, text := range append(want, "") {
		if code != wantCode || !strings.Contains(all, text) {
			t.Fatalf("%s: want exit %d and %q, got exit %d:\n%s%s", line, wantCode, text, code, out, errOut)
		}
	}
	if strings.Contains(line, "-o json") && !json.Valid([]byte(out)) {
		t.Errorf("%s printed no JSON:\n%s", line, out)
	}
	return out
}

func TestAnalysesOfFiles(t *testing.T) {
	for _, tt := range []struct {
		stdin, line string
		code        int
		want        []string
	}{
		{"", "matrix" + onShop, 0, []string{"FROM TO PORTS\nshop/* shop/api all\nshop/api shop/db 5432/TCP\n", "shop/* 0.0.0.0/0 all"}},
		{"", "matrix -o json" + onShop, 0, []string{`"notes": []`, `"5432/TCP"`, `"by NetworkPolicy shop/db ingress[0]"`}},
		{"", "matrix --html -" + onShop, 0, []string{"<!doctype html>", "by NetworkPolicy shop/db ingress[0]"}},
		{auditedNoEgress, "matrix -" + onShop, 0, []string{"shop/* shop/* all", "audit mode (2) are left out"}},
		{"", "matrix -n shpo" + onShop, 2, []string{`namespace "shpo" not found`}},
		{"", "matrix --html /absent/page.html" + onShop, 2, []string{"/absent/page.html"}},

		{"", "lint" + onShop, 0, []string{"no findings"}},
		{noEgress, "lint -" + onShop, 1, []string{"NetworkPolicy shop/web egress: dns-blocked: shop/web cannot reach DNS (kube-system/k8s-app=kube-dns) on 53/TCP, 53/UDP\n"}},
		{noEgress, "lint -f - -o json", 1, []string{`"check": "dns-blocked"`, "were not checked"}},
		{noEgress, "lint - --skip dns-blocked -o json" + onShop, 0, []string{`"findings": []`}},
		{"", "lint --skip dns" + onShop, 2, []string{`unknown check "dns"`}},
		{"", "lint --dns coredns" + onShop, 2, []string{"--dns"}},
		{"kind: [", "lint -" + onShop, 2, []string{"standard input"}},

		{"", "diff testdata/shop.yaml" + onShop, 0, []string{"nothing opens or closes", "open connections were not checked"}},
		{noEgress, "diff -" + onShop, 1, []string{"shop/web shop/api closes all\n"}},
		{noEgress, "diff --prune -" + onShop, 1, []string{"shop/api shop/db opens all but 5432/TCP\n"}},
		{"", "diff --delete shop/db -o json" + onShop, 1, []string{`"effect": "opens"`, `"not isolated for ingress"`, `"cuts": []`}},
		{auditedNoEgress, "diff --after-audit testdata/shop.yaml -f -", 1, []string{"count as enforced"}},
		{"", "diff --delete db" + onShop, 2, []string{`no policy "db"`}},
		{"", "diff --delete db -n shop" + onShop, 1, []string{"shop/api shop/db opens"}},
		{"", "diff --delete db --default-namespace shop" + onShop, 1, []string{"shop/api shop/db opens"}},
		{strings.Replace(noEgress, "shop, name: web", "ops, name: db", 1), "diff --delete db -n shop -n ops -f -" + onShop, 2, []string{"could mean shop/db or ops/db"}},
		{strings.Replace(noEgress, "namespace: shop, ", "", 1), "lint -f - -n shop", 2, []string{`namespace "shop" not found`, "--default-namespace"}},
		{"", "diff" + onShop, 2, []string{"name a change"}},
		{"", "diff - -f -", 2, []string{"not both"}},

		{strings.Replace(webToAPI, "TCP", "ICMP", 1), "suggest -n shop --flows -" + onShop, 1, []string{"warning: protocol ICMP", "suggested-web"}},
		{webToAPI + "\n{}", "suggest -n shop --flows -" + onShop, 2, []string{"standard input:3: not a flow record"}},
		{"", "suggest -n shop --flows -" + onShop, 2, []string{"nothing to base a policy on"}},
		{"", "suggest -n shop" + onShop, 2, []string{"--flows"}},

		{"", "__complete diff" + onShop + "--delete s", 0, []string{"shop/db\n"}},
		{"", "__complete lint --skip one", 0, []string{"one-sided\n"}},
	} {
		t.Run(tt.line, func(t *testing.T) { wantRun(t, tt.stdin, tt.line, tt.code, tt.want...) })
	}
}

func TestASuggestionFeedsTheOtherCommands(t *testing.T) {
	for _, format := range []string{"text", "json"} {
		policies := wantRun(t, webToAPI, "suggest -n shop --flows - -o "+format+onShop, 0, "still allow their own traffic: shop/db")
		wantRun(t, policies, "matrix -"+onShop, 0, "FROM TO PORTS\nshop/web shop/api 9000/TCP\n")
		wantRun(t, policies, "lint -"+onShop, 1, "NetworkPolicy shop/db ingress[0]: one-sided")
	}
}

// cannedDaemon serves a model and one connection, with names that no API server would take.
type cannedDaemon struct {
	adminv1.UnimplementedAdminServiceServer
	state      *model.State
	connection *adminv1.Connection
}

func (d *cannedDaemon) GetModel(context.Context, *adminv1.GetModelRequest) (*adminv1.GetModelResponse, error) {
	return &adminv1.GetModelResponse{Model: wire.Model(d.state)}, nil
}

func (d *cannedDaemon) ListConnections(_ *adminv1.ListConnectionsRequest, stream grpc.ServerStreamingServer[adminv1.ListConnectionsResponse]) error {
	return stream.Send(&adminv1.ListConnectionsResponse{Connections: []*adminv1.Connection{d.connection}})
}

func (d *cannedDaemon) StreamFlows(*adminv1.StreamFlowsRequest, grpc.ServerStreamingServer[adminv1.StreamFlowsResponse]) error {
	return nil
}

func (d *cannedDaemon) Explain(context.Context, *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	return &adminv1.ExplainResponse{Verdict: adminv1.VerdictDeny}, nil
}

func TestAnalysesOfADaemonKeepEscapesAsText(t *testing.T) {
	addr := netip.MustParseAddr("10.0.0.1")
	pod := &model.Pod{Key: model.Key{Namespace: "shop", Name: "p\x1b[2J"}, Workload: "Job/w\x1b[31m\u202e\n", Labels: model.LabelsOf(map[string]string{"app": "web"}), Claims: []model.Claim{{Addr: addr}}}
	d := &cannedDaemon{state: model.NewState()}
	d.state.Apply(model.Update{Pods: map[model.Key]*model.Pod{pod.Key: pod}})
	d.connection = &adminv1.Connection{
		Direction: adminv1.DirectionEgress, Protocol: "TCP", State: "established",
		Source: wire.Party(d.state.Owner(addr), 4000), Destination: wire.Party(model.Party{Addr: netip.MustParseAddr("203.0.113.7")}, 443),
	}
	// A socket's path must be short, and the test's own directory is not.
	dir, err := os.MkdirTemp("", "ctl")
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	listener, err := net.Listen("unix", api.AdminSocket(dir))
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	adminv1.RegisterAdminServiceServer(server, d)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	onDaemon, name := " --run-dir "+dir, `shop/w\x1b[31m\u202e\n`
	wantRun(t, "", "matrix"+onDaemon, 0, name+" 0.0.0.0/0 all\n")
	wantRun(t, "", "matrix -o json"+onDaemon, 0, `\u001b[31m\u202e\n`)
	wantRun(t, "", "matrix --html -"+onDaemon, 0, `\u001b[31m\u202e\n`)
	wantRun(t, noEgress, "lint -"+onDaemon, 1, name+" cannot reach DNS")
	wantRun(t, noEgress, "diff -"+onDaemon, 1, name+" 0.0.0.0/0 closes all\n", "would be cut: 1\n"+` TCP shop/p\x1b[2J 10.0.0.1:4000 -> 203.0.113.7:443: isolated`)
	wantRun(t, noEgress, "diff - -o json"+onDaemon, 1, `"address": "203.0.113.7"`)
	policies := wantRun(t, "", "suggest -n shop"+onDaemon, 0, "name: suggested-w-31m\n", "cidr: 203.0.113.7/32")
	wantRun(t, policies, "diff -"+onDaemon, 1, "would be cut: 0")
	wantRun(t, "", "explain --from shop/a --to shop/b --port 80"+onDaemon, 2, "latchd is too old")
	wantRun(t, noEgress, "diff - --run-dir "+filepath.Join(dir, "absent"), 2, "cannot reach latchd")
}
