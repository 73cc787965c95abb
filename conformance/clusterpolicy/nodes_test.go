package clusterpolicy_test

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func addrs(texts ...string) (parsed []netip.Addr) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParseAddr(text))
	}
	return parsed
}

// assign puts addresses on a new device of a node, and has the router send them there.
func (c *cluster) assign(node *lab.Node, device string, addrs []netip.Addr) []netip.Addr {
	c.T.Helper()
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: device}}
	must.NoError(c.T, node.Do(func() error { return netlink.LinkAdd(bridge) }))
	must.NoError(c.T, node.Link(device, netlink.LinkSetUp))
	for _, addr := range addrs {
		alone := netip.PrefixFrom(addr, addr.BitLen())
		must.NoError(c.T, node.AddAddr(device, alone))
		must.NoError(c.T, c.Router.AddRoute(alone, node.Addr(lab.FamilyOf(addr))))
	}
	return addrs
}

func gateways(node *lab.Node) []netip.Addr {
	return []netip.Addr{node.PodCIDRs[0].Addr().Next(), node.PodCIDRs[1].Addr().Next()}
}

func (c *cluster) egressRules(rules string) {
	c.T.Helper()
	c.ClusterPolicy("egress", "tier: Admin, priority: 1, subject: "+app("client")+", egress: ["+rules+"]")
}

func TestANodeIsAllOfItsAddresses(t *testing.T) {
	onEachPath(t, func(t *testing.T, c *cluster) {
		other := c.AddNode(lab.NodeConfig{Primary: c.Config.Primary, NoLatch: true, NoDaemon: true})
		client, far := c.Pod("client", "app=client"), other.AddPod(lab.Spec("far"))
		flannel := c.assign(other, "flannel.1", []netip.Addr{other.PodCIDRs[0].Addr()})
		calico := c.assign(other, "vxlan.calico", addrs("192.168.7.64", "fd00:168::40"))
		storage := c.assign(other, "storage", addrs("10.9.0.2", "fd00:9::2"))
		c.Apply("node.node2.json", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Node",
			"metadata": {"name": "node2", "labels": {"role": "control"}, "annotations": {"latch/addresses": "%s, %s",
				"projectcalico.org/IPv4VXLANTunnelAddr": "%s", "projectcalico.org/IPv6VXLANTunnelAddr": "%s"}},
			"spec": {"podCIDRs": ["%s", "%s"]}}`, storage[0], storage[1], calico[0], calico[1], other.PodCIDRs[0], other.PodCIDRs[1]))
		verified := slices.Concat(gateways(other), flannel, calico)
		at := func(want func(from, to lab.Peer, ports ...lab.Port) lab.Expectation, node *lab.Node, addrs ...[]netip.Addr) lab.Expectation {
			return want(client, node, https, udp(443)).Via(0, slices.Concat(addrs...)...)
		}
		c.Expect(at(allow, other, verified, storage), at(allow, c.Node, gateways(c.Node)))

		// No manifest lists these, and they come after the policy. IPVS would lead a Service's to a pod.
		c.egressRules(`{action: Deny, to: [{nodes: {}}]}`)
		services := c.assign(c.Node, "kube-ipvs0", clusterIPs)
		own := c.assign(c.Node, "docker0", addrs("172.17.0.1", "169.254.20.10", "fd00:17::1"))
		denied := []lab.Expectation{at(deny, other, verified, storage), at(deny, c.Node, gateways(c.Node), own), at(allow, c.Node, services), allow(client, far, https)}
		c.ExpectSoon(denied...)
		c.explains("deny", client, own[0], https, "node:node1")

		traffic := lab.NewTraffic(t)
		traffic.ForbidVia(t, deny(client, c.Node, udp(444)).Via(0, own...))
		c.Node.Restart()
		traffic.Stop(t)

		c.egressRules(`{action: Deny, to: [{nodes: {matchLabels: {role: control}}}]}`)
		c.Expect(at(deny, other, verified, storage), at(allow, c.Node, gateways(c.Node), own))

		// What only a daemon reports is accepted by its address alone, and a network does not stand for the node.
		c.egressRules(`{action: Accept, to: [{nodes: {}}, {networks: [10.9.0.2/32]}]}, {action: Deny, to: [` + everywhere + `]}`)
		c.Expect(at(allow, other, verified, storage[:1]), at(deny, other, storage[1:]), at(deny, c.Node, own))
		c.explains("deny", client, storage[1], https, "counts only in a Deny rule")
		c.egressRules(`{action: Deny, to: [{networks: [10.244.2.1/32]}]}`)
		c.Expect(at(deny, other, verified[:1]), at(allow, other, verified[1:], other.Addrs))
	})
}

func TestADenyOfNodesCoversLinkLocalAndGroupAddresses(t *testing.T) {
	onEachPath(t, func(t *testing.T, c *cluster) {
		client, server := c.Pod("client", "app=client"), lab.Serve(t, c.Node, udp(443))
		var zone string
		must.NoError(t, client.Link("eth0", func(eth0 netlink.Link) error { zone = fmt.Sprint("%", eth0.Attrs().Index); return nil }))
		device := client.HostVeth().Attrs()
		targets := addrs("255.255.255.255", "224.0.0.1", "fe80::99"+zone, "ff02::1"+zone, "ff02::2"+zone, "ff02::1:ff00:99"+zone, "fd00:18:1::", "172.18.1.255")
		if device.MasterIndex != 0 {
			device.Name = "cni0"
		}
		must.NoError(t, c.Node.AddAddr(device.Name, netip.MustParsePrefix("fe80::99/64")))
		arriving := func() (arrived []netip.Addr) {
			seen, sockets := len(server.Sources()), make([]*net.UDPConn, len(targets))
			for i, to := range targets {
				must.NoError(t, client.Do(func() (err error) { sockets[i], err = net.ListenUDP("udp", nil); return err }))
				defer sockets[i].Close()
				must.Get(sockets[i].WriteToUDPAddrPort(nil, netip.AddrPortFrom(to, 443)))
			}
			time.Sleep(lab.Silence())
			for i, socket := range sockets {
				port := socket.LocalAddr().(*net.UDPAddr).AddrPort().Port()
				if slices.ContainsFunc(server.Sources()[seen:], func(from netip.AddrPort) bool { return from.Port() == port }) {
					arrived = append(arrived, targets[i])
				}
			}
			return arrived
		}
		must.Within(t, must.Patience()/4, func() error {
			if arrived := arriving(); !slices.Equal(arrived, targets) {
				return fmt.Errorf("without a policy only %v of %v lead to the node", arrived, targets)
			}
			return nil
		})
		c.egressRules(`{action: Deny, to: [{nodes: {}}]}`)
		if arrived := arriving(); arrived != nil {
			t.Errorf("datagrams to %v reached the node", arrived)
		}
	})
}

// AWS lists on a Node the addresses that it holds for pods, and is slow to take them off.
func TestALivePodOutranksAStaleNodeAddress(t *testing.T) {
	c := onOnePath(t)
	other := c.AddNode(lab.NodeConfig{NoLatch: true, NoDaemon: true})
	client, db := c.Pod("client", "app=client"), other.AddPod(lab.Spec("db", "app=db"))
	c.Apply("node.former.yaml", fmt.Sprintf(`{apiVersion: v1, kind: Node, metadata: {name: former}, status: {addresses: [
		{type: InternalIP, address: 10.250.0.9}, {type: InternalIP, address: "fd00:250::9"}, {type: InternalIP, address: "%s"}, {type: InternalIP, address: "%s"}]}}`,
		db.Addrs[0], db.Addrs[1]))
	c.egressRules(`{action: Deny, to: [` + app("db") + `], ` + ports(1) + `}, {action: Deny, to: [{nodes: {}}], ` + ports(2) + `}`)
	c.Expect(deny(client, db, tcp(1)), allow(client, db, tcp(2)))
}
