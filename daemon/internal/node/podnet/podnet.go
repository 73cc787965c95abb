// Package podnet looks at pods' network namespaces from the node: their
// interfaces, addresses and open connections.
package podnet

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/internal/nldump"
)

// NoNetns is the number of no namespace.
const NoNetns = -1

// Veth is the node's end of a veth whose other end is in another namespace.
type Veth struct {
	Index int
	Name  string
	// Peer is the other end's index, and NetnsID the node's number for its namespace.
	Peer, NetnsID int
	// Bridge is the address of the device that it is a port of, if any.
	Bridge [6]byte
	// Master is the type of that device, if it is not a bridge.
	Master string
}

// SameNumbers reports whether two veths have the same numbers, as a later one can too.
func (v Veth) SameNumbers(other Veth) bool {
	return v.Index == other.Index && v.Peer == other.Peer && v.NetnsID == other.NetnsID
}

// Same reports whether two veths have the same numbers and name.
func (v Veth) Same(other Veth) bool { return v.SameNumbers(other) && v.Name == other.Name }

// Veths are the node's veths at one moment, by index.
type Veths map[int]Veth

// ListVeths returns the node's veths that lead to other namespaces.
func ListVeths() (Veths, error) {
	links, err := nldump.Whole(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list the node's interfaces: %w", err)
	}
	byIndex := map[int]netlink.Link{}
	for _, l := range links {
		byIndex[l.Attrs().Index] = l
	}
	veths := Veths{}
	for index, l := range byIndex {
		if leadsAway(l) {
			veths[index] = vethOf(l, byIndex[l.Attrs().MasterIndex])
		}
	}
	return veths, nil
}

// At is VethAt, as of the listing.
func (v Veths) At(index int) (Veth, error) { return v[index], nil }

// VethAt returns the node's veth with an index, or the zero value if there is none.
func VethAt(index int) (Veth, error) {
	l, err := netlink.LinkByIndex(index)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing || err == nil && !leadsAway(l) {
		return Veth{}, nil
	}
	if err != nil {
		return Veth{}, err
	}
	var master netlink.Link
	if l.Attrs().MasterIndex != 0 {
		master, err = netlink.LinkByIndex(l.Attrs().MasterIndex)
		if err != nil {
			return Veth{}, err
		}
	}
	return vethOf(l, master), nil
}

func leadsAway(l netlink.Link) bool { return l.Type() == "veth" && l.Attrs().NetNsID >= 0 }

func vethOf(l, master netlink.Link) Veth {
	attrs := l.Attrs()
	v := Veth{Index: attrs.Index, Name: attrs.Name, Peer: attrs.ParentIndex, NetnsID: attrs.NetNsID}
	if master != nil {
		copy(v.Bridge[:], master.Attrs().HardwareAddr)
		if master.Type() != "bridge" {
			v.Master = master.Type()
		}
	}
	return v
}

func addrOf(ip []byte) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}
