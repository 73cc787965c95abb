//go:build e2e

// Package alerts_test runs the chart's alerts in a real Prometheus, against real daemons.
package alerts_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// The tests all wait for the same clock.
func TestMain(m *testing.M) { lab.MainAtOnce(m, len(faults)+2) }

const (
	// speedup turns the longest alert's 30 minutes into 18 seconds.
	speedup                     = 100
	metricsPort, prometheusHost = "9847", "127.0.0.1:9090"
)

func scrapeInterval() time.Duration { return must.Scale(time.Second) }

// shorten divides each `for`, each range and each threshold of a metric in seconds.
func shorten(rules string) string {
	shorter := func(text string) time.Duration { return must.Scale(must.Get(time.ParseDuration(text)) / speedup) }
	durations, thresholds := regexp.MustCompile(`(for: |\[)(\d+[smh])\b`), regexp.MustCompile(`(_seconds > )(\d+)`)
	rules = durations.ReplaceAllStringFunc(rules, func(match string) string {
		parts := durations.FindStringSubmatch(match)
		return fmt.Sprintf("%s%dms", parts[1], shorter(parts[2]).Milliseconds())
	})
	return thresholds.ReplaceAllStringFunc(rules, func(match string) string {
		parts := thresholds.FindStringSubmatch(match)
		return fmt.Sprint(parts[1], shorter(parts[2]+"s").Seconds())
	})
}

// prometheus runs on a host that has a link of its own to each node.
type prometheus struct {
	*lab.Host
	client http.Client
	// targets names the nodes in the order of their links.
	targets []string
}

func linkAddr(link, end int) netip.Prefix {
	return netip.MustParsePrefix(fmt.Sprintf("172.30.%d.%d/24", link, end))
}

func startPrometheus(t *testing.T, targets []string) *prometheus {
	program, err := controlplane.Tool("prometheus")
	must.NoError(t, err)
	rules, err := os.ReadFile("../../install/chart/monitoring/alerts.yaml")
	must.NoError(t, err)
	config := fmt.Sprintf("global: {scrape_interval: %dms, evaluation_interval: %[1]dms}\nrule_files: [alerts.yaml]\n"+
		"scrape_configs:\n- job_name: latch\n  static_configs:\n", scrapeInterval().Milliseconds())
	for link, name := range targets {
		config += fmt.Sprintf("  - {targets: ['%s:%s'], labels: {instance: %s}}\n", linkAddr(link, 2).Addr(), metricsPort, name)
	}
	l := lab.New(t)
	for name, text := range map[string]string{"alerts.yaml": shorten(string(rules)), "prometheus.yml": config} {
		must.NoError(t, os.WriteFile(filepath.Join(l.Dir, name), []byte(text), 0o644))
	}
	p := &prometheus{Host: l.NewHost("monitor"), targets: targets}
	p.client.Transport = &http.Transport{DialContext: func(_ context.Context, network, address string) (conn net.Conn, err error) {
		err = p.Do(func() error { conn, err = net.Dial(network, address); return err })
		return conn, err
	}}
	t.Cleanup(p.client.CloseIdleConnections)
	cmd := exec.Command(program, "--web.listen-address="+prometheusHost)
	cmd.Dir = l.Dir
	l.Spawn(p, cmd)
	must.Eventually(t, func() error { return p.get("rules", &struct{}{}) })
	return p
}

// connect gives a node the link of the target with its name.
func (p *prometheus) connect(t *testing.T, node *lab.Host) {
	link := slices.Index(p.targets, node.Name)
	name := fmt.Sprint("node", link)
	must.NoError(t, lab.Veth(node, "monitor", p, name))
	must.NoError(t, p.AddAddr(name, linkAddr(link, 1)))
	must.NoError(t, node.AddAddr("monitor", linkAddr(link, 2)))
}

func (p *prometheus) get(path string, data any) error {
	resp, err := p.client.Get("http://" + prometheusHost + "/api/v1/" + path)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", path, resp.Status)
	}
	return json.NewDecoder(resp.Body).Decode(&struct{ Data any }{data})
}

type rule struct {
	Name, LastError string
	// Duration is its `for`, in seconds.
	Duration float64
	Alerts   []struct {
		State               string
		Labels, Annotations map[string]string
	}
}

func (p *prometheus) rules(t *testing.T) (rules []rule) {
	t.Helper()
	var data struct{ Groups []struct{ Rules []rule } }
	must.NoError(t, p.get("rules", &data))
	for _, group := range data.Groups {
		rules = append(rules, group.Rules...)
	}
	return rules
}

// query returns the labels of each series of the result.
func (p *prometheus) query(t *testing.T, format string, args ...any) (series []map[string]string) {
	t.Helper()
	var data struct {
		Result []struct{ Metric map[string]string }
	}
	must.NoError(t, p.get("query?query="+url.QueryEscape(fmt.Sprintf(format, args...)), &data))
	for _, result := range data.Result {
		series = append(series, result.Metric)
	}
	return series
}

// awaitScrapes waits until a node has been scraped so many times in all.
func (p *prometheus) awaitScrapes(t *testing.T, node string, scrapes int) {
	t.Helper()
	must.Become(t, fmt.Sprint("Prometheus has had ", scrapes, " scrapes"), func() bool {
		return p.query(t, `sum_over_time(up{instance=%q}[1h]) >= %d`, node, scrapes) != nil
	})
}

// fired returns the alerts that have ever fired for a node.
func (p *prometheus) fired(t *testing.T, node string) (names []string) {
	t.Helper()
	for _, labels := range p.query(t, `max by (alertname) (max_over_time(ALERTS{alertstate="firing", instance=%q}[1h]))`, node) {
		names = append(names, labels["alertname"])
	}
	return names
}

// awaitFiring waits for an alert, and returns its summary.
func (p *prometheus) awaitFiring(t *testing.T, name, node string) (summary string) {
	t.Helper()
	must.Become(t, name+" fires", func() bool {
		for _, r := range p.rules(t) {
			for _, alert := range r.Alerts {
				if r.Name == name && alert.State == "firing" && alert.Labels["instance"] == node {
					summary = alert.Annotations["summary"]
				}
			}
		}
		return summary != ""
	})
	if !strings.Contains(summary, node) || strings.ContainsAny(summary, "<{") {
		t.Errorf("the summary of %s is %q", name, summary)
	}
	return summary
}
