package datapath

import (
	"encoding/binary"
	"math"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket/layers"
)

// The model reads a packet as docs/dev/datapath.md says that the programs do.

type shape int

const (
	malformed shape = iota
	arp
	plain
	laterFragment
	icmpError
	neighbour
	routerOnly
)

type reading struct {
	shape            shape
	src, dst         netip.Addr
	protocol         layers.IPProtocol
	srcPort, dstPort uint16
	hasPorts, opens  bool
}

// datagram is what an IP header and its extensions say.
type datagram struct {
	reading
	body     []byte // to the end of the frame
	claimed  int    // how much of that the header owns up to
	huge     bool   // the length is zero, so it is the frame's
	fragment bool
	hops     byte
}

var be = binary.BigEndian

func read(etherType layers.EthernetType, packet []byte) reading {
	var d datagram
	switch etherType {
	case layers.EthernetTypeARP:
		return reading{shape: arp}
	case layers.EthernetTypeIPv4:
		d = readIPv4(packet)
	case layers.EthernetTypeIPv6:
		d = readIPv6(packet)
	}
	if d.huge && !d.fragment {
		d.claimed = math.MaxInt
	}
	if d.claimed < 0 {
		return reading{}
	}
	if d.shape != plain {
		return d.reading
	}
	return d.transport()
}

func readIPv4(b []byte) (d datagram) {
	if len(b) < 20 || b[0]>>4 != 4 || b[0]&15 < 5 {
		return d
	}
	header, offset, more := int(b[0]&15)*4, be.Uint16(b[6:])&0x1fff*8, b[6]&0x20 != 0
	d.reading = reading{shape: plain, src: netip.AddrFrom4([4]byte(b[12:])), dst: netip.AddrFrom4([4]byte(b[16:])), protocol: layers.IPProtocol(b[9])}
	d.body, d.claimed, d.fragment = b[min(header, len(b)):], int(be.Uint16(b[2:]))-header, more || offset > 0
	d.huge = be.Uint16(b[2:]) == 0
	if offset == 8 && d.protocol == layers.IPProtocolTCP {
		d.shape = malformed
	} else if offset > 0 {
		d.shape = laterFragment
	}
	return d
}

func readIPv6(b []byte) (d datagram) {
	if len(b) < 40 || b[0]>>4 != 6 {
		return d
	}
	d.reading = reading{shape: plain, src: netip.AddrFrom16([16]byte(b[8:])), dst: netip.AddrFrom16([16]byte(b[24:])), protocol: layers.IPProtocol(b[6])}
	d.body, d.claimed, d.hops = b[40:], int(be.Uint16(b[4:])), b[7]
	d.huge = d.claimed == 0
	if d.src.Is4In6() || d.dst.Is4In6() {
		return datagram{}
	}
	extensions := []layers.IPProtocol{layers.IPProtocolIPv6HopByHop, layers.IPProtocolIPv6Routing, layers.IPProtocolIPv6Destination, layers.IPProtocolIPv6Fragment}
	for seen := 0; d.shape == plain && slices.Contains(extensions, d.protocol); seen++ {
		fragmenting := d.protocol == layers.IPProtocolIPv6Fragment
		if seen == 8 || len(d.body) < 8 || fragmenting && d.fragment {
			return datagram{}
		}
		length := 8 + 8*int(d.body[1])
		if fragmenting {
			length, d.fragment = 8, true
			if be.Uint16(d.body[2:])>>3 > 0 {
				d.shape = laterFragment
			}
		}
		d.protocol, d.body, d.claimed = layers.IPProtocol(d.body[0]), d.body[min(length, len(d.body)):], d.claimed-length
	}
	return d
}

func (d datagram) transport() reading {
	icmp := layers.IPProtocolICMPv6
	if d.src.Is4() {
		icmp = layers.IPProtocolICMPv4
	}
	header := map[layers.IPProtocol]int{layers.IPProtocolTCP: 20, layers.IPProtocolSCTP: 16, layers.IPProtocolUDP: 8, icmp: 8}[d.protocol]
	r := d.reading
	switch {
	case header == 0:
		r.opens = true
	case min(len(d.body), d.claimed) < header:
		return reading{}
	case d.protocol == icmp:
		return d.icmp()
	default:
		r.hasPorts, r.srcPort, r.dstPort = true, be.Uint16(d.body), be.Uint16(d.body[2:])
		const finSynRstAck = 0x17
		r.opens = d.protocol == layers.IPProtocolUDP ||
			d.protocol == layers.IPProtocolTCP && d.body[13]&finSynRstAck == syn ||
			d.protocol == layers.IPProtocolSCTP && layers.SCTPChunkType(d.body[12]) == layers.SCTPChunkTypeInit
	}
	return r
}

func (d datagram) icmp() reading {
	r, v4, id := d.reading, d.src.Is4(), be.Uint16(d.body[4:])
	is := func(types ...byte) bool { return slices.Contains(types, d.body[0]) }
	switch {
	case v4 && is(8), !v4 && is(128):
		r.srcPort, r.opens = id, true
	case v4 && is(0), !v4 && is(129):
		r.dstPort = id
	case v4 && is(3, 4, 5, 11, 12), !v4 && d.body[0] < 128:
		r.shape = icmpError
	case v4 || d.fragment:
	case d.hops == 255 && is(134, 137):
		r.shape = routerOnly
	case d.hops == 255 && is(133, 135, 136), d.hops == 1 && d.dst.IsMulticast() && is(130, 131, 132, 143):
		r.shape = neighbour
	}
	return r
}
