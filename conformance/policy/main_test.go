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

type cluster struct{ *lab.Cluster }

// eachPrimary runs a test behind a routed and a bridged primary, whose packets take different paths.
func eachPrimary(t *testing.T, test func(*testing.T, *cluster)) {
	t.Parallel()
	for name, primary := range map[string]lab.Primary{"ptp": lab.PTP, "bridge": lab.Bridge} {
		t.Run(name, func(t *testing.T) { test(t, newCluster(t, lab.NodeConfig{Primary: primary})) })
	}
}

func newCluster(t *testing.T, cfg lab.NodeConfig) *cluster {
	t.Parallel()
	return &cluster{lab.NewCluster(t, cfg)}
}

// outside makes a host at an address of 198.51.100.0/24 or 203.0.113.0/24, and
// at the IPv6 address that embeds it: 198.51.100.7 is also 2001:db8::198.51.100.7.
func (c *cluster) outside(addr string) *lab.Host { return c.AddOutside(addr, "2001:db8::"+addr) }

// blocks returns peers that hold exactly the given addresses.
func blocks(addrs []netip.Addr) string {
	var peers []string
	for _, addr := range addrs {
		peers = append(peers, fmt.Sprintf("{ipBlock: {cidr: '%s/%d'}}", addr, addr.BitLen()))
	}
	return strings.Join(peers, ", ")
}
