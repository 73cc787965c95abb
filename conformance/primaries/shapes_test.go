// Package primaries_test sends real packets through Latch behind each kind of
// primary CNI plugin, chained there by latch-install.
package primaries_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const (
	routedPlugin = "github.com/latch-policy/latch/conformance/primaries/routed"
	installer    = "github.com/latch-policy/latch/install/cmd/latch-install"
)

func TestMain(m *testing.M) { lab.Main(m) }

// shape is how a primary sets up nodes.
type shape struct {
	version  string
	families []lab.Family // nil for both
	primary  lab.Primary
	vxlan    bool
	limited  bool // its pods have bandwidth limits
	veths    int
}

var (
	portmap   = lab.Plugin{"type": "portmap", "capabilities": lab.Plugin{"portMappings": true}}
	bandwidth = lab.Plugin{"type": "bandwidth", "capabilities": lab.Plugin{"bandwidth": true}}

	// egressRange is where AWS's IPv6 pods get an IPv4 address that is unique only on their node.
	egressRange = netip.MustParsePrefix("169.254.172.0/22")
)

var shapes = map[string]shape{
	"kind":    {version: "0.3.1", veths: 1, primary: followedBy(lab.PTP, portmap)},
	"kindnet": {version: "0.4.0", veths: 1, primary: routed("kindnet")},
	"flannel": {version: "0.3.1", veths: 1, vxlan: true, primary: followedBy(flannelBridge, portmap)},
	"k3s":     {version: "1.0.0", veths: 1, vxlan: true, limited: true, primary: followedBy(flannelBridge, portmap, bandwidth)},
	"canal":   {version: "0.3.1", veths: 1, vxlan: true, primary: followedBy(routed("calico-with-sandbox"), portmap)},
	"calico":  {version: "0.3.1", veths: 1, primary: followedBy(routed("calico"), portmap)},
	"aws":     {version: "0.4.0", veths: 1, families: []lab.Family{lab.IPv4}, primary: followedBy(routed("aws"), portmap)},
	"aws-ipv6": {version: "0.4.0", veths: 2, primary: func(n *lab.Node) []lab.Plugin {
		return []lab.Plugin{routedFrom(n, "aws", n.PodCIDRs[1]), routedFrom(n, "aws-egress", egressRange), portmap}
	}},
}

func followedBy(primary lab.Primary, more ...lab.Plugin) lab.Primary {
	return func(n *lab.Node) []lab.Plugin { return append(primary(n), more...) }
}

// flannelBridge is what flannel's plugin hands to the bridge plugin.
func flannelBridge(n *lab.Node) []lab.Plugin {
	plugins := lab.Bridge(n)
	plugins[0]["mtu"] = 1430
	return plugins
}

func routed(shape string) lab.Primary {
	return func(n *lab.Node) []lab.Plugin { return []lab.Plugin{routedFrom(n, shape, n.PodCIDRs...)} }
}

func routedFrom(n *lab.Node, shape string, cidrs ...netip.Prefix) lab.Plugin {
	var ranges [][]lab.Plugin
	for _, cidr := range cidrs {
		ranges = append(ranges, []lab.Plugin{{"subnet": cidr}})
	}
	ipam := lab.Plugin{"type": "host-local", "dataDir": filepath.Join(n.Dir, "ipam-"+shape), "ranges": ranges}
	return lab.Plugin{"type": "routed", "shape": shape, "ipam": ipam}
}

// addNodes makes nodes that have the primary, but not Latch yet.
func (s shape) addNodes(t *testing.T, l *lab.Lab, count int) (nodes []*lab.Node) {
	t.Helper()
	lab.Build(t, routedPlugin)
	for range count {
		n := l.AddNode(lab.NodeConfig{Families: s.families, Primary: s.primary, NoLatch: true, NoDaemon: true})
		n.CNIVersion = s.version
		nodes = append(nodes, n)
	}
	if s.vxlan {
		overlay(t, l, nodes[0], nodes[1])
		overlay(t, l, nodes[1], nodes[0])
	}
	return nodes
}

func (s shape) addPod(t *testing.T, n *lab.Node, name, role string) *lab.Pod {
	t.Helper()
	pod := n.NewPod(lab.PodSpec{Name: name, Labels: lab.Labels{"role": role}})
	if s.limited {
		pod.Runtime.CapabilityArgs = map[string]any{"bandwidth": map[string]int{
			"ingressRate": 1e9, "ingressBurst": 1e8, "egressRate": 1e9, "egressBurst": 1e8,
		}}
	}
	must.NoError(t, pod.Add())
	must.NoError(t, pod.Publish())
	return pod
}

// overlay gives a node flannel's VXLAN devices, with routes to its peer's pods.
// Each device has the first address of its node's pod range.
func overlay(t *testing.T, l *lab.Lab, n, peer *lab.Node) {
	t.Helper()
	mac := func(n *lab.Node) net.HardwareAddr { return append([]byte{2, 0}, n.Addr(lab.IPv4).AsSlice()...) }
	for i, cidr := range n.PodCIDRs {
		f, far := lab.FamilyOf(cidr.Addr()), peer.PodCIDRs[i]
		device := &netlink.Vxlan{LinkAttrs: netlink.NewLinkAttrs(), VxlanId: 1 + i, Port: 8472, SrcAddr: n.Addr(f).AsSlice()}
		device.Name, device.HardwareAddr, device.MTU = fmt.Sprintf("flannel.%d", 1+i), mac(n), 1430
		must.NoError(t, n.Do(func() error { return errors.Join(netlink.LinkAdd(device), netlink.LinkSetUp(device)) }))
		must.NoError(t, n.AddAddr(device.Name, netip.PrefixFrom(cidr.Addr(), cidr.Addr().BitLen())))
		must.NoError(t, n.Do(func() error {
			next := netlink.Neigh{LinkIndex: device.Index, State: netlink.NUD_PERMANENT, IP: far.Addr().AsSlice(), HardwareAddr: mac(peer)}
			tunnel := next
			tunnel.Family, tunnel.Flags, tunnel.IP = unix.AF_BRIDGE, netlink.NTF_SELF, peer.Addr(f).AsSlice()
			return errors.Join(netlink.NeighAdd(&next), netlink.NeighAdd(&tunnel), netlink.RouteAdd(&netlink.Route{
				LinkIndex: device.Index, Dst: lab.IPNet(far), Gw: far.Addr().AsSlice(), Flags: unix.RTNH_F_ONLINK,
			}))
		}))
		// The router forgets the pods, so only the tunnel can carry their packets.
		must.NoError(t, l.Router.Do(func() error { return netlink.RouteDel(&netlink.Route{Dst: lab.IPNet(cidr)}) }))
	}
	masquerade(t, n, "10.244.0.0/16", "fd00:244::/32")
}

// masquerade hides the sources behind the node when they leave by its uplink.
func masquerade(t *testing.T, n *lab.Node, sources ...string) {
	t.Helper()
	script := "add table inet primary; add chain inet primary out { type nat hook postrouting priority 100; }"
	for _, source := range sources {
		family := "ip6"
		if netip.MustParsePrefix(source).Addr().Is4() {
			family = "ip"
		}
		script += fmt.Sprintf("; add rule inet primary out oifname eth0 %s saddr %s masquerade", family, source)
	}
	succeed(t, n.Exec("nft", script))
}

func succeed(t *testing.T, out lab.Output) {
	t.Helper()
	if out.Code != 0 {
		t.Fatal(out)
	}
}

// runInstaller runs latch-install on directories of the node's own.
func runInstaller(t *testing.T, n *lab.Node, command string, flags ...string) {
	t.Helper()
	dirs := []string{command, "--conf-dir", n.Dir + "/net.d", "--bin-dir", n.Dir + "/bin", "--run-dir", n.RunDir}
	succeed(t, n.Exec(lab.Build(t, installer), append(dirs, flags...)...))
}

// install starts latchd, and has latch-install make the node's chain.
func install(t *testing.T, n *lab.Node) {
	t.Helper()
	n.Start()
	file := n.Dir + "/net.d/10-primary.conflist"
	text, err := n.Conflist()
	must.NoError(t, errors.Join(err, os.MkdirAll(filepath.Dir(file), 0o755), os.WriteFile(file, text, 0o644)))
	runInstaller(t, n, "once", "--plugin", lab.Build(t, lab.Latch))

	var chained struct{ Plugins []lab.Plugin }
	text, err = os.ReadFile(file)
	must.NoError(t, errors.Join(err, json.Unmarshal(text, &chained)))
	n.Chain = chained.Plugins
}
