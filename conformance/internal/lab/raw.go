package lab

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// SCTP is spoken over raw sockets, since many kernels are built without it.
const (
	sctpInit    = 1
	sctpInitAck = 2
	sctpLen     = 32 // the common header and the fixed part of either chunk
)

var be = binary.BigEndian

// number returns the IP protocol number of a port's packets.
func (p Port) number(f Family) int {
	switch {
	case p.Protocol == "tcp":
		return unix.IPPROTO_TCP
	case p.Protocol == "udp":
		return unix.IPPROTO_UDP
	case p.Protocol == "sctp":
		return unix.IPPROTO_SCTP
	case f == IPv4:
		return unix.IPPROTO_ICMP
	}
	return unix.IPPROTO_ICMPV6
}

func (p Port) rawNetwork(f Family) string { return fmt.Sprintf("%s:%d", network("ip", f), p.number(f)) }

// sctpPacket returns an INIT or an INIT ACK.
func sctpPacket(chunk byte, from, to uint16, peerTag uint32) []byte {
	b := make([]byte, sctpLen)
	be.PutUint16(b[0:], from)
	be.PutUint16(b[2:], to)
	be.PutUint32(b[4:], peerTag)
	b[12] = chunk
	be.PutUint16(b[14:], sctpLen-12)
	be.PutUint32(b[16:], 1<<16|uint32(from)) // our tag
	be.PutUint32(b[20:], 1<<16)              // window
	be.PutUint16(b[24:], 1)                  // streams out
	be.PutUint16(b[26:], 1)                  // streams in
	binary.LittleEndian.PutUint32(b[8:], crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
	return b
}

func isSCTP(b []byte, chunk byte, to uint16) bool {
	return len(b) >= sctpLen && b[12] == chunk && be.Uint16(b[2:]) == to
}

func (s *Server) listenSCTP(f Family) error {
	socket, err := listenPacket(f, s.port.rawNetwork(f), "")
	if err != nil {
		return err
	}
	s.own(socket)
	go func() {
		conn, data, info := socket.(*net.IPConn), make([]byte, 1500), make([]byte, 128)
		for {
			n, infoLen, _, from, err := conn.ReadMsgIP(data, info)
			if err != nil {
				return
			}
			if b := payload(f, data[:n]); isSCTP(b, sctpInit, s.port.Number) {
				addr, _ := netip.AddrFromSlice(from.IP)
				s.record(netip.AddrPortFrom(addr, be.Uint16(b)))
				ack := sctpPacket(sctpInitAck, s.port.Number, be.Uint16(b), be.Uint32(b[16:]))
				_, _, _ = conn.WriteMsgIP(ack, info[:infoLen], from)
			}
		}
	}()
	return nil
}

// payload skips the IP header, which raw sockets deliver for IPv4 only.
func payload(f Family, packet []byte) []byte {
	if f == IPv4 {
		return packet[4*(packet[0]&0xf):]
	}
	return packet
}

// echoTypes returns the ICMP types of an echo request and its reply.
func echoTypes(f Family) (request, reply byte) {
	if f == IPv4 {
		return 8, 0
	}
	return 128, 129
}

// echoRequest returns a ping. The kernel rewrites the checksum for IPv6.
func echoRequest(f Family, id uint16) []byte {
	b := make([]byte, 8)
	b[0], _ = echoTypes(f)
	be.PutUint16(b[4:], id)
	sum := uint32(b[0])<<8 + uint32(id)
	be.PutUint16(b[2:], ^uint16(sum+sum>>16))
	return b
}

func isEcho(b []byte, kind byte, id uint16) bool {
	return len(b) >= 8 && b[0] == kind && be.Uint16(b[4:]) == id
}

// Witness sees the packets of one protocol that reach a host's own stack,
// whether or not anything answers them. The kernel queues them as they
// arrive, so what it saw does not depend on scheduling.
type Witness struct {
	fd     int
	family Family
	port   Port
	seen   map[uint16]bool
}

// Witness starts watching for packets of a port's protocol, to any port number.
func (h *Host) Witness(f Family, port Port) (*Witness, error) {
	w := &Witness{family: f, port: port, seen: map[uint16]bool{}}
	domain := unix.AF_INET
	if f == IPv6 {
		domain = unix.AF_INET6
	}
	err := h.Do(func() (err error) {
		w.fd, err = unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, port.number(f))
		if err != nil {
			return err
		}
		return unix.SetsockoptInt(w.fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20)
	})
	if err != nil {
		return nil, fmt.Errorf("%s: watch %s: %w", h.Name, port.Protocol, err)
	}
	return w, nil
}

// Saw reports whether a packet has come from a source port, or a ping with that identifier.
func (w *Witness) Saw(sourcePort uint16) bool {
	request, _ := echoTypes(w.family)
	buffer := make([]byte, 128)
	for {
		n, err := unix.Read(w.fd, buffer)
		if err != nil {
			return w.seen[sourcePort]
		}
		switch b := payload(w.family, buffer[:n]); {
		case len(b) < 8:
		case w.port != Ping:
			w.seen[be.Uint16(b)] = true
		case b[0] == request:
			w.seen[be.Uint16(b[4:])] = true
		}
	}
}

// Close ends the watch.
func (w *Witness) Close() error { return unix.Close(w.fd) }
