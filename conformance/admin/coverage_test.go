package admin_test

import (
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

var statedPeriod = regexp.MustCompile(`the records cover (\S+) to `)

// expectPeriod checks that a command states a period that starts no earlier than a time, and why.
func expectPeriod(t *testing.T, n *lab.Node, line string, earliest time.Time, want ...string) {
	t.Helper()
	out := n.Ctl(strings.Fields(line)...)
	stated := statedPeriod.FindStringSubmatch(out.Stderr)
	if out.Code != 0 || stated == nil {
		t.Fatalf("%s states no period: %s", line, out)
	}
	if start := must.Get(time.Parse(time.RFC3339, stated[1])); start.Before(earliest.Truncate(time.Second)) || start.After(time.Now()) {
		t.Errorf("%s starts at %s, want %s or later", line, start, earliest)
	}
	for _, text := range want {
		if !strings.Contains(out.Stderr, text) {
			t.Errorf("%s: no %q in %s", line, text, out)
		}
	}
}

func TestFlowsAndSuggestStateThePeriodThatTheyCover(t *testing.T) {
	t.Parallel()
	s := newShop(t, "--flow-history", "64")
	lab.Hold(t, s.web, s.backend, lab.IPv4, lab.TCP(4000))
	expectFlows(t, s.node, "--direction egress", "allow egress web>backend 4000/TCP rule web[0]")

	restarted := time.Now()
	s.node.Restart()
	expectPeriod(t, s.node, "flows", restarted, "note: ", "since latchd started")
	expectPeriod(t, s.node, "flows --since 1h -o json", restarted, "warning: --since 1h0m0s reaches too far back", "since latchd started")
	expectPeriod(t, s.node, "suggest -n shop", restarted, "since latchd started", "open connections count too")
	ctl(t, s.node, "suggest -n shop", 0, "# data/backend: 1 connection, first seen ")
	if out := s.node.Ctl("flows", "--since", "1ms"); !strings.HasPrefix(out.Stderr, "note: the records cover") || strings.Contains(out.Stderr, "since") {
		t.Errorf("a period that it has whole: %s", out)
	}

	flooded := time.Now()
	flood(t, s.untrusted, s.backend, 2000)
	must.Become(t, "the history overflows", func() bool { return strings.Contains(s.node.Ctl("flows").Stderr, "no longer fit") })
	for _, line := range []string{"flows -o json", "suggest -n data"} {
		expectPeriod(t, s.node, line, flooded, "older ones no longer fit in --flow-history", " were lost")
	}
	if records := flows(t, s.node, "--verdict deny"); len(records) != 64 {
		t.Errorf("standard output has %d records", len(records))
	}
}

func TestANameThatDoesNotExistGetsAWarning(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.Write("more.yaml", `{apiVersion: v1, kind: Namespace, metadata: {name: empty}}
---
{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: agent}, spec: {nodeName: node1, hostNetwork: true, containers: [{name: a, image: a}]}}`)
	for line, want := range map[string]string{
		"flows --verdict deny -n shpo":                       `namespace "shpo" not found`,
		"flows --from shpo/web":                              `namespace "shpo" not found`,
		"flows --to shop/wbe":                                `pod or workload "shop/wbe" not found`,
		"flows -n data --pod web -o json":                    `pod or workload "data/web" not found`,
		"flows --from node:node9":                            `node "node9" not found`,
		"flows --pod shop/agent":                             "shop/agent is on the host's network, so its traffic is recorded as that of node:node1",
		"conntrack --pod shop/wbe":                           `pod or workload "shop/wbe" not found`,
		"endpoints -n shpo":                                  `namespace "shpo" not found`,
		"endpoints -n empty":                                 "",
		"flows -n shpo -A":                                   "",
		"flows -n shop --from web --to node:node1":           "",
		"conntrack --from 203.0.113.0/24 --to 203.0.113.200": "",
	} {
		out := s.node.Ctl(strings.Fields(line)...)
		if _, warning, _ := strings.Cut(out.Stderr, "warning: "); out.Code != 0 || strings.TrimSpace(warning) != want {
			t.Errorf("%s: want the warning %q, got %s", line, want, out)
		}
	}
	follower := s.Spawn(s.node, exec.Command(lab.Build(t, lab.Latchctl), "--run-dir", s.node.RunDir, "flows", "--follow", "-n", "shpo"))
	awaitText(t, follower.Log, `warning: namespace "shpo" not found`)
	awaitText(t, follower.Log, "note: the records cover")

	lab.Hold(t, s.web, s.backend, lab.IPv4, lab.TCP(4000))
	expectFlows(t, s.node, "-n shop --pod web --direction egress", "allow egress web>backend 4000/TCP rule web[0]")
	ctl(t, s.node, "flows -o wide", 0, "[Pod/web@node1 -> Pod/backend@node1]")
	ctl(t, s.node, "conntrack -o wide", 0, "Pod/web@node1")
	ctl(t, s.node, "endpoints -A -o wide", 0, "SANDBOX", s.web.Runtime.ContainerID)
	ctl(t, s.node, "version", 0, "Client: ", "Node node1: ")
	if plain := ctl(t, s.node, "endpoints", 0) + ctl(t, s.node, "conntrack", 0); strings.Contains(plain, "SANDBOX") || strings.Contains(plain, "@") {
		t.Errorf("text has the columns of wide:\n%s", plain)
	}
}

func TestSuggestReadsADaemonsLogAndWarnsOfANodePortsClients(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	near, far := l.AddNode(lab.NodeConfig{Flags: []string{"--flow-log", "-"}}), l.AddNode(lab.NodeConfig{})
	web, client := addPod(near, "shop", "web"), l.AddOutside("203.0.113.7")
	nodePort := netip.AddrPortFrom(far.Addr(lab.IPv4), 30080)
	setService(t, far, proxy.Service{Protocol: unix.IPPROTO_TCP, Frontend: nodePort, Backends: []netip.AddrPort{socket(web, 8080)}, Masquerade: true})
	lab.Expect(t, lab.Allow(client, web, lab.TCP(8080)).Via(nodePort.Port(), nodePort.Addr()))

	// This is what kubectl logs prints: both of the daemon's streams.
	awaitText(t, near.Daemon.Log, `"port":8080`)
	log := filepath.Join(t.TempDir(), "latchd.log")
	must.NoError(t, os.WriteFile(log, []byte(near.Daemon.Log()), 0o600))
	ctl(t, near, "suggest -n shop --flows "+log, 1,
		"skipped latchd's own messages on line", "cidr: "+nodePort.Addr().String()+"/32", "(node node2), which may stand for the clients of a NodePort")
}
