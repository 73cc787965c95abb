// Package clusterpolicy_test checks ClusterNetworkPolicy with real packets and a real DNS server.
package clusterpolicy_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { lab.Main(m) }

var (
	allow, deny = lab.Allow, lab.Deny
	tcp, udp    = lab.TCP, lab.UDP

	https = tcp(443)
)

type cluster struct{ *lab.Cluster }

func newCluster(t lab.T, config lab.NodeConfig) *cluster { return &cluster{lab.NewCluster(t, config)} }

// onEachPath runs a test for each way that a packet can take through a node.
func onEachPath(t *testing.T, test func(*testing.T, *cluster), flags ...string) {
	t.Parallel()
	for name, config := range lab.Paths() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config.Flags = slices.Concat(config.Flags, flags)
			test(t, newCluster(t, config))
		})
	}
}

// onOnePath is for what does not depend on the path.
func onOnePath(t *testing.T, flags ...string) *cluster {
	t.Parallel()
	return newCluster(t, lab.NodeConfig{Flags: flags})
}

// app selects the pods of every namespace that have this app label.
func app(name string) string {
	return "{pods: {namespaceSelector: {}, podSelector: {matchLabels: {app: " + name + "}}}}"
}

// ports is a rule's list of TCP ports.
func ports(numbers ...int) string {
	var list []string
	for _, n := range numbers {
		list = append(list, fmt.Sprintf("{tcp: {destinationPort: {number: %d}}}", n))
	}
	return "protocols: [" + strings.Join(list, ", ") + "]"
}

var clusterIPs = []netip.Addr{netip.MustParseAddr("10.96.0.10"), netip.MustParseAddr("fd00:96::10")}

// serve makes clusterIPs the node's one Service, on a TCP and UDP port.
func (c *cluster) serve(node *lab.Node, port uint16, backends ...*lab.Pod) {
	c.T.Helper()
	var addrs []netip.Addr
	for _, backend := range backends {
		addrs = append(addrs, backend.Addrs...)
	}
	services := proxy.TCPAndUDP(lab.At(port, clusterIPs...), lab.At(port, addrs...))
	must.NoError(c.T, node.Do(func() error { return proxy.Sync(proxy.NFTables, services) }))
}

// explains wants the daemon to give a verdict, in which the evaluator and the kernel agree.
func (c *cluster) explains(verdict string, from *lab.Pod, to netip.Addr, port lab.Port, words ...string) {
	c.T.Helper()
	out := c.Node.Ctl("explain", "--from", from.Name, "--to", to.String(), "--port", port.String())
	missing := slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(out.Stdout, word) })
	if !strings.HasPrefix(out.Stdout, verdict+" ") || missing || strings.Contains(out.Stdout, "MISMATCH") {
		c.T.Errorf("explain %s -> %s %s: want %s and %q, got %s", from.Name, to, port, verdict, words, out)
	}
}
