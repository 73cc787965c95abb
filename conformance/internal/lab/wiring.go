package lab

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// AddOutside makes a host beyond the router that has the given addresses.
func (l *Lab) AddOutside(addrs ...string) *Host {
	l.t.Helper()
	h := l.NewHost(addrs[0])
	var families []Family
	var routed []netip.Prefix
	for _, text := range addrs {
		addr, err := netip.ParseAddr(text)
		must.NoError(l.t, err)
		if !h.Addr(FamilyOf(addr)).IsValid() {
			families = append(families, FamilyOf(addr))
		}
		h.Addrs = append(h.Addrs, addr)
		routed = append(routed, netip.PrefixFrom(addr, addr.BitLen()))
	}
	must.NoError(l.t, l.plug(h, families, routed))
	return h
}

// plug joins a host's eth0 to the router, which sends it the routed prefixes.
// A host without addresses takes those of its end of the link.
func (l *Lab) plug(h *Host, families []Family, routed []netip.Prefix) error {
	l.mu.Lock()
	l.uplinks++
	n := l.uplinks
	l.mu.Unlock()
	h.Uplink = fmt.Sprintf("link%d", n)
	if err := Veth(l.Router, h.Uplink, h, "eth0"); err != nil {
		return err
	}
	for _, addr := range h.Addrs {
		if err := h.AddAddr("eth0", netip.PrefixFrom(addr, addr.BitLen())); err != nil {
			return err
		}
	}
	for _, f := range families {
		gateway := pick(f, "172.18.%d.1/24", "fd00:18:%d::1/64", n)
		near := gateway.Addr().Next()
		if !h.Addr(f).IsValid() {
			h.Addrs = append(h.Addrs, near)
		}
		if err := l.Router.AddAddr(h.Uplink, gateway); err != nil {
			return err
		}
		if err := h.AddAddr("eth0", netip.PrefixFrom(near, gateway.Bits())); err != nil {
			return err
		}
		route := &netlink.Route{Gw: gateway.Addr().AsSlice(), Src: h.Addr(f).AsSlice()}
		if err := must.Poll(must.Patience(), func() error { return h.Do(func() error { return netlink.RouteAdd(route) }) }); err != nil {
			return fmt.Errorf("%s: add a default route: %w", h.Name, err)
		}
		for _, prefix := range routed {
			if FamilyOf(prefix.Addr()) != f {
				continue
			}
			if err := l.Router.AddRoute(prefix, near); err != nil {
				return err
			}
		}
	}
	return nil
}

// pick returns the nth prefix of a family's pattern.
func pick(f Family, v4, v6 string, n int) netip.Prefix {
	if f == IPv4 {
		return netip.MustParsePrefix(fmt.Sprintf(v4, n))
	}
	return netip.MustParsePrefix(fmt.Sprintf(v6, n))
}

// Veth joins two hosts with a veth pair, and returns once both ends carry packets.
func Veth(a Peer, aName string, b Peer, bName string) error {
	far, err := netns.GetFromPath(b.host().NetNS)
	if err != nil {
		return err
	}
	defer far.Close()
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = aName, bName, netlink.NsFd(far)
	if err := a.host().Do(func() error { return netlink.LinkAdd(veth) }); err != nil {
		return fmt.Errorf("%s: add veth %s: %w", a.host().Name, aName, err)
	}
	both := func(f func(netlink.Link) error) error {
		if err := a.host().Link(aName, f); err != nil {
			return err
		}
		return b.host().Link(bName, f)
	}
	if err := both(netlink.LinkSetUp); err != nil {
		return err
	}
	return must.Poll(must.Patience(), func() error {
		return both(func(link netlink.Link) error {
			if state := link.Attrs().OperState; state != netlink.OperUp {
				return fmt.Errorf("still %s", state)
			}
			return nil
		})
	})
}

// Link calls f inside the host, with one of its interfaces.
func (h *Host) Link(name string, f func(netlink.Link) error) error {
	err := h.Do(func() error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		return f(link)
	})
	if err != nil {
		return fmt.Errorf("%s: interface %s: %w", h.Name, name, err)
	}
	return nil
}

// AddAddr gives an interface an address. It leaves Addrs alone.
func (h *Host) AddAddr(name string, addr netip.Prefix) error {
	return h.Link(name, func(link netlink.Link) error {
		return netlink.AddrAdd(link, &netlink.Addr{IPNet: IPNet(addr), Flags: unix.IFA_F_NODAD})
	})
}

// AddRoute routes a prefix through a neighbour, in place of any route that it had.
func (h *Host) AddRoute(to netip.Prefix, via netip.Addr) error {
	err := h.Do(func() error { return netlink.RouteReplace(&netlink.Route{Dst: IPNet(to), Gw: via.AsSlice()}) })
	if err != nil {
		return fmt.Errorf("%s: route %s via %s: %w", h.Name, to, via, err)
	}
	return nil
}

// IPNet converts a prefix for the netlink package.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
