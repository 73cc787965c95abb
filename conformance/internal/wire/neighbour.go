package wire

import (
	"net"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket/layers"
)

// ARP returns the payload of a request or reply, which says that sender is at mac.
func ARP(operation uint16, mac net.HardwareAddr, sender, target netip.Addr) []byte {
	return serialize(&layers.ARP{
		AddrType: layers.LinkTypeEthernet, Protocol: layers.EthernetTypeIPv4, Operation: operation,
		SourceHwAddress: mac, SourceProtAddress: sender.AsSlice(),
		DstHwAddress: make([]byte, len(mac)), DstProtAddress: target.AsSlice(),
	})
}

// Solicitation returns a neighbour solicitation, which says that src is at mac. An address probe has no mac.
func Solicitation(src, dst, target netip.Addr, mac net.HardwareAddr) Packet {
	return discovery(src, dst, layers.ICMPv6TypeNeighborSolicitation, 0, target, layers.ICMPv6OptSourceAddress, mac)
}

// Advertisement returns a neighbour advertisement, which says that target is at mac, whatever the receiver has cached.
func Advertisement(src, dst, target netip.Addr, mac net.HardwareAddr) Packet {
	const override = 1 << 29
	return discovery(src, dst, layers.ICMPv6TypeNeighborAdvertisement, override, target, layers.ICMPv6OptTargetAddress, mac)
}

func discovery(src, dst netip.Addr, kind uint8, flags uint32, target netip.Addr, option layers.ICMPv6Opt, mac net.HardwareAddr) Packet {
	body := target.AsSlice()
	if mac != nil {
		body = slices.Concat(body, []byte{byte(option), 1}, mac)
	}
	p := ICMP(src, dst, Message{Type6: kind}, flags, body)
	p.HopLimit = 255
	return p
}
