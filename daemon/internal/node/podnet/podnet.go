// Package podnet looks at pods' network namespaces from the node: their veths,
// addresses and open connections. It changes nothing.
package podnet

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/nldump"
)

// The ways in which a namespace can be of no use.
var (
	ErrNoNamespace   = errors.New("no such network namespace")
	ErrUnenforceable = errors.New("an interface cannot be guarded")
)

// Veth is the node's end of a veth whose other end is in another namespace.
type Veth struct {
	Index int
	Name  string
	// Peer is the other end's index, and NetnsID the node's number for its namespace.
	Peer, NetnsID int
	// Bridge is the address of the bridge that it is a port of, if any.
	Bridge [6]byte
	// Master is the type of the device that it is a port of, if not a bridge.
	Master string
}

// Interface is one of a pod's ways out.
type Interface struct {
	// Name is its name in the pod.
	Name  string
	Veth  Veth
	Addrs []netip.Addr
}

// Network is what a pod's namespace has.
type Network struct {
	Path string
	// Interfaces are in the order of their veths' indexes.
	Interfaces []Interface
	// Unguardable says why each of its other ways out cannot be guarded.
	Unguardable []error
}

// Veths returns the node's veths that lead to other namespaces, by index.
func Veths() (map[int]Veth, error) {
	links, err := nldump.Whole(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list the node's interfaces: %w", err)
	}
	byIndex := map[int]netlink.Link{}
	for _, l := range links {
		byIndex[l.Attrs().Index] = l
	}
	veths := map[int]Veth{}
	for index, l := range byIndex {
		if l.Type() == "veth" && l.Attrs().NetNsID >= 0 {
			veths[index] = vethOf(l, byIndex[l.Attrs().MasterIndex])
		}
	}
	return veths, nil
}

// VethAt returns the names and numbers of the interface with an index, if there is one.
func VethAt(index int) (Veth, error) {
	l, err := netlink.LinkByIndex(index)
	if err != nil {
		return Veth{}, err
	}
	return vethOf(l, nil), nil
}

func vethOf(l, master netlink.Link) Veth {
	attrs := l.Attrs()
	v := Veth{Index: attrs.Index, Name: attrs.Name, Peer: attrs.ParentIndex, NetnsID: attrs.NetNsID}
	switch {
	case master == nil:
	case master.Type() == "bridge":
		copy(v.Bridge[:], master.Attrs().HardwareAddr)
	default:
		v.Master = master.Type()
	}
	return v
}

// Inspect finds a namespace's interfaces from the inside. What the primary CNI
// reports of them cannot be relied on.
func Inspect(path string) (*Network, error) {
	handle, err := open(path)
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	inside, err := netlink.NewHandleAt(handle, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("enter %s: %w", path, err)
	}
	defer inside.Close()
	links, err := nldump.Whole(inside.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list the interfaces in %s: %w", path, err)
	}
	addrs, err := addresses(inside)
	if err != nil {
		return nil, fmt.Errorf("list the addresses in %s: %w", path, err)
	}

	network := &Network{Path: path}
	for _, l := range links {
		attrs := l.Attrs()
		physical := l.Type() == "device" && attrs.RawFlags&unix.IFF_LOOPBACK == 0
		if attrs.NetNsID < 0 && !physical {
			continue // it leads nowhere but back into the pod
		}
		veth, err := nodeEnd(l, handle)
		if err != nil {
			network.Unguardable = append(network.Unguardable, fmt.Errorf("%w: %s in %s: %w", ErrUnenforceable, attrs.Name, path, err))
			continue
		}
		network.Interfaces = append(network.Interfaces, Interface{attrs.Name, veth, addrs[attrs.Index]})
	}
	slices.SortFunc(network.Interfaces, func(a, b Interface) int { return a.Veth.Index - b.Veth.Index })
	return network, nil
}

func open(path string) (netns.NsHandle, error) {
	// O_NONBLOCK, in case it is a pipe.
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return netns.None(), fmt.Errorf("%w: %s: %w; latchd must see it under that path", ErrNoNamespace, path, err)
	}
	if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		unix.Close(fd)
		return netns.None(), fmt.Errorf("%w: %s is some other file", ErrNoNamespace, path)
	}
	return netns.NsHandle(fd), nil
}

// nodeEnd returns the node's end of a pod's interface.
func nodeEnd(l netlink.Link, pod netns.NsHandle) (Veth, error) {
	if l.Type() != "veth" {
		return Veth{}, fmt.Errorf("it is a %s, and Latch guards only veths", l.Type())
	}
	elsewhere := errors.New("its other end is not in the node's network namespace")
	peer, err := netlink.LinkByIndex(l.Attrs().ParentIndex)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return Veth{}, elsewhere
	}
	if err != nil {
		return Veth{}, err
	}
	// Only now: describing the peer is what gives the namespace its number.
	id, err := netlink.GetNetNsIdByFd(int(pod))
	if err != nil {
		return Veth{}, err
	}
	attrs := peer.Attrs()
	if peer.Type() != "veth" || attrs.ParentIndex != l.Attrs().Index || id < 0 || attrs.NetNsID != id {
		return Veth{}, elsewhere
	}
	var master netlink.Link
	if attrs.MasterIndex != 0 {
		if master, err = netlink.LinkByIndex(attrs.MasterIndex); err != nil {
			return Veth{}, err
		}
	}
	veth := vethOf(peer, master)
	if veth.Master != "" {
		return Veth{}, fmt.Errorf("its other end is a port of a %s device, which takes packets past netfilter", veth.Master)
	}
	return veth, nil
}

// addresses returns a namespace's addresses by interface, less IPv6's link-local ones.
func addresses(h *netlink.Handle) (map[int][]netip.Addr, error) {
	list, err := nldump.Addresses(h)
	byIndex := map[int][]netip.Addr{}
	for _, a := range list {
		if addr := addrOf(a.IP); addr.Is4() || !addr.IsLinkLocalUnicast() {
			byIndex[a.LinkIndex] = append(byIndex[a.LinkIndex], addr)
		}
	}
	return byIndex, err
}

func addrOf(ip []byte) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}
