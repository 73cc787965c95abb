package wire

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
)

type checksummed interface {
	gopacket.SerializableLayer
	SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
}

func carry(src, dst netip.Addr, protocol layers.IPProtocol, header checksummed, data []byte) Packet {
	p := Packet{Src: src, Dst: dst, Protocol: protocol}
	if err := header.SetNetworkLayerForChecksum(p.header()); err != nil {
		panic(err)
	}
	p.Body = serialize(header, gopacket.Payload(data))
	return p
}

// UDP returns a datagram.
func UDP(src, dst netip.AddrPort, data string) Packet {
	header := &layers.UDP{SrcPort: layers.UDPPort(src.Port()), DstPort: layers.UDPPort(dst.Port())}
	return carry(src.Addr(), dst.Addr(), layers.IPProtocolUDP, header, []byte(data))
}

// TCP returns a segment with the flags whose initials are given, such as "SA".
func TCP(src, dst netip.AddrPort, flags string, seq, ack uint32, data string) Packet {
	has := func(flag string) bool { return strings.Contains(flags, flag) }
	header := &layers.TCP{
		SrcPort: layers.TCPPort(src.Port()), DstPort: layers.TCPPort(dst.Port()), Seq: seq, Ack: ack, Window: 65535,
		SYN: has("S"), ACK: has("A"), FIN: has("F"), RST: has("R"),
	}
	return carry(src.Addr(), dst.Addr(), layers.IPProtocolTCP, header, []byte(data))
}

// SCTP returns a packet of one chunk.
func SCTP(src, dst netip.AddrPort, tag uint32, chunk layers.SCTPChunkType, data string) Packet {
	header := &layers.SCTP{SrcPort: layers.SCTPPort(src.Port()), DstPort: layers.SCTPPort(dst.Port()), VerificationTag: tag}
	// As long as an INIT's fixed part, whose first field is the sender's tag.
	value := slices.Concat(binary.BigEndian.AppendUint32(nil, 1), make([]byte, 12), []byte(data))
	body := slices.Concat(binary.BigEndian.AppendUint16([]byte{byte(chunk), 0}, uint16(4+len(value))), value, make([]byte, -len(value)&3))
	return Packet{Src: src.Addr(), Dst: dst.Addr(), Protocol: layers.IPProtocolSCTP, Body: serialize(header, gopacket.Payload(body))}
}

// A Message is an ICMP message's type and code in each family.
type Message struct{ Type4, Code4, Type6, Code6 uint8 }

// The messages that both families have.
var (
	EchoRequest      = Message{Type4: 8, Type6: 128}
	EchoReply        = Message{Type4: 0, Type6: 129}
	PortUnreachable  = Message{Type4: 3, Code4: 3, Type6: 1, Code6: 4}
	TooBig           = Message{Type4: 3, Code4: 4, Type6: 2}
	TimeExceeded     = Message{Type4: 11, Type6: 3}
	ParameterProblem = Message{Type4: 12, Type6: 4}
)

// ICMP returns a message. word is the header's second half: an echo's
// identifier and sequence number, or the MTU of a "too big".
func ICMP(src, dst netip.Addr, m Message, word uint32, data []byte) Packet {
	if src.Is6() {
		header := &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(m.Type6, m.Code6)}
		return carry(src, dst, layers.IPProtocolICMPv6, header, append(binary.BigEndian.AppendUint32(nil, word), data...))
	}
	header := &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(m.Type4, m.Code4), Id: uint16(word >> 16), Seq: uint16(word)}
	return Packet{Src: src, Dst: dst, Protocol: layers.IPProtocolICMPv4, Body: serialize(header, gopacket.Payload(data))}
}
