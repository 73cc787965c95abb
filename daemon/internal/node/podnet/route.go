package podnet

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/nldump"
)

// resolveTime is ample for a neighbour on one of the node's own bridges to answer.
const resolveTime = 100 * time.Millisecond

// routeTo returns the route to an address that is on a link of the node's, or has a route of its own.
func routeTo(addr netip.Addr) (route netlink.Route, nextHop netip.Addr, ok bool) {
	routes, err := netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if err != nil || len(routes) == 0 { // the kernel says "unreachable" by an error
		return route, nextHop, false
	}
	route = routes[0]
	return route, cmp.Or(addrOf(route.Gw), addr), route.Type == unix.RTN_UNICAST && (route.Gw == nil || isHostRoute(route))
}

func isBridge(index int) bool {
	l, err := netlink.LinkByIndex(index)
	return err == nil && l.Type() == "bridge"
}

// Resolve has the kernel ask for those of the addresses that are on its bridges, and waits for the
// answers. A quiet pod has no neighbour entry, and its answer also teaches the bridge its port.
func Resolve(addrs []netip.Addr) error {
	var wait time.Duration
	for _, addr := range addrs {
		route, nextHop, ok := routeTo(addr)
		if !ok || !isBridge(route.LinkIndex) {
			continue
		}
		if err := netlink.NeighSet(&netlink.Neigh{LinkIndex: route.LinkIndex, IP: nextHop.AsSlice(), Flags: netlink.NTF_USE}); err != nil {
			return fmt.Errorf("resolve the neighbour %s: %w", nextHop, err)
		}
		wait = resolveTime
	}
	time.Sleep(wait)
	return nil
}

// RouteTo returns the veth by which the node reaches addr, going by its routes,
// neighbours and bridges. It returns the zero value if there is none, or if
// other hosts lie behind that veth too, as they do behind a nested node's uplink.
func (v Veths) RouteTo(addr netip.Addr) (Veth, error) {
	route, nextHop, ok := routeTo(addr)
	if !ok {
		return Veth{}, nil
	}
	port, err := portTo(route.LinkIndex, nextHop)
	veth, isVeth := v[port]
	if err != nil || !isVeth {
		return Veth{}, err
	}
	shared, err := v.isShared(veth, port == route.LinkIndex && isHostRoute(route))
	if err != nil || shared {
		return Veth{}, err
	}
	return veth, nil
}

func isHostRoute(r netlink.Route) bool {
	if r.Dst == nil {
		return false
	}
	ones, bits := r.Dst.Mask.Size()
	return ones == bits
}

// isShared reports whether a veth leads to a gateway or, unless the route was for one address, to other networks.
func (v Veths) isShared(veth Veth, hostRoute bool) (bool, error) {
	routes, err := nldump.Whole(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{LinkIndex: veth.Index}, netlink.RT_FILTER_OIF|netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return false, fmt.Errorf("list the node's routes: %w", err)
	}
	if slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.Gw != nil && !isHostRoute(r) }) {
		return true, nil
	}
	if hostRoute {
		return false, nil
	}
	network, err := Inspect(veth.NetnsID, v.At)
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(network.Others, func(i Interface) bool { return i.Type == "veth" || i.Type == "device" }), nil
}

// portTo returns the port of a bridge behind which a neighbour is, or zero. Any other device is its own port.
func portTo(device int, neighbour netip.Addr) (int, error) {
	if !isBridge(device) {
		return device, nil
	}
	neighbours, err := nldump.Whole(func() ([]netlink.Neigh, error) { return netlink.NeighList(device, netlink.FAMILY_ALL) })
	if err != nil {
		return 0, fmt.Errorf("list the node's neighbours: %w", err)
	}
	at := slices.IndexFunc(neighbours, func(n netlink.Neigh) bool { return addrOf(n.IP) == neighbour && n.HardwareAddr != nil })
	if at < 0 {
		return 0, nil
	}
	entries, err := nldump.Whole(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, unix.AF_BRIDGE) })
	if err != nil {
		return 0, fmt.Errorf("list the bridges' forwarding entries: %w", err)
	}
	for _, e := range entries {
		if e.MasterIndex == device && bytes.Equal(e.HardwareAddr, neighbours[at].HardwareAddr) {
			return e.LinkIndex, nil
		}
	}
	return 0, nil
}
