// Package clusterpolicy_test checks ClusterNetworkPolicy with real packets and a real DNS server.
package clusterpolicy_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { lab.Main(m) }

var (
	allow, deny = lab.Allow, lab.Deny
	tcp, udp    = lab.TCP, lab.UDP

	https    = tcp(443)
	families = []lab.Family{lab.IPv4, lab.IPv6}
	oldHooks = []string{"--tc-hook=clsact", "--verdict-hook=xt_bpf"}
)

// cluster is a lab with one node to begin with.
type cluster struct {
	*lab.Lab
	t      testing.TB
	node   *lab.Node
	config lab.NodeConfig
}

func newCluster(t testing.TB, config lab.NodeConfig) *cluster {
	l := lab.New(t)
	return &cluster{Lab: l, t: t, node: l.AddNode(config), config: config}
}

// onEachPath runs a test for each way that a packet can take through a node.
func onEachPath(t *testing.T, test func(*testing.T, *cluster), flags ...string) {
	t.Parallel()
	for name, config := range map[string]lab.NodeConfig{
		"routed":                 {Primary: lab.PTP},
		"bridged":                {Primary: lab.Bridge},
		"routed with old hooks":  {Primary: lab.PTP, Flags: oldHooks},
		"bridged with old hooks": {Primary: lab.Bridge, Flags: oldHooks},
	} {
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

func (c *cluster) pod(name string, labels ...string) *lab.Pod {
	c.t.Helper()
	return c.node.AddPod(lab.Spec(name, labels...))
}

// clusterPolicy puts a ClusterNetworkPolicy in force.
func (c *cluster) clusterPolicy(name, body string) {
	c.t.Helper()
	c.Apply(name+".yaml", lab.ClusterPolicy(name, body))
}

// networkPolicy does the same for a NetworkPolicy.
func (c *cluster) networkPolicy(name, body string) {
	c.t.Helper()
	c.Apply(lab.Spec(name).Name+".yaml", lab.NetworkPolicy(name, body))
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

func (c *cluster) expect(expectations ...lab.Expectation) {
	c.t.Helper()
	lab.Expect(c.t, expectations...)
}

func (c *cluster) expectSoon(expectations ...lab.Expectation) {
	c.t.Helper()
	must.Eventually(c.t, func() error { return lab.Verify(expectations...) })
}

var clusterIPs = []netip.Addr{netip.MustParseAddr("10.96.0.10"), netip.MustParseAddr("fd00:96::10")}

// serve makes clusterIPs the node's one Service, on a TCP and UDP port.
func (c *cluster) serve(node *lab.Node, port uint16, backends ...*lab.Pod) {
	c.t.Helper()
	var services []proxy.Service
	for _, addr := range clusterIPs {
		s := proxy.Service{Frontend: netip.AddrPortFrom(addr, port)}
		for _, backend := range backends {
			s.Backends = append(s.Backends, netip.AddrPortFrom(backend.Addr(lab.FamilyOf(addr)), port))
		}
		for _, s.Protocol = range []uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
			services = append(services, s)
		}
	}
	must.NoError(c.t, node.Do(func() error { return proxy.Sync(proxy.NFTables, services) }))
}

// explains wants the daemon to give a verdict, in which the evaluator and the kernel agree.
func (c *cluster) explains(verdict string, from *lab.Pod, to netip.Addr, port lab.Port, words ...string) {
	c.t.Helper()
	out := c.node.Ctl("explain", "--from", from.Name, "--to", to.String(), "--port", port.String())
	missing := slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(out.Stdout, word) })
	if !strings.HasPrefix(out.Stdout, verdict+" ") || missing || strings.Contains(out.Stdout, "MISMATCH") {
		c.t.Errorf("explain %s -> %s %s: want %s and %q, got %s", from.Name, to, port, verdict, words, out)
	}
}
