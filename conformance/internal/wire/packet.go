// Package wire builds IP packets that ordinary sockets will not send, and sends
// and watches them on an interface of a lab.
package wire

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
)

// A Packet is an IP packet of either family.
type Packet struct {
	Src, Dst netip.Addr
	Protocol layers.IPProtocol
	// Body is all that follows the IP header.
	Body []byte
	// Options are IPv4's.
	Options []layers.IPv4Option
	// HopLimit is 64 if left zero.
	HopLimit uint8

	// IPv4's fragment fields. IPv6 has them in Body.
	id, offset uint16
	more       bool
}

// Bytes returns the packet as it is on the wire.
func (p Packet) Bytes() []byte { return serialize(p.header(), gopacket.Payload(p.Body)) }

// EtherType returns the type of the frame that carries the packet.
func (p Packet) EtherType() uint16 {
	if p.Src.Is4() {
		return uint16(layers.EthernetTypeIPv4)
	}
	return uint16(layers.EthernetTypeIPv6)
}

type ipLayer interface {
	gopacket.NetworkLayer
	gopacket.SerializableLayer
}

func (p Packet) header() ipLayer {
	hops := p.HopLimit
	if hops == 0 {
		hops = 64
	}
	if p.Src.Is6() {
		return &layers.IPv6{Version: 6, HopLimit: hops, NextHeader: p.Protocol, SrcIP: p.Src.AsSlice(), DstIP: p.Dst.AsSlice()}
	}
	header := &layers.IPv4{
		Version: 4, TTL: hops, Protocol: p.Protocol, SrcIP: p.Src.AsSlice(), DstIP: p.Dst.AsSlice(),
		Options: p.Options, Id: p.id, FragOffset: p.offset / 8,
	}
	if p.more {
		header.Flags = layers.IPv4MoreFragments
	}
	return header
}

// Behind returns the packet with an IPv6 extension header in front of its body.
// content is what follows the header's first two bytes; it is padded with zeros.
func (p Packet) Behind(kind layers.IPProtocol, content ...byte) Packet {
	header := append([]byte{byte(p.Protocol), 0}, content...)
	header = append(header, make([]byte, -len(header)&7)...)
	if kind == layers.IPProtocolAH {
		header[1] = byte(len(header)/4 - 2)
	} else {
		header[1] = byte(len(header)/8 - 1)
	}
	p.Protocol, p.Body = kind, append(header, p.Body...)
	return p
}

// Fragments cuts the packet's body into pieces of size bytes, a multiple of 8.
func (p Packet) Fragments(id uint16, size int) (pieces []Packet) {
	for offset := 0; offset < len(p.Body); offset += size {
		pieces = append(pieces, p.Fragment(id, offset, min(offset+size, len(p.Body))))
	}
	return pieces
}

// Fragment returns the piece of the packet that holds Body[from:to].
func (p Packet) Fragment(id uint16, from, to int) Packet {
	more := to < len(p.Body)
	p.Body = slices.Clone(p.Body[from:to])
	if p.Src.Is4() {
		p.id, p.offset, p.more = id, uint16(from), more
		return p
	}
	offset := uint16(from)
	if more {
		offset |= 1
	}
	return p.Behind(layers.IPProtocolIPv6Fragment, binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint16(nil, offset), uint32(id))...)
}

// serialize panics if it fails, since only a mistake in a test can cause that.
func serialize(parts ...gopacket.SerializableLayer) []byte {
	buffer := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, parts...); err != nil {
		panic(err)
	}
	return buffer.Bytes()
}
