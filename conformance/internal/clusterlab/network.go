package clusterlab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
)

// The nodes hang on one bridge in the keeper's namespace, which also holds the
// control plane. That namespace has no default route, and is the VPC's router
// behind AWS's plugin. Every list of ranges gives IPv4, then IPv6.
var (
	hubAddresses  = prefixes("192.168.77.1/24", "fd00:77::1/64")
	podRanges     = prefixes("10.244.0.0/16", "fd00:244::/32")
	serviceRanges = prefixes("10.96.0.0/16", "fd00:96::/112")

	outsideAddresses = prefixes("198.18.0.7/32", "fd00:99::7/128")
)

// Outside returns an IPv4 and an IPv6 address beyond the cluster's ranges and the
// VPC's. They are on the control plane's network, so a test can use them itself.
func Outside() []netip.Addr {
	return []netip.Addr{outsideAddresses[0].Addr(), outsideAddresses[1].Addr()}
}

const hubBridge = "hub"

// A nodeSpec is what sets one node apart from the other.
type nodeSpec struct {
	Name      string
	Plugin    string // the CNI plugin of the Reference primary
	Proxy     ProxyMode
	Addresses []netip.Prefix
	PodRanges []netip.Prefix
}

// The nodes differ in reference plugin and proxy mode, so every suite meets both of each.
var nodeSpecs = []nodeSpec{
	{"node-1", "ptp", IPTables, prefixes("192.168.77.11/24", "fd00:77::11/64"), prefixes("10.244.1.0/24", "fd00:244:1::/64")},
	{"node-2", "bridge", NFTables, prefixes("192.168.77.12/24", "fd00:77::12/64"), prefixes("10.244.2.0/24", "fd00:244:2::/64")},
}

func prefixes(v4, v6 string) []netip.Prefix {
	return []netip.Prefix{netip.MustParsePrefix(v4), netip.MustParsePrefix(v6)}
}

func commaList(ranges []netip.Prefix) string { return fmt.Sprintf("%s,%s", ranges[0], ranges[1]) }

func ipNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}

// setNetSysctls writes below /proc/sys/net, which belongs to the caller's namespace.
func setNetSysctls(values map[string]string) error {
	for name, value := range values {
		if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}

func setUpHub(primary Primary) error {
	err := setNetSysctls(map[string]string{
		"ipv4/ip_forward":                 "1",
		"ipv6/conf/all/forwarding":        "1",
		"bridge/bridge-nf-call-iptables":  "0",
		"bridge/bridge-nf-call-ip6tables": "0",
		"ipv6/conf/default/accept_dad":    "0",
	})
	if err != nil {
		return fmt.Errorf("the lab needs IPv6 and the br_netfilter module: %w", err)
	}
	// Without an address of its own, a bridge would change it as nodes reboot.
	attrs := netlink.LinkAttrs{Name: hubBridge, HardwareAddr: hardwareAddress(hubAddresses[0])}
	if err := netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs}); err != nil {
		return fmt.Errorf("add the bridge: %w", err)
	}
	return errors.Join(configureLink(hubBridge, hubAddresses, routesToPods(primary, "")), configureLink("lo", outsideAddresses, nil))
}

// plugIn gives the namespace of process pid the node's interfaces on the hub.
func plugIn(primary Primary, node nodeSpec, pid int) error {
	hub, err := netlink.LinkByName(hubBridge)
	if err != nil {
		return err
	}
	for i, u := range primary.uplinks(node) {
		name := fmt.Sprintf("%s.%d", node.Name, i)
		// A node's former namespace may outlive its last process for a moment.
		if old, err := netlink.LinkByName(name); err == nil {
			_ = netlink.LinkDel(old)
		}
		veth := &netlink.Veth{
			LinkAttrs:        netlink.LinkAttrs{Name: name, MasterIndex: hub.Attrs().Index, Flags: net.FlagUp, TxQLen: -1},
			PeerName:         fmt.Sprint("eth", i),
			PeerHardwareAddr: hardwareAddress(u.addresses[0]),
			PeerNamespace:    netlink.NsPid(pid),
		}
		if err := netlink.LinkAdd(veth); err != nil {
			return fmt.Errorf("add the veth %s: %w", name, err)
		}
	}
	return nil
}

func hardwareAddress(v4 netip.Prefix) net.HardwareAddr {
	return append(net.HardwareAddr{0x02, 0}, v4.Addr().AsSlice()...)
}

func setUpNodeNetwork(primary Primary, node nodeSpec) error {
	err := setNetSysctls(map[string]string{
		"ipv4/ip_forward":                 "1",
		"ipv6/conf/all/forwarding":        "1",
		"bridge/bridge-nf-call-iptables":  "1",
		"bridge/bridge-nf-call-ip6tables": "1",
		// Duplicate address detection would hold up a new veth for a second.
		"ipv6/conf/default/accept_dad": "0",
		"ipv6/conf/eth0/accept_dad":    "0",
		// Tests count on every refusal being sent.
		"ipv4/icmp_ratelimit": "0",
		"ipv6/icmp/ratelimit": "0",
	})
	if err != nil {
		return err
	}
	if primary == AWSIPv4 {
		// Both interfaces are on one bridge, and each must answer only for its own address.
		if err := setNetSysctls(map[string]string{"ipv4/conf/eth0/arp_ignore": "1", "ipv4/conf/eth1/arp_ignore": "1"}); err != nil {
			return err
		}
	}
	var routes []route
	for family, hub := range hubAddresses {
		// kube-proxy can only refuse a packet for a Service that has a route.
		routes = append(routes, route{to: serviceRanges[family]}, route{outsideAddresses[family], hub.Addr()})
		if primary.isAWS() {
			routes = append(routes, route{podRanges[family], hub.Addr()})
		}
	}
	if primary == Reference {
		routes = append(routes, routesToPods(primary, node.Name)...)
	}
	return configureLink("eth0", node.Addresses, routes)
}

// A route without a gateway is on-link.
type route struct {
	to  netip.Prefix
	via netip.Addr
}

// routesToPods leads to the pods of every node but self.
func routesToPods(primary Primary, self string) (routes []route) {
	for _, node := range nodeSpecs {
		if node.Name == self {
			continue
		}
		for _, u := range primary.uplinks(node) {
			for i, pods := range u.podRanges {
				routes = append(routes, route{pods, u.addresses[i].Addr()})
			}
		}
	}
	return routes
}

// configureLink brings up loopback and the named link.
func configureLink(name string, addresses []netip.Prefix, routes []route) error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	errs := []error{netlink.LinkSetUp(loopback), netlink.LinkSetUp(link)}
	for _, address := range addresses {
		errs = append(errs, netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(address)}))
	}
	for _, r := range routes {
		errs = append(errs, netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: ipNet(r.to), Gw: r.via.AsSlice()}))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("configure %s: %w", name, err)
	}
	return nil
}
