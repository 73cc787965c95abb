package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func named(s lab.PodSpec, name string, port lab.Port) lab.PodSpec {
	s.Ports = map[string]lab.Port{name: port}
	return s
}

// eachDirection gives a test a client, a server, and a way to put a list of
// ports in force on one's egress or the other's ingress.
func eachDirection(t *testing.T, test func(c *cluster, client, server *lab.Pod, permit func(policy, ports string))) {
	t.Parallel()
	for direction, body := range map[string]string{
		"ingress": `podSelector: {matchLabels: {app: server}}, ingress: [{from: [{podSelector: {matchLabels: {app: client}}}], ports: [%s]}]`,
		"egress":  `podSelector: {matchLabels: {app: client}}, egress: [{to: [{podSelector: {matchLabels: {app: server}}}], ports: [%s]}]`,
	} {
		t.Run(direction, func(t *testing.T) {
			c := newCluster(t, lab.NodeConfig{})
			test(c, c.Pod("client", "app=client"), c.Pod("server", "app=server"), func(policy, ports string) {
				t.Helper()
				c.Policy(policy, fmt.Sprintf(body, ports))
			})
		})
	}
}

func TestProtocolsAreKeptApart(t *testing.T) {
	eachDirection(t, func(c *cluster, client, server *lab.Pod, permit func(string, string)) {
		sctp := lab.SCTP
		permit("p", `{port: 80}, {protocol: UDP, port: 81}, {protocol: SCTP, port: 82}`)
		c.Expect(
			allow(client, server, tcp(80), udp(81), sctp(82)),
			deny(client, server, udp(80), sctp(80), tcp(81), sctp(81), tcp(82), udp(82), lab.Ping))

		permit("p", `{protocol: SCTP}, {}`)
		c.Expect(allow(client, server, sctp(1), sctp(65535), tcp(1), tcp(65535)), deny(client, server, udp(81), lab.Ping))

		permit("p", ``)
		c.Expect(allow(client, server, everyProtocol...))
	})
}

func TestPortRangesIncludeBothEnds(t *testing.T) {
	eachDirection(t, func(c *cluster, client, server *lab.Pod, permit func(string, string)) {
		permit("p", `{port: 1001, endPort: 2050}, {port: 2000, endPort: 3000}, {port: 5000, endPort: 5000},
			{protocol: UDP, port: 32767, endPort: 65535}, {protocol: SCTP, port: 1, endPort: 256}`)
		c.Expect(
			allow(client, server, tcp(1001), tcp(1024), tcp(2051), tcp(3000), tcp(5000), udp(32767), udp(65535), lab.SCTP(1), lab.SCTP(256)),
			deny(client, server, tcp(1000), tcp(3001), tcp(4999), tcp(5001), tcp(32767), udp(1001), udp(32766), lab.SCTP(257)))
	})
}

func TestSixtyPortsForOnePeer(t *testing.T) {
	eachDirection(t, func(c *cluster, client, server *lab.Pod, permit func(string, string)) {
		var listed []string
		var open, between []lab.Port
		for port := uint16(7000); len(open) < 60; port += 2 {
			listed = append(listed, fmt.Sprintf("{port: %d}", port))
			open, between = append(open, tcp(port)), append(between, tcp(port+1))
		}
		permit("p0", strings.Join(listed, ", "))
		c.Expect(allow(client, server, open...), deny(client, server, between...))

		for i := range 3 {
			permit(fmt.Sprint("p", i), strings.Join(listed[20*i:20*i+20], ", "))
		}
		c.Expect(allow(client, server, open...), deny(client, server, between...))
	})
}

func TestNamedPortReachesEveryReplica(t *testing.T) {
	eachPrimary(t, func(t *testing.T, c *cluster) {
		c.Policy("replicas", `podSelector: {matchLabels: {app: store}}, ingress: [{ports: [{port: http}]}]`)
		c.Policy("client", `podSelector: {matchLabels: {app: client}}, egress: [
			{to: [{podSelector: {matchLabels: {app: store}}}], ports: [{port: http}]},
			{to: [{ipBlock: {cidr: 198.51.100.0/24}}, {ipBlock: {cidr: '2001:db8::198.51.100.0/120'}}]}]`)
		// The client tests egress and ingress together, and the unisolated pod ingress alone.
		client, unisolated := c.Pod("client", "app=client"), c.Pod("unisolated")
		replica := func(node *lab.Node, name string, port uint16) *lab.Pod {
			return node.AddPod(named(lab.Spec(name, "app=store"), "http", tcp(port)))
		}
		expectOwnPortOnly := func(replicas map[uint16][]*lab.Pod) {
			t.Helper()
			var all []lab.Expectation
			for own, pods := range replicas {
				for _, pod := range pods {
					for _, from := range []*lab.Pod{client, unisolated} {
						all = append(all, allow(from, pod, tcp(own)), deny(from, pod, udp(own)))
						for _, other := range []uint16{8080, 8081, 8082} {
							if other != own {
								all = append(all, deny(from, pod, tcp(other)))
							}
						}
					}
				}
			}
			c.Expect(all...)
		}

		first, second := replica(c.Node, "store-0", 8080), replica(c.Node, "store-1", 8080)
		expectOwnPortOnly(map[uint16][]*lab.Pod{8080: {first, second}})

		far := replica(c.SecondNode(), "store-2", 8081)
		expectOwnPortOnly(map[uint16][]*lab.Pod{8080: {first, second}, 8081: {far}})

		must.NoError(t, first.Delete())
		first = replica(c.Node, "store-0", 8082)
		expectOwnPortOnly(map[uint16][]*lab.Pod{8080: {second}, 8081: {far}, 8082: {first}})

		c.Expect(allow(client, c.outside("198.51.100.7"), everyProtocol...), deny(client, c.outside("203.0.113.7"), tcp(8080)))
	})
}

func TestNamedEgressPortIsTheDestinations(t *testing.T) {
	c := newCluster(t, lab.NodeConfig{})
	one := c.Node.AddPod(named(lab.Spec("one"), "intake", tcp(7100)))
	two := c.Node.AddPod(named(lab.Spec("other/two"), "intake", tcp(7200)))
	overUDP := c.Node.AddPod(named(lab.Spec("over-udp"), "intake", udp(7100)))
	client := c.Node.AddPod(named(lab.Spec("client", "app=client"), "intake", tcp(7300)))
	unnamed, outside := c.Pod("unnamed"), c.outside("198.51.100.7")
	all := []lab.Port{tcp(7100), tcp(7200), tcp(7300), udp(7100)}

	c.Policy("client", `podSelector: {matchLabels: {app: client}}, egress: [{ports: [{port: intake}]}]`)
	c.Expect(
		allow(client, one, tcp(7100)), deny(client, one, tcp(7200), tcp(7300), udp(7100)),
		allow(client, two, tcp(7200)), deny(client, two, tcp(7100), tcp(7300)),
		deny(client, overUDP, all...), deny(client, unnamed, all...), deny(client, outside, all...))

	c.Policy("client", `podSelector: {matchLabels: {app: client}}, egress: [{ports: [{port: intake, protocol: UDP}]}]`)
	c.Expect(allow(client, overUDP, udp(7100)), deny(client, overUDP, tcp(7100)), deny(client, one, all...))

	c.Policy("client", `podSelector: {matchLabels: {app: client}}, egress: [{to: [`+blocks(two.Addrs)+`], ports: [{port: intake}]}]`)
	c.Expect(allow(client, two, tcp(7200)), deny(client, two, tcp(7100)), deny(client, one, all...))
}
