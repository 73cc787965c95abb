//go:build e2e

// Package cluster tests the installed chart on a real cluster.
package cluster

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { clusterlab.Main(m) }

// silence is how long a probe waits before it counts as unanswered.
const silence = time.Second

// await repeats a probe from the pod to each address until it ends as wanted.
func await(t *testing.T, want standin.Outcome, from *clusterlab.Pod, protocol string, to ...netip.AddrPort) {
	t.Helper()
	var probes []standin.Probe
	for _, address := range to {
		probes = append(probes, standin.Probe{Protocol: protocol, To: address, Timeout: silence})
	}
	must.Within(t, clusterlab.Patience, func() error {
		results, err := from.Agent().Probe(probes)
		must.NoError(t, err)
		for i, result := range results {
			if result.Outcome != want {
				return fmt.Errorf("%s to %s %s: got %s, want %s", from.Name, protocol, to[i], result, want)
			}
		}
		return nil
	})
}

// inEachProxyMode runs test with every node's kube-proxy in iptables mode, then
// in nftables mode. Another cluster is tested in the mode that it has.
func inEachProxyMode(t *testing.T, c *clusterlab.Cluster, test func(t *testing.T)) {
	if !c.IsLab() {
		test(t)
		return
	}
	nodes := c.Lab(t).Nodes()
	t.Cleanup(func() {
		for _, node := range nodes {
			must.NoError(t, node.ResetProxyMode())
		}
	})
	for _, mode := range []clusterlab.ProxyMode{clusterlab.IPTables, clusterlab.NFTables} {
		for _, node := range nodes {
			must.NoError(t, node.SetProxyMode(mode))
		}
		t.Run(string(mode), test)
	}
}
