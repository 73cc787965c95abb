package dnsnames

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// segment is a UDP datagram, or its first fragment, or a TCP segment.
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

// parseFrame reads a frame that the kernel has already found well formed.
func parseFrame(frame []byte) (s segment, ok bool) {
	if len(frame) < ethernetHeader+20 {
		return s, false
	}
	var from, to netip.Addr
	var start, end int
	ip := frame[ethernetHeader:]
	switch {
	case binary.BigEndian.Uint16(frame[12:]) == unix.ETH_P_IP:
		from, to = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
		s.protocol, start, end = ip[9], int(ip[0]&15)*4, int(binary.BigEndian.Uint16(ip[2:]))
	case binary.BigEndian.Uint16(frame[12:]) == unix.ETH_P_IPV6 && len(ip) >= 40:
		from, to = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
		s.protocol, start, end = ip[6], 40, 40+int(binary.BigEndian.Uint16(ip[4:]))
		for s.protocol != unix.IPPROTO_TCP && s.protocol != unix.IPPROTO_UDP && start+8 <= len(ip) {
			length := 8 + 8*int(ip[start+1])
			if s.protocol == unix.IPPROTO_FRAGMENT {
				length = 8
			}
			s.protocol, start = ip[start], start+length
		}
	default:
		return s, false
	}
	transport := ip[min(start, end, len(ip)):min(end, len(ip))]
	switch {
	case s.protocol == unix.IPPROTO_UDP && len(transport) >= 8:
		s.payload = transport[8:]
	case s.protocol == unix.IPPROTO_TCP && len(transport) >= 20:
		s.payload = transport[min(int(transport[12]>>4)*4, len(transport)):]
		s.seq = binary.BigEndian.Uint32(transport[4:])
		s.syn, s.end = transport[13]&tcpSYN != 0, transport[13]&(tcpFIN|tcpRST) != 0
	default:
		return s, false
	}
	s.from = netip.AddrPortFrom(from, binary.BigEndian.Uint16(transport))
	s.to = netip.AddrPortFrom(to, binary.BigEndian.Uint16(transport[2:]))
	return s, true
}
