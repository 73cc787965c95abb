package reject

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/node/datapath"
)

const (
	flagRST, flagACK = 0x04, 0x10
	hopLimit         = 64
)

// packet is an IP packet, with its header.
type packet struct {
	from, to netip.Addr
	data     []byte
}

// refusals returns the packets that answer a dropped one. They have the addresses
// that the pod sees, and the node's conntrack translates them as it would the pod's own.
func refusals(e datapath.Event) []packet {
	sender, receiver, p := e.Tuple.Remote, e.Tuple.Local, e.Packet
	if p.FromPod {
		sender, receiver = receiver, sender
	}
	switch {
	case e.Tuple.Protocol != unix.IPPROTO_TCP:
		return []packet{prohibited(sender, receiver, e.Tuple.Protocol)}
	case p.Flags&flagRST != 0:
		return nil
	case p.IsSYN():
		return []packet{reset(receiver, sender, 0, p.Seq+1, flagRST|flagACK)}
	case p.Flags&flagACK == 0:
		return nil
	case e.Outcome == datapath.Cut: // the other end may be only waiting
		return []packet{reset(receiver, sender, p.Ack, 0, flagRST), reset(sender, receiver, p.Seq, 0, flagRST)}
	}
	return []packet{reset(receiver, sender, p.Ack, 0, flagRST)}
}

func ports(from, to netip.AddrPort) []byte {
	return binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, from.Port()), to.Port())
}

func reset(from, to netip.AddrPort, seq, ack uint32, flags byte) packet {
	const headerWords, checksumAt = 5, 16
	segment := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(ports(from, to), seq), ack)
	segment = append(segment, headerWords<<4, flags, 0, 0, 0, 0, 0, 0)
	return newPacket(from.Addr(), to.Addr(), unix.IPPROTO_TCP, segment, checksumAt)
}

// prohibited quotes as much of the packet as identifies its socket.
func prohibited(sender, receiver netip.AddrPort, protocol uint8) packet {
	const checksumAt = 2
	icmp, echoRequest, message := uint8(unix.IPPROTO_ICMP), byte(8), []byte{3, 13, 0, 0, 0, 0, 0, 0}
	if sender.Addr().Is6() {
		icmp, echoRequest, message[0], message[1] = unix.IPPROTO_ICMPV6, 128, 1, 1
	}
	quoted := append(ports(sender, receiver), 0, 8, 0, 0) // as UDP has it
	if protocol == icmp {
		quoted = append(binary.BigEndian.AppendUint16([]byte{echoRequest, 0, 0, 0}, sender.Port()), 0, 0)
	}
	message = append(append(message, header(sender.Addr(), receiver.Addr(), protocol, len(quoted))...), quoted...)
	return newPacket(receiver.Addr(), sender.Addr(), icmp, message, checksumAt)
}

func newPacket(from, to netip.Addr, protocol uint8, payload []byte, checksumAt int) packet {
	var pseudoHeader []byte
	if protocol != unix.IPPROTO_ICMP {
		pseudoHeader = append(append(from.AsSlice(), to.AsSlice()...), 0, protocol, 0, byte(len(payload)))
	}
	binary.BigEndian.PutUint16(payload[checksumAt:], checksum(append(pseudoHeader, payload...)))
	return packet{from, to, append(header(from, to, protocol, len(payload)), payload...)}
}

// header is for a payload of under 200 bytes.
func header(from, to netip.Addr, protocol uint8, length int) []byte {
	addrs := append(from.AsSlice(), to.AsSlice()...)
	if from.Is6() {
		return append([]byte{0x60, 0, 0, 0, 0, byte(length), protocol, hopLimit}, addrs...)
	}
	h := append([]byte{0x45, 0, 0, byte(20 + length), 0, 0, 0, 0, hopLimit, protocol, 0, 0}, addrs...)
	binary.BigEndian.PutUint16(h[10:], checksum(h))
	return h
}

// checksum takes an even number of bytes.
func checksum(data []byte) uint16 {
	var sum uint32
	for ; len(data) > 0; data = data[2:] {
		sum += uint32(binary.BigEndian.Uint16(data))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}
