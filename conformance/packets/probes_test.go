package packets

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// AWS's security groups for pods, in strict mode, send a kubelet's probe out to the network and back in by a VLAN.
func TestAProbeThatComesBackByAnotherInterfaceIsTheNodes(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node, outsider := s.node(lab.NodeConfig{}), s.outside(1)
		s.enforce(ingress("protected", hosts(outsider)), egress("protected"))
		pod := s.pod(node, "protected")
		serve(t, node, backedBy(pod.Host))
		loopThroughRouter(t, s, node, pod)
		trunk := tap(t, node.Host, "trunk")

		lab.Expect(t, lab.Allow(node, pod, lab.TCP(closedPort)).FirstTime())
		if trunk.Count(wire.Calling(closedPort)) == 0 {
			t.Fatal("the probes did not take the loop")
		}

		for _, f := range lab.Families {
			probe := s.connectTCP(node.Host, pod.Host, at(pod.Host, f, heldPort))
			// Any change has the flow evaluated again.
			s.enforce(ingress("protected", hosts(outsider)), egress("protected", blocks(alone(pod.Addr(f)).String())))

			// The first source has no socket. The second has one, which is not waiting for an answer.
			forged := lane{newPuppet(t, outsider), newPuppet(t, pod.Host), f}
			for _, src := range []netip.AddrPort{at(node.Host, f, freshPort()), netip.MustParseAddrPort(probe.Client.LocalAddr().String())} {
				dst, denied := at(pod.Host, f, heldPort), watchCounter(t, node, "denied")
				forged.expect(t, false, func(mark string) wire.Packet { return wire.TCP(src, dst, "S", 1, 0, mark) })
				forged.expect(t, false, func(mark string) wire.Packet { return wire.UDP(src, dst, mark) })
				if n := denied(); n != 2 {
					t.Errorf("Latch denied %d of 2 packets that claimed to be from %s", n, src)
				}
			}
			must.NoError(t, probe.Exchange())
		}
	})
}

// loopThroughRouter has what the node sends to a pod leave by its uplink, and return by the interface "trunk".
func loopThroughRouter(t *testing.T, s *site, node *lab.Node, pod *lab.Pod) {
	t.Helper()
	const table = 100
	must.NoError(t, lab.Veth(s.Router, "trunk", node, "trunk"))
	must.NoError(t, errors.Join(
		node.Sysctl("net/ipv4/conf/all/rp_filter=0", "net/ipv4/conf/trunk/rp_filter=0", "net/ipv4/conf/trunk/accept_local=1"),
		s.Router.Sysctl("net/ipv4/conf/all/rp_filter=0")))
	for _, text := range []string{"172.19.0.1/24", "fd00:19::1/64"} {
		far := netip.MustParsePrefix(text)
		near, f := far.Addr().Next(), lab.FamilyOf(far.Addr())
		must.NoError(t, errors.Join(
			s.Router.AddAddr("trunk", far), node.AddAddr("trunk", netip.PrefixFrom(near, far.Bits())),
			s.Router.AddRoute(alone(pod.Addr(f)), near)))

		rule := netlink.NewRule()
		rule.IifName, rule.Dst, rule.Table = "lo", lab.IPNet(alone(pod.Addr(f))), table
		out := &netlink.Route{Dst: rule.Dst, Gw: node.Addr(f).Prev().AsSlice(), Src: node.Addr(f).AsSlice(), Table: table}
		must.NoError(t, node.Do(func() error { return errors.Join(netlink.RouteAdd(out), netlink.RuleAdd(rule)) }))
	}
	// Neighbour discovery may take a second at first.
	must.Eventually(t, func() error { return lab.Verify(lab.Allow(node, pod, lab.TCP(closedPort))) })
}
