package podnet

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Interface is one of a pod's ways out.
type Interface struct {
	// Name is its name in the pod, and Type its kind, such as "macvlan".
	Name, Type string
	// Veth is its other end, if it is a veth that leads to the node.
	Veth  Veth
	Addrs []netip.Addr
	MAC   net.HardwareAddr
}

// Network is what a pod's namespace has.
type Network struct {
	NetnsID int
	// Veths lead to the node, and are in the order of their indexes there. Others lead elsewhere.
	Veths, Others []Interface
}

// Inspect finds a namespace's ways out. What the primary CNI reports of them
// cannot be relied on. nodeVeth is VethAt, or the At of a listing.
func Inspect(netnsID int, nodeVeth func(index int) (Veth, error)) (*Network, error) {
	addrs, err := addressesIn(netnsID)
	if err != nil {
		return nil, err
	}
	return inspect(netnsID, nodeVeth, addrs)
}

// InspectLinks is Inspect without the addresses, at half the cost.
func InspectLinks(netnsID int, nodeVeth func(index int) (Veth, error)) (*Network, error) {
	return inspect(netnsID, nodeVeth, nil)
}

func inspect(netnsID int, nodeVeth func(index int) (Veth, error), addrs map[int][]netip.Addr) (*Network, error) {
	links, err := linksIn(netnsID)
	if err != nil {
		return nil, err
	}
	network := &Network{NetnsID: netnsID}
	for _, l := range links {
		if !isWayOut(l) {
			continue
		}
		attrs := l.Attrs()
		i := Interface{Name: attrs.Name, Type: l.Type(), Addrs: addrs[attrs.Index], MAC: attrs.HardwareAddr}
		if l.Type() == "veth" {
			i.Veth, err = nodeVeth(attrs.ParentIndex)
			if err != nil {
				return nil, err
			}
		}
		if i.Veth.Index != 0 && i.Veth.Peer == attrs.Index && i.Veth.NetnsID == netnsID {
			network.Veths = append(network.Veths, i)
		} else if !leadsToNested(l, netnsID) {
			i.Veth = Veth{}
			network.Others = append(network.Others, i)
		}
	}
	slices.SortFunc(network.Veths, func(a, b Interface) int { return a.Veth.Index - b.Veth.Index })
	return network, nil
}

// isWayOut is false for an interface that leads nowhere but back into its namespace.
func isWayOut(l netlink.Link) bool {
	physical := (l.Type() == "device" || l.Type() == "ipoib") && l.Attrs().RawFlags&unix.IFF_LOOPBACK == 0
	return physical || l.Attrs().NetNsID >= 0
}

// leadsToNested recognises the veth of a container that runs inside the pod,
// as under Docker: a port of the pod's own bridge, to a namespace with no other way out.
func leadsToNested(l netlink.Link, pod int) bool {
	if !leadsAway(l) || l.Attrs().MasterIndex == 0 {
		return false
	}
	links, err := linksIn(l.Attrs().NetNsID)
	if errors.Is(err, ErrNoNamespace) {
		return true // the container has just ended
	}
	return err == nil && !slices.ContainsFunc(links, func(l netlink.Link) bool {
		return isWayOut(l) && (l.Type() != "veth" || l.Attrs().NetNsID != pod)
	})
}

// Addrs returns the addresses on all of the namespace's ways out, those on its veths first.
func (n *Network) Addrs() (addrs []netip.Addr) {
	for _, i := range slices.Concat(n.Veths, n.Others) {
		addrs = append(addrs, i.Addrs...)
	}
	return addrs
}

// HasOtherVeths reports whether a veth leads elsewhere than to the node.
func (n *Network) HasOtherVeths() bool {
	return slices.ContainsFunc(n.Others, func(i Interface) bool { return i.Type == "veth" })
}
