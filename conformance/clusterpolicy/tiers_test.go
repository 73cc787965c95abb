package clusterpolicy_test

import (
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

func TestTiersDecideInOrder(t *testing.T) {
	onEachPath(t, func(_ *testing.T, c *cluster) {
		client, server := c.Pod("client", "app=client"), c.Pod("server", "app=server")
		for _, side := range []struct{ direction, peers, subject, peer, policyType string }{
			{"ingress", "from", "server", "client", "Ingress"},
			{"egress", "to", "client", "server", "Egress"},
		} {
			rule := func(action string, numbers ...int) string {
				return "{action: " + action + ", " + side.peers + ": [" + app(side.peer) + "], " + ports(numbers...) + "}, "
			}
			head := "subject: " + app(side.subject) + ", " + side.direction + ": ["
			c.ClusterPolicy("admin", "tier: Admin, priority: 500, "+head+rule("Accept", 1)+rule("Deny", 1, 2)+rule("Pass", 3, 4, 5)+"]")
			c.ClusterPolicy("skipped", "tier: Admin, priority: 501, "+head+rule("Deny", 3, 5)+rule("Accept", 2, 4)+"]")
			c.ClusterPolicy("baseline", "tier: Baseline, priority: 0, "+head+rule("Accept", 2, 5)+rule("Pass", 6)+rule("Deny", 1, 4, 5, 6, 7)+"]")
			c.Expect(allow(client, server, tcp(1), tcp(3), tcp(5), tcp(6), tcp(8), udp(2)), deny(client, server, tcp(2), tcp(4), tcp(7)))

			// A NetworkPolicy has the last word on its pods, so the baseline does not apply to them.
			c.Policy("tenant", "podSelector: {matchLabels: {app: "+side.subject+"}}, policyTypes: ["+side.policyType+"], "+
				side.direction+": [{ports: [{port: 2}, {port: 4}, {port: 7}]}]")
			c.Expect(allow(client, server, tcp(1), tcp(4), tcp(7)), deny(client, server, tcp(2), tcp(3), tcp(5), tcp(6), tcp(8), udp(2)))
			c.Remove("tenant.yaml")
		}
	})
}

func TestEqualPrioritiesGoByName(t *testing.T) {
	c := onOnePath(t)
	client, server := c.Pod("client", "app=client"), c.Pod("server", "app=server")
	policy := func(name, priority, on1, on2 string) {
		from := ", from: [" + app("client") + "], "
		c.ClusterPolicy(name, "tier: Admin, priority: "+priority+", subject: "+app("server")+
			", ingress: [{action: "+on1+from+ports(1)+"}, {action: "+on2+from+ports(2)+"}]")
	}
	first := []lab.Expectation{allow(client, server, tcp(1)), deny(client, server, tcp(2))}
	policy("b", "7", "Deny", "Accept")
	policy("a", "7", "Accept", "Deny")
	policy("c", "7", "Deny", "Accept")
	c.Expect(first...)
	c.Node.Restart()
	c.Expect(first...)
	policy("c", "6", "Deny", "Accept")
	c.Expect(deny(client, server, tcp(1)), allow(client, server, tcp(2)))
}

func TestNodesAndNetworksAsPeers(t *testing.T) {
	onEachPath(t, func(_ *testing.T, c *cluster) {
		control := c.AddNode(lab.NodeConfig{Labels: lab.Labels{"role": "control"}, NoLatch: true, NoDaemon: true})
		client, near, far := c.Pod("client", "app=client"), c.Pod("near"), control.AddPod(lab.Spec("far"))
		listed, excepted := c.AddOutside("198.51.100.7", "2001:db8::7"), c.AddOutside("198.51.100.200", "2001:db8::200")
		all := []lab.Port{https, udp(443), lab.SCTP(443), lab.Ping}
		policy := func(rules string) {
			c.ClusterPolicy("egress", "tier: Admin, priority: 1, subject: "+app("client")+", egress: ["+rules+"]")
		}

		policy(`{action: Deny, to: [{nodes: {matchLabels: {role: control}}}]},
			{action: Accept, to: [{networks: [198.51.100.128/25, '2001:db8::200/120']}]},
			{action: Accept, to: [` + everywhere + `], protocols: [{udp: {destinationPort: {range: {start: 5000, end: 5010}}}}]},
			{action: Deny, to: [{networks: [198.51.100.0/24, '2001:db8::/64']}]}`)
		c.Expect(deny(client, control, all...), allow(client, far, all...), allow(client, c.Node, https),
			deny(client, listed, all...), allow(client, excepted, all...),
			allow(client, listed, udp(5000), udp(5010)), deny(client, listed, udp(4999), udp(5011), tcp(5000)),
			allow(listed, client, all...), allow(near, control, https))

		// Networks hold pods too, and a node's own packets pass whatever the policy.
		policy(`{action: Deny, to: [{nodes: {}}, {networks: [10.244.0.0/16, 'fd00:244::/32']}]}`)
		c.Expect(deny(client, c.Node, all...), deny(client, near, all...), deny(client, far, all...),
			allow(client, listed, all...), allow(c.Node, client, all...))
	})
}

func TestNamedPortsFollowTheDestination(t *testing.T) {
	c := onOnePath(t)
	named := func(name, label string, port lab.Port) *lab.Pod {
		s := lab.Spec(name, label)
		s.Ports = map[string]lab.Port{"admin": port}
		return c.Node.AddPod(s)
	}
	client := named("client", "app=client", tcp(7300))
	one, two := named("one", "app=server", tcp(7100)), named("two", "app=server", udp(7200))
	for _, body := range []string{
		"subject: " + app("server") + ", ingress: [{from: [" + app("client") + "]",
		"subject: " + app("client") + ", egress: [{to: [" + app("server") + "]",
	} {
		c.ClusterPolicy("named", "tier: Admin, priority: 1, "+body+", action: Deny, protocols: [{destinationNamedPort: admin}]}]")
		c.Expect(deny(client, one, tcp(7100)), allow(client, one, udp(7100), udp(7200), tcp(7300)),
			deny(client, two, udp(7200)), allow(client, two, tcp(7100), tcp(7200), tcp(7300)))
	}
}

func TestClusterPolicyAppliesToAPodThatReachesItself(t *testing.T) {
	onEachPath(t, func(_ *testing.T, c *cluster) {
		server := c.Pod("server", "app=server")
		c.serve(c.Node, 443, server)
		c.Policy("closed", "podSelector: {}, policyTypes: [Ingress, Egress]")
		c.Expect(allow(server, server, https, udp(443)).Via(0, clusterIPs...))
		for _, side := range []string{"ingress: [{from", "egress: [{to"} {
			c.ClusterPolicy("self", "tier: Admin, priority: 1, subject: "+app("server")+", "+side+": ["+app("server")+"], action: Deny, "+ports(443)+"}]")
			c.Expect(deny(server, server, https).Via(0, clusterIPs...), allow(server, server, udp(443)).Via(0, clusterIPs...))
		}
	})
}
