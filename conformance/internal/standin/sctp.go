package standin

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"log"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// Where the kernel has SCTP sockets, they are used. Elsewhere client and
// server exchange INIT and INIT-ACK over raw sockets, which is the part of an
// association that policy, conntrack and NAT decide on.

const (
	chunkInit    = 1
	chunkInitAck = 2
)

// A handshake is an SCTP packet with one INIT or INIT-ACK chunk (RFC 9260).
type handshake struct {
	SourcePort, DestinationPort uint16
	VerificationTag             uint32
	Checksum                    [4]byte

	Chunk, Flags          uint8
	Length                uint16
	InitiateTag, Window   uint32
	OutStreams, InStreams uint16
	FirstSequence         uint32
}

func (h handshake) marshal() []byte {
	h.Length, h.Window, h.OutStreams, h.InStreams = 20, 1<<16, 1, 1
	packet, _ := binary.Append(nil, binary.BigEndian, h) // fails only on types without a fixed size
	binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, crc32.MakeTable(crc32.Castagnoli)))
	return packet
}

func parseHandshake(packet []byte) (h handshake, ok bool) {
	_, err := binary.Decode(packet, binary.BigEndian, &h)
	return h, err == nil
}

func rawNetwork(address netip.Addr) string {
	if address.Is4() {
		return "ip4:132"
	}
	return "ip6:132"
}

func lacksSCTP(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.ESOCKTNOSUPPORT)
}

func serveSCTP(port uint16) error {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
	if lacksSCTP(err) {
		return serveRawSCTP(port)
	} else if err != nil {
		return err
	}
	if err := errors.Join(unix.Bind(fd, &unix.SockaddrInet6{Port: int(port)}), unix.Listen(fd, 128)); err != nil {
		return err
	}
	go func() {
		for {
			if conn, _, err := unix.Accept(fd); err == nil {
				unix.Close(conn)
			} else if !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ECONNABORTED) {
				log.Fatal(err)
			}
		}
	}()
	return nil
}

// serveRawSCTP binds each local address, so that an answer comes from the one that was asked.
func serveRawSCTP(port uint16) error {
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return err
	}
	for _, address := range addresses {
		prefix, err := netip.ParsePrefix(address.String())
		if err != nil || !prefix.Addr().IsGlobalUnicast() {
			continue
		}
		conn, err := net.ListenPacket(rawNetwork(prefix.Addr()), prefix.Addr().String())
		if err != nil {
			return err
		}
		go replyToAll(conn, func(_ net.Addr, packet []byte) []byte {
			request, ok := parseHandshake(packet)
			if !ok || request.Chunk != chunkInit || request.DestinationPort != port {
				return nil
			}
			return handshake{
				SourcePort: port, DestinationPort: request.SourcePort, VerificationTag: request.InitiateTag,
				Chunk: chunkInitAck, InitiateTag: rand.Uint32() | 1,
			}.marshal()
		})
	}
	return nil
}

func dialSCTP(to netip.AddrPort, timeout time.Duration) error {
	fd, err := dialStream(unix.IPPROTO_SCTP, to, timeout)
	if lacksSCTP(err) {
		return dialRawSCTP(to, timeout)
	} else if err != nil {
		return err
	}
	return unix.Close(fd)
}

func dialRawSCTP(to netip.AddrPort, timeout time.Duration) error {
	conn, err := net.DialIP(rawNetwork(to.Addr()), nil, &net.IPAddr{IP: to.Addr().AsSlice()})
	if err != nil {
		return err
	}
	defer conn.Close()
	request := handshake{
		SourcePort: 1<<15 + rand.N[uint16](1<<15), DestinationPort: to.Port(),
		Chunk: chunkInit, InitiateTag: rand.Uint32() | 1,
	}
	if _, err := conn.Write(request.marshal()); err != nil {
		return err
	}
	deadline := time.Now().Add(timeout)
	packet := make([]byte, 2048)
	for {
		if err := awaitPacket(conn, deadline); err != nil {
			return err
		}
		n, _, err := conn.ReadFrom(packet)
		if err != nil {
			return err
		}
		answer, ok := parseHandshake(packet[:n])
		if ok && answer.Chunk == chunkInitAck && answer.VerificationTag == request.InitiateTag &&
			answer.SourcePort == request.DestinationPort && answer.DestinationPort == request.SourcePort {
			return nil
		}
	}
}
