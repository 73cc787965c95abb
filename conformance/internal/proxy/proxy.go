// Package proxy programs a node's kernel the way kube-proxy does in each of its
// modes: the same hooks, priorities, mark and kernel modules. It speaks netlink,
// so it needs no iptables, nft or ipvsadm program.
//
// Unlike kube-proxy's iptables and nftables modes, it hands out backends in turn
// instead of at random, so that a test is sure to meet each of them.
package proxy

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Mode is one of kube-proxy's modes.
type Mode string

// The modes. IPVS needs a kernel that has it.
const (
	IPTables Mode = "iptables"
	NFTables Mode = "nftables"
	IPVS     Mode = "ipvs"
)

// A Service is one frontend of a Kubernetes Service: a cluster IP and port, or
// one of the node's addresses and a node port.
type Service struct {
	Protocol uint8
	Frontend netip.AddrPort
	Backends []netip.AddrPort
	// Masquerade hides every client behind the node's address, as a node port
	// does by default. A backend that reaches itself is always hidden.
	Masquerade bool
	// HostPort makes this a rule of the portmap plugin, which rewrites the
	// destination in netfilter whatever kube-proxy's mode.
	HostPort bool
}

// TCPAndUDP returns a Service of each protocol for each frontend, with the backends of its family.
func TCPAndUDP(frontends, backends []netip.AddrPort) (services []Service) {
	for _, frontend := range frontends {
		own := slices.DeleteFunc(slices.Clone(backends), func(b netip.AddrPort) bool { return b.Addr().Is4() != frontend.Addr().Is4() })
		for _, protocol := range []uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
			services = append(services, Service{Protocol: protocol, Frontend: frontend, Backends: own})
		}
	}
	return services
}

// Sync makes services the only ones in the calling thread's network namespace.
func Sync(mode Mode, services []Service) error {
	if err := syncRules(mode, services); err != nil {
		return fmt.Errorf("write the %s rules: %w", mode, err)
	}
	if mode == IPVS {
		virtual := slices.DeleteFunc(slices.Clone(services), func(s Service) bool { return s.HostPort })
		if err := syncVirtualServers(virtual); err != nil {
			return fmt.Errorf("write the virtual servers: %w", err)
		}
	}
	for _, family := range []netlink.InetFamily{unix.AF_INET, unix.AF_INET6} {
		if _, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, family, staleDatagrams(services)); err != nil {
			return fmt.Errorf("clear stale UDP entries from conntrack: %w", err)
		}
	}
	return nil
}

// staleDatagrams matches the UDP flows of a Service that lead to none of its backends.
type staleDatagrams []Service

func (services staleDatagrams) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	frontend, _ := netip.AddrFromSlice(flow.Forward.DstIP)
	backend, _ := netip.AddrFromSlice(flow.Reverse.SrcIP)
	return flow.Forward.Protocol == unix.IPPROTO_UDP && slices.ContainsFunc(services, func(s Service) bool {
		return s.Protocol == unix.IPPROTO_UDP &&
			s.Frontend == netip.AddrPortFrom(frontend.Unmap(), flow.Forward.DstPort) &&
			!slices.Contains(s.Backends, netip.AddrPortFrom(backend.Unmap(), flow.Reverse.SrcPort))
	})
}
