//go:build e2e

package alerts_test

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// A fault has a node of its own.
type fault struct {
	flags  []string
	inject func(*testing.T, *site)
	// also are the other alerts that it may rightly fire.
	also []string
}

var faults = map[string]fault{
	"LatchNotReady": {
		inject: func(_ *testing.T, s *site) {
			s.Node.Stop()
			s.Write("broken.yaml", "kind: [")
			s.Node.Launch()
		},
		also: []string{"LatchSourceStale", "LatchProblems", "LatchPodsDegraded"},
	},
	"LatchDisabled": {
		inject: func(_ *testing.T, s *site) { s.Node.Subcommand("disable") },
		also:   []string{"LatchPodsUnenforced"},
	},
	"LatchPodsUnenforced": {
		inject: func(t *testing.T, s *site) { must.NoError(t, lab.Veth(s.Router, "bypass0", s.server, "net1")) },
	},
	"LatchPodsDegraded": {
		inject: func(_ *testing.T, s *site) { s.Policy("huge", admitting(3000)) },
		also:   []string{"LatchProblems"},
	},
	"LatchPodsPending": {
		inject: func(_ *testing.T, s *site) { s.Node.NewPod(lab.Spec("waiting")) },
	},
	"LatchSourceStale": {
		inject: func(t *testing.T, s *site) { must.NoError(t, os.Rename(s.Node.ManifestDir, s.Node.Dir+"/moved")) },
		also:   []string{"LatchProblems", "LatchPodsDegraded"},
	},
	"LatchProblems": {
		inject: func(_ *testing.T, s *site) { s.Namespace("default", lab.Labels{"latch-mode": "adit"}) },
	},
	"LatchHookLost": {
		// Again and again, since a busy machine may miss the scrapes around one repair.
		inject: func(t *testing.T, s *site) {
			pins := must.Get(filepath.Glob(s.Node.BPFDir + "/v1/links/*-pod-*"))
			lab.Repeat(lab.NewTraffic(t), pins, scrapeInterval(), os.RemoveAll)
		},
	},
	// These two restart the daemon, which would otherwise count its maps only after 30 seconds.
	"LatchTableFilling": {
		flags: []string{"--max-addresses=100"},
		inject: func(_ *testing.T, s *site) {
			var pods []string
			for n := range 75 {
				pods = append(pods, fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: far-%d}, spec: {nodeName: far}, status: {podIP: 10.245.0.%[1]d}}", n+2))
			}
			s.Apply("far.yaml", strings.Join(pods, "\n---\n"))
			s.Node.Restart()
		},
	},
	"LatchRowsFilling": {
		inject: func(_ *testing.T, s *site) {
			for _, namespace := range []string{"red", "green", "blue", "grey"} {
				s.Pod(namespace + "/web")
				s.Policy(namespace+"/large", admitting(880))
			}
			s.Node.Restart()
		},
	},
	"LatchFlowsOverQuota": {
		flags:  []string{"--seats=0", "--max-flows-per-pod=4"},
		inject: func(t *testing.T, s *site) { lab.NewTraffic(t).Allow(t, s.client, s.server, lab.UDP(7000)) },
	},
	"LatchPodAdopted": {
		inject: func(_ *testing.T, s *site) {
			s.Node.Chain = s.Node.Chain[:1]
			s.Pod("unchained")
		},
	},
	"LatchFlowRecordsLost": {
		flags:  []string{"--event-rate=1"},
		inject: func(t *testing.T, s *site) { lab.NewTraffic(t).Forbid(t, s.server, s.client, lab.UDP(7001)) },
	},
}

// admitting returns a policy that takes a row for each of so many networks.
func admitting(networks int) string {
	var peers []string
	for n := range networks {
		peers = append(peers, fmt.Sprintf("{ipBlock: {cidr: 10.%d.%d.0/24}}", 1+n/100, n%100*2))
	}
	return "podSelector: {}, ingress: [{from: [" + strings.Join(peers, ", ") + "]}]"
}

var open = lab.TCP(7000)

// site is a healthy node, on which only the client may call the server.
type site struct {
	*lab.Cluster
	client, server *lab.Pod
}

func newSite(t *testing.T, p *prometheus, name string, flags ...string) *site {
	// Small maps are quick to count, and a scrape has only a second.
	common := []string{"--metrics-address=:" + metricsPort, "--max-flows=4096", "--max-pending-flows=1024", "--max-addresses=1024", "--max-rows=8192"}
	s := &site{Cluster: lab.NewCluster(t, lab.NodeConfig{Name: name, Flags: append(common, flags...)})}
	s.Policy("pods", "podSelector: {}, ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]")
	s.client, s.server = s.Pod("client", "app=client"), s.Pod("server")
	p.connect(t, s.Node.Host)
	// An increase needs a sample from before.
	p.awaitScrapes(t, name, 2)
	return s
}

func TestEachAlertFiresForItsFaultAndNoneOtherwise(t *testing.T) {
	const healthy = "healthy"
	targets := []string{healthy, hubTarget, memberTarget}
	for name := range faults {
		targets = append(targets, strings.ToLower(name))
	}
	p := startPrometheus(t, targets)
	var alerts []string
	var longest float64
	for _, r := range p.rules(t) {
		alerts, longest = append(alerts, r.Name), max(longest, r.Duration)
	}
	slices.Sort(alerts)
	if injected := slices.Sorted(slices.Values(slices.AppendSeq(hubAlerts, maps.Keys(faults)))); !slices.Equal(alerts, injected) {
		t.Fatalf("the chart has the alerts %q, but there are faults for %q", alerts, injected)
	}

	for name, f := range faults {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := strings.ToLower(name)
			s := newSite(t, p, node, f.flags...)
			if fired := p.fired(t, node); fired != nil {
				t.Fatalf("%q fired before the fault", fired)
			}
			f.inject(t, s)
			t.Log(p.awaitFiring(t, name, node))
			for _, other := range p.fired(t, node) {
				if other != name && !slices.Contains(f.also, other) {
					t.Errorf("%s fired too", other)
				}
			}
		})
	}

	t.Run(hubTarget, func(t *testing.T) {
		t.Parallel()
		injectHubFaults(t, p)
	})

	// Pods come and go, policy changes, packets are allowed and denied, and the daemon restarts.
	t.Run(healthy, func(t *testing.T) {
		t.Parallel()
		s := newSite(t, p, healthy)
		for round := range 3 {
			passing := s.Pod("passing")
			s.Policy("changing", admitting(1+round))
			s.Expect(lab.Allow(s.client, s.server, open), lab.Deny(passing, s.server, open))
			must.NoError(t, passing.Delete())
		}
		s.Node.Restart()
		p.awaitScrapes(t, healthy, 3+int(longest/scrapeInterval().Seconds()))
		if fired := p.fired(t, healthy); fired != nil {
			t.Errorf("%q fired", fired)
		}
		var errs []error
		for _, r := range p.rules(t) {
			if r.LastError != "" {
				errs = append(errs, fmt.Errorf("%s: %s", r.Name, r.LastError))
			}
		}
		must.NoError(t, errors.Join(errs...))
	})
}
