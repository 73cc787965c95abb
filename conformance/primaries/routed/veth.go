package main

import (
	"errors"
	"net"
	"os"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/plugins/pkg/ip"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// veth joins a pod, which has host addresses only, to a gateway that no
// interface holds. The pod learns its MAC from a fixed entry, or by proxy ARP.
type veth struct {
	netns, podName, hostName string
	proxyARP                 bool
}

func (v veth) create(ips []*types100.IPConfig) error {
	sandbox, err := ns.GetNS(v.netns)
	if err != nil {
		return err
	}
	defer sandbox.Close()

	pair := netlink.NewVeth(netlink.NewLinkAttrs())
	pair.Name, pair.PeerName, pair.PeerNamespace = v.hostName, v.podName, netlink.NsFd(sandbox.Fd())
	if v.proxyARP {
		pair.HardwareAddr = net.HardwareAddr{0xee, 0xee, 0xee, 0xee, 0xee, 0xee}
	}
	if err := netlink.LinkAdd(pair); err != nil {
		return err
	}
	host, err := up(v.hostName)
	if err != nil {
		return err
	}
	if v.proxyARP {
		err := errors.Join(
			os.WriteFile("/proc/sys/net/ipv4/conf/"+v.hostName+"/proxy_arp", []byte("1"), 0),
			os.WriteFile("/proc/sys/net/ipv4/neigh/"+v.hostName+"/proxy_delay", []byte("0"), 0))
		if err != nil {
			return err
		}
	}
	for _, config := range ips {
		config.Address, config.Gateway = *netlink.NewIPNet(config.Address.IP), nil
		if err := v.route(sandbox, host, &config.Address); err != nil {
			return err
		}
	}
	return nil
}

func (v veth) route(sandbox ns.NetNS, host netlink.Link, address *net.IPNet) error {
	gateway := net.IPv4(169, 254, 1, 1)
	if address.IP.To4() == nil {
		gateway = net.ParseIP("fe80::1")
		// Neighbour discovery needs an address on the node's end.
		local := &netlink.Addr{IPNet: &net.IPNet{IP: gateway, Mask: net.CIDRMask(64, 128)}, Flags: unix.IFA_F_NODAD}
		if err := netlink.AddrAdd(host, local); err != nil {
			return err
		}
	}
	err := sandbox.Do(func(ns.NetNS) error {
		link, err := up(v.podName)
		if err != nil {
			return err
		}
		index := link.Attrs().Index
		err = errors.Join(
			netlink.AddrAdd(link, &netlink.Addr{IPNet: address, Flags: unix.IFA_F_NODAD}),
			netlink.RouteAdd(&netlink.Route{LinkIndex: index, Dst: netlink.NewIPNet(gateway), Scope: netlink.SCOPE_LINK}),
			netlink.RouteAdd(&netlink.Route{LinkIndex: index, Gw: gateway}))
		if err != nil || v.proxyARP {
			return err
		}
		return netlink.NeighAdd(&netlink.Neigh{LinkIndex: index, IP: gateway, HardwareAddr: host.Attrs().HardwareAddr, State: netlink.NUD_PERMANENT})
	})
	if err != nil {
		return err
	}
	return netlink.RouteReplace(&netlink.Route{LinkIndex: host.Attrs().Index, Dst: address, Scope: netlink.SCOPE_LINK})
}

func up(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return nil, err
	}
	return link, netlink.LinkSetUp(link)
}

func (v veth) remove() error {
	if err := ip.DelLinkByName(v.hostName); !errors.Is(err, ip.ErrLinkNotFound) {
		return err
	}
	return nil
}
