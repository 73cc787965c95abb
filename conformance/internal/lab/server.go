package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// Port is a protocol and, except for Ping, a port number.
type Port struct {
	Protocol string
	Number   uint16
}

// TCP returns a TCP port.
func TCP(n uint16) Port { return Port{"tcp", n} }

// UDP returns a UDP port.
func UDP(n uint16) Port { return Port{"udp", n} }

// SCTP returns an SCTP port.
func SCTP(n uint16) Port { return Port{"sctp", n} }

// Ping stands for an ICMP or ICMPv6 echo.
var Ping = Port{Protocol: "icmp"}

// String gives the form that latchctl takes: 80/tcp.
func (p Port) String() string {
	if p == Ping {
		return p.Protocol
	}
	return fmt.Sprintf("%d/%s", p.Number, p.Protocol)
}

// Server echoes TCP and UDP, or answers an SCTP INIT, on every address of a host.
type Server struct {
	host *Host
	port Port

	mu      sync.Mutex
	sockets []io.Closer
	sources []netip.AddrPort
}

// Serve returns the host's server on a port, which it starts if there is none.
func Serve(t T, on Peer, port Port) *Server {
	t.Helper()
	s, err := on.host().Listen(port)
	must.NoError(t, err)
	return s
}

// Listen is Serve with an error.
func (h *Host) Listen(port Port) (*Server, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.servers[port]; s != nil {
		return s, nil
	}
	s := &Server{host: h, port: port}
	h.sockets = append(h.sockets, s)
	if err := h.Do(func() error { return errors.Join(s.listen(IPv4), s.listen(IPv6)) }); err != nil {
		return nil, fmt.Errorf("%s: serve %s: %w", h.Name, port, err)
	}
	h.servers[port] = s
	return s, nil
}

// Sources returns the source of each connection, datagram or INIT so far. Each
// is recorded before it is echoed.
func (s *Server) Sources() []netip.AddrPort {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.sources)
}

// Close ends the server and its connections.
func (s *Server) Close() error {
	s.host.mu.Lock()
	if s.host.servers[s.port] == s {
		delete(s.host.servers, s.port)
	}
	s.host.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, socket := range s.sockets {
		socket.Close()
	}
	s.sockets = nil
	return nil
}

func (s *Server) record(from netip.AddrPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sources = append(s.sources, netip.AddrPortFrom(from.Addr().Unmap(), from.Port()))
}

func (s *Server) own(socket io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sockets = append(s.sockets, socket)
}

func (s *Server) listen(f Family) error {
	switch s.port.Protocol {
	case "tcp":
		return s.listenTCP(f)
	case "udp":
		return s.listenUDP(f)
	case "sctp":
		return s.listenSCTP(f)
	}
	return nil // The kernel answers pings.
}

func (s *Server) listenTCP(f Family) error {
	listener, err := ListenTCP(network("tcp", f), s.port.Number)
	if err != nil {
		return err
	}
	s.own(listener)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			s.own(conn)
			s.record(conn.RemoteAddr().(*net.TCPAddr).AddrPort())
			go func() {
				defer conn.Close()
				// The wrappers keep Copy from splicing, which costs two descriptors more.
				_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
			}()
		}
	}()
	return nil
}

func (s *Server) listenUDP(f Family) error {
	socket, err := listenPacket(f, network("udp", f), fmt.Sprintf(":%d", s.port.Number))
	if err != nil {
		return err
	}
	s.own(socket)
	go func() {
		conn, data, info := socket.(*net.UDPConn), make([]byte, 1<<16), make([]byte, 128)
		for {
			n, infoLen, _, from, err := conn.ReadMsgUDPAddrPort(data, info)
			if err != nil {
				return
			}
			s.record(from)
			_, _, _ = conn.WriteMsgUDPAddrPort(data[:n], info[:infoLen], from)
		}
	}()
	return nil
}

func network(protocol string, f Family) string { return fmt.Sprintf("%s%d", protocol, int(f)) }

// listenPacket opens a socket that reports where each packet was sent. Handing
// that back with the answer makes it come from the address that was asked.
func listenPacket(f Family, network, address string) (net.PacketConn, error) {
	level, option := unix.IPPROTO_IP, unix.IP_PKTINFO
	if f == IPv6 {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO
	}
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		if err := c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, 1) }); err != nil {
			return err
		}
		return err
	}}
	return config.ListenPacket(context.Background(), network, address)
}
