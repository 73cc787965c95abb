package nodeaddr

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/internal/nldump"
)

// serviceDevices are where kube-proxy and kube-router put Services' addresses for IPVS.
var serviceDevices = []string{"kube-ipvs0", "kube-dummy-if"}

// addresses are in order.
type addresses struct {
	// all leaves out IPv6's link-local addresses, which rules cover as a whole.
	all []netip.Addr
	// routable are those by which another node's pods could reach this one.
	routable []netip.Addr
}

func list() (addresses, error) {
	assigned, err := nldump.Addresses(&netlink.Handle{})
	if err != nil {
		return addresses{}, err
	}
	// After the listing, so that a new device's addresses cannot pass for the node's.
	for _, name := range serviceDevices {
		link, err := netlink.LinkByName(name)
		if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
			continue
		}
		if err != nil {
			return addresses{}, err
		}
		assigned = slices.DeleteFunc(assigned, func(a netlink.Addr) bool { return a.LinkIndex == link.Attrs().Index })
	}
	var found addresses
	for _, a := range assigned {
		addr, _ := netip.AddrFromSlice(a.IP)
		addr = addr.Unmap()
		if addr.IsLoopback() || addr.Is6() && addr.IsLinkLocalUnicast() {
			continue
		}
		bits, _ := a.Mask.Size()
		found.all = append(found.all, addr, ofSubnet(netip.PrefixFrom(addr, bits)))
		if addr.IsGlobalUnicast() {
			found.routable = append(found.routable, addr)
		}
	}
	return addresses{sortedSet(found.all), sortedSet(found.routable)}, nil
}

// ofSubnet returns the other address that comes with an interface's: IPv4's broadcast
// address, or IPv6's anycast address for routers. A link of two hosts has neither.
func ofSubnet(p netip.Prefix) netip.Addr {
	addr := p.Addr()
	switch {
	case p.Bits() >= addr.BitLen()-1:
		return addr
	case addr.Is6():
		return p.Masked().Addr()
	}
	last := addr.As4()
	binary.BigEndian.PutUint32(last[:], binary.BigEndian.Uint32(last[:])|^uint32(0)>>p.Bits())
	return netip.AddrFrom4(last)
}

func sortedSet(addrs []netip.Addr) []netip.Addr {
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}
