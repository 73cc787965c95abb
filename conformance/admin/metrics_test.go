package admin_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// metricsAddress is free, since every node has a loopback of its own.
const metricsAddress = "127.0.0.1:9847"

func get(n *lab.Node, path string) (code int, body string) {
	client := http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(_ context.Context, network, address string) (conn net.Conn, err error) {
			err = n.Do(func() error { conn, err = net.Dial(network, address); return err })
			return conn, err
		},
	}}
	resp, err := client.Get("http://" + metricsAddress + path)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	return resp.StatusCode, string(text)
}

func awaitPage(t *testing.T, n *lab.Node, path string, wantCode int, want ...string) (body string) {
	t.Helper()
	must.Eventually(t, func() error {
		var code int
		code, body = get(n, path)
		for _, text := range append(want, "") {
			if code != wantCode || !strings.Contains(body, text) {
				return fmt.Errorf("%s: want %d and %q, got %d:\n%s", path, wantCode, text, code, body)
			}
		}
		return nil
	})
	return body
}

func TestADaemonWithoutItsSourceIsAliveButNotReady(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.Write("broken.yaml", "kind: [")
	node := l.AddNode(lab.NodeConfig{NoDaemon: true})
	node.Launch("--metrics-address", metricsAddress)

	awaitPage(t, node, "/healthz", http.StatusOK)
	awaitPage(t, node, "/readyz", http.StatusServiceUnavailable)
	awaitPage(t, node, "/metrics", http.StatusOK, "\nlatch_ready 0\n")
	ctl(t, node, "status", 1, "broken.yaml")
	ctl(t, node, "explain --from 192.0.2.1 --to 192.0.2.2 --port 80", 2, "has not read the cluster")

	l.Remove("broken.yaml")
	awaitPage(t, node, "/readyz", http.StatusOK)
}

func TestMetricsCoverTheAlertsTheDashboardAndTheDocs(t *testing.T) {
	t.Parallel()
	s := newShop(t, "--metrics-address", metricsAddress)
	lab.Expect(t, lab.Deny(s.untrusted, s.backend, lab.UDP(53)).Over(lab.IPv4))
	s.Write("broken.yaml", "kind: [")
	exported := awaitPage(t, s.node, "/metrics", http.StatusOK,
		"\nlatch_ready 1\n", "\nlatch_endpoints 3\n", "\nlatch_problems 1\n",
		`latch_endpoints_isolated{direction="ingress"} 2`,
		`latch_outcomes_total{outcome="denied"} 1`,
		`latch_flow_records_total{audit_verdict="",direction="ingress",verdict="deny"} 1`,
		`latch_cni_duration_seconds_count{code="OK",method="Add"} 3`,
		`latch_map_capacity{map="answered"} 262144`)

	root, err := lab.ModuleRoot()
	must.NoError(t, err)
	read := func(name string) string {
		text, err := os.ReadFile(filepath.Join(root, name))
		must.NoError(t, err)
		return string(text)
	}
	// A name, and the first label that it is selected by.
	uses := regexp.MustCompile(`\b(latch_[a-z_]+)(?:\{(\w+)!?=\\?"(\w+))?`)
	for _, file := range []string{"install/chart/monitoring/alerts.yaml", "install/chart/monitoring/dashboard.json", "docs/monitoring.md"} {
		found := uses.FindAllStringSubmatch(read(file), -1)
		if len(found) == 0 {
			t.Errorf("%s names no metric", file)
		}
		for _, use := range found {
			if strings.Contains(use[1], "_hub") {
				continue // these need an API server, so the test of the alerts checks them
			}
			pattern := `(?m)^(# TYPE )?` + use[1] + `[ {]`
			if use[2] != "" {
				pattern = fmt.Sprintf(`(?m)^%s\{.*%s="%s"`, use[1], use[2], use[3])
			}
			if !regexp.MustCompile(pattern).MatchString(exported) {
				t.Errorf("%s uses %s, which is not exported", file, use[0])
			}
		}
	}
	docs := read("docs/monitoring.md")
	for _, name := range regexp.MustCompile(`(?m)^# TYPE (latch_\w+)`).FindAllStringSubmatch(exported, -1) {
		if !strings.Contains(docs, "`"+name[1]+"`") {
			t.Errorf("docs/monitoring.md does not describe %s", name[1])
		}
	}
}
