// Package policy_test checks NetworkPolicy with real packets, over both families.
package policy_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var (
	allow, deny = lab.Allow, lab.Deny
	tcp, udp    = lab.TCP, lab.UDP

	web           = tcp(80)
	everyProtocol = []lab.Port{web, udp(80), lab.SCTP(80), lab.Ping}
)

// cluster is a lab with one node to begin with.
type cluster struct {
	*lab.Lab
	t       *testing.T
	node    *lab.Node
	primary lab.Primary
}

// eachPrimary runs a test behind a routed and a bridged primary, whose packets take different paths.
func eachPrimary(t *testing.T, test func(*testing.T, *cluster)) {
	t.Parallel()
	for name, primary := range map[string]lab.Primary{"ptp": lab.PTP, "bridge": lab.Bridge} {
		t.Run(name, func(t *testing.T) { test(t, newCluster(t, lab.NodeConfig{Primary: primary})) })
	}
}

func newCluster(t *testing.T, cfg lab.NodeConfig) *cluster {
	t.Parallel()
	l := lab.New(t)
	return &cluster{Lab: l, t: t, node: l.AddNode(cfg), primary: cfg.Primary}
}

func (c *cluster) secondNode() *lab.Node { return c.AddNode(lab.NodeConfig{Primary: c.primary}) }

func (c *cluster) pod(name string, labels ...string) *lab.Pod {
	c.t.Helper()
	return c.node.AddPod(lab.Spec(name, labels...))
}

// outside makes a host at an address of 198.51.100.0/24 or 203.0.113.0/24, and
// at the IPv6 address that embeds it: 198.51.100.7 is also 2001:db8::198.51.100.7.
func (c *cluster) outside(addr string) *lab.Host { return c.AddOutside(addr, "2001:db8::"+addr) }

// policy puts in force the NetworkPolicy "name" or "namespace/name".
func (c *cluster) policy(name, body string) {
	c.t.Helper()
	c.Apply(policyFile(name), lab.NetworkPolicy(name, body))
}

func policyFile(name string) string { return strings.ReplaceAll(name, "/", ".") + ".yaml" }

func (c *cluster) expect(expectations ...lab.Expectation) {
	c.t.Helper()
	lab.Expect(c.t, expectations...)
}

// hold opens a TCP connection and a UDP flow over each family.
func (c *cluster) hold(from, to lab.Peer, port uint16) []*lab.Conn {
	c.t.Helper()
	var conns []*lab.Conn
	for _, family := range []lab.Family{lab.IPv4, lab.IPv6} {
		conns = append(conns, lab.Hold(c.t, from, to, family, tcp(port)), lab.Hold(c.t, from, to, family, udp(port)))
	}
	return conns
}

func (c *cluster) expectAlive(conns []*lab.Conn) {
	c.t.Helper()
	for _, conn := range conns {
		if err := conn.Alive(); err != nil {
			c.t.Errorf("a held connection died: %v", err)
		}
	}
}

// blocks returns peers that hold exactly the given addresses.
func blocks(addrs []netip.Addr) string {
	var peers []string
	for _, addr := range addrs {
		peers = append(peers, fmt.Sprintf("{ipBlock: {cidr: '%s/%d'}}", addr, addr.BitLen()))
	}
	return strings.Join(peers, ", ")
}
