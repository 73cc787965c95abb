package fqdn

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// packet is an IP packet or one of its fragments.
type packet struct {
	from, to netip.Addr
	protocol uint8
	payload  []byte

	id, offset uint32
	more       bool // fragments follow
}

// segment is a UDP datagram or a TCP segment, or the start of one.
type segment struct {
	protocol uint8
	from, to netip.AddrPort
	payload  []byte
	seq      uint32
	syn, end bool
}

const (
	ethernetHeader         = 14
	tcpFIN, tcpSYN, tcpRST = 1, 2, 4
)

var be = binary.BigEndian

// parseFrame reads an Ethernet frame. The kernel has already found it well formed.
func parseFrame(frame []byte) (p packet, ok bool) {
	if len(frame) < ethernetHeader+20 {
		return p, false
	}
	var start, end int
	switch ethertype, ip := be.Uint16(frame[12:]), frame[ethernetHeader:]; {
	case ethertype == unix.ETH_P_IP:
		p.from, p.to = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
		p.protocol, start, end = ip[9], int(ip[0]&15)*4, int(be.Uint16(ip[2:]))
		p.id, p.offset, p.more = uint32(be.Uint16(ip[4:])), uint32(be.Uint16(ip[6:])&0x1fff)*8, ip[6]&0x20 != 0
	case ethertype == unix.ETH_P_IPV6 && len(ip) >= 40:
		p.from, p.to = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
		p.protocol, start, end = ip[6], 40, 40+int(be.Uint16(ip[4:]))
		for isOptions(p.protocol) && start+8 <= len(ip) {
			p.protocol, start = ip[start], start+8+8*int(ip[start+1])
		}
		if p.protocol == unix.IPPROTO_FRAGMENT && start+8 <= len(ip) {
			header := ip[start:]
			p.id, p.offset, p.more = be.Uint32(header[4:]), uint32(be.Uint16(header[2:])&^7), header[3]&1 != 0
			p.protocol, start = header[0], start+8
		}
	default:
		return p, false
	}
	end = min(ethernetHeader+end, len(frame))
	p.payload = frame[min(ethernetHeader+start, end):end]
	return p, true
}

func isOptions(header uint8) bool {
	return header == unix.IPPROTO_HOPOPTS || header == unix.IPPROTO_ROUTING || header == unix.IPPROTO_DSTOPTS
}

func parseSegment(p packet) (s segment, ok bool) {
	switch header := p.payload; {
	case p.protocol == unix.IPPROTO_UDP && len(header) >= 8:
		s.payload = header[8:]
	case p.protocol == unix.IPPROTO_TCP && len(header) >= 20:
		s.payload = header[min(int(header[12]>>4)*4, len(header)):]
		s.seq = be.Uint32(header[4:])
		s.syn, s.end = header[13]&tcpSYN != 0, header[13]&(tcpFIN|tcpRST) != 0 && !p.more
	default:
		return s, false
	}
	s.protocol = p.protocol
	s.from = netip.AddrPortFrom(p.from, be.Uint16(p.payload))
	s.to = netip.AddrPortFrom(p.to, be.Uint16(p.payload[2:]))
	return s, true
}
