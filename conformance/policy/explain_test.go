package policy_test

import (
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

func TestExplainAgreesWithThePackets(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{})
	c.Namespace("data", lab.Labels{"tier": "data"})
	front := c.Pod("front", "app=front")
	db := c.Node.AddPod(named(lab.Spec("data/db", "app=db"), "sql", tcp(5432)))
	outside := c.outside("198.51.100.7")
	c.Policy("front", `podSelector: {matchLabels: {app: front}},
		ingress: [{from: [{ipBlock: {cidr: 198.51.100.0/24}}]}],
		egress: [{to: [`+wideBlock+`], ports: [{protocol: UDP, port: 50, endPort: 60}]}, {to: [{namespaceSelector: {matchLabels: {tier: data}}}]}]`)
	c.Policy("data/db", `podSelector: {}, ingress: [{from: [{namespaceSelector: {}}], ports: [{port: sql}]}]`)

	ports := []lab.Port{tcp(5432), udp(53), lab.Ping}
	hosts := []*lab.Host{front.Host, db.Host, outside, c.Node.Host}
	var probes []lab.Probe
	var sources []string
	for i, from := range hosts {
		for j, to := range hosts {
			if i == j || min(i, j) > 1 {
				continue // Policy has a say only where there is a pod.
			}
			for _, port := range ports {
				lab.Serve(t, to, port)
				for _, addr := range to.Addrs {
					source := from.Addr(lab.FamilyOf(addr))
					probes = append(probes, lab.Probe{From: from, Source: source, To: addr, Port: port})
					sources = append(sources, source.String())
				}
			}
		}
	}

	verdicts := map[int]int{}
	for i, probe := range probes {
		query := []string{"explain", "--from", sources[i], "--to", probe.To.String(), "--port", probe.Port.String()}
		live, offline := c.Node.Ctl(query...), c.Node.Ctl(append(query, "-f", c.Node.ManifestDir)...)
		word := map[int]string{0: "allow ", 1: "deny "}[live.Code]
		if word == "" || !strings.HasPrefix(live.Stdout, word) || offline.Code != live.Code || !strings.HasPrefix(offline.Stdout, word) {
			t.Fatalf("%s\nlive: %s\nwith -f: %s", probe, live, offline)
		}
		if strings.Contains(live.Stdout, "MISMATCH") {
			t.Errorf("%s: %s", probe, live)
		}
		verdicts[live.Code]++
		if live.Code == 1 {
			probes[i].Wait = lab.Silence()
		}
	}
	for i, result := range lab.RunAll(probes...) {
		want := lab.Allowed
		if probes[i].Wait != 0 {
			want = lab.Dropped
		}
		if result.Outcome != want {
			t.Errorf("%s was %s, but by explain it is %s", probes[i], result.Outcome, want)
		}
	}
	if verdicts[0] < 10 || verdicts[1] < 10 {
		t.Errorf("%d allowed and %d denied: too few of one to compare", verdicts[0], verdicts[1])
	}
}

func TestExplainNamesWhatDecides(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{})
	c.Pod("server", "app=server")
	c.Pod("client", "app=client")
	c.Policy("deny-all", `podSelector: {}`)
	c.Policy("admit", `podSelector: {matchLabels: {app: server}}, ingress: [{ports: [{port: 1}]}, {ports: [{port: 80}]}]`)
	c.Policy("leave", `podSelector: {matchLabels: {app: client}}, policyTypes: [Egress], egress: [{}]`)

	ask := func(source ...string) {
		t.Helper()
		for _, q := range []struct {
			to, port string
			code     int
			words    []string
		}{
			{"default/server", "80/tcp", 0, []string{"default/leave egress[0]", "default/admit ingress[1]"}},
			{"default/server", "81/tcp", 1, []string{"default/leave egress[0]", "isolated", "default/admit", "default/deny-all"}},
			{"default/nobody", "80/tcp", 2, []string{"default/nobody"}},
			{"default/server", "80/quic", 2, []string{"80/quic"}},
		} {
			out := c.Node.Ctl(append([]string{"explain", "--from", "default/client", "--to", q.to, "--port", q.port}, source...)...)
			for _, word := range q.words {
				if out.Code != q.code || !strings.Contains(out.Stdout+out.Stderr, word) {
					t.Errorf("explain %v to %s %s: want exit %d and %q, got %s", source, q.to, q.port, q.code, word, out)
				}
			}
		}
	}
	ask()
	c.Node.Stop()
	ask("-f", c.Node.ManifestDir)
}
