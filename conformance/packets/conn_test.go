package packets

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

var protocols = []string{"tcp", "udp"}

// A conn is both ends of a TCP or UDP connection, so that either can speak first.
type conn struct{ client, server net.Conn }

func (c conn) String() string {
	return fmt.Sprintf("%s %s -> %s", c.client.LocalAddr().Network(), c.client.LocalAddr(), c.client.RemoteAddr())
}

type conns []conn

// hold opens a connection over each protocol and family to a host's heldPort.
func (s *site) hold(from, to *lab.Host) (held conns) {
	s.t.Helper()
	for _, addr := range to.Addrs {
		for _, protocol := range protocols {
			held = append(held, s.connect(protocol, from, to, netip.AddrPortFrom(addr, heldPort)))
		}
	}
	return held
}

// connect dials an address that leads to a host's heldPort, and hears from both ends.
func (s *site) connect(protocol string, from, to *lab.Host, via netip.AddrPort) conn {
	s.t.Helper()
	open := s.connectUDP
	if protocol == "tcp" {
		open = s.connectTCP
	}
	c, err := open(from, to, via)
	if err == nil {
		s.t.Cleanup(c.close)
		err = c.exchange()
	}
	if err != nil {
		s.t.Fatalf("connect over %s from %s to %s at %s: %v", protocol, from.Name, to.Name, via, err)
	}
	return c
}

func (s *site) connectTCP(from, to *lab.Host, via netip.AddrPort) (c conn, err error) {
	listener := s.listener(to)
	c.client, err = dial(from, "tcp", nil, via)
	if err != nil {
		return c, err
	}
	if err := listener.SetDeadline(time.Now().Add(must.Patience())); err != nil {
		return c, err
	}
	c.server, err = listener.Accept()
	return c, err
}

// listener returns the host's TCP listener on heldPort, which stays open as a server's would.
func (s *site) listener(on *lab.Host) *net.TCPListener {
	s.t.Helper()
	if s.listeners[on] == nil {
		must.NoError(s.t, on.Do(func() (err error) {
			s.listeners[on], err = listenOnHeldPort()
			return err
		}))
		s.t.Cleanup(func() { s.listeners[on].Close() })
	}
	return s.listeners[on]
}

// listenOnHeldPort listens in both families. Its connections send no keep-alives.
func listenOnHeldPort() (*net.TCPListener, error) {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp", fmt.Sprintf("[::]:%d", heldPort))
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

func (s *site) connectUDP(from, to *lab.Host, via netip.AddrPort) (c conn, err error) {
	local := net.UDPAddrFromAddrPort(netip.AddrPortFrom(to.Addr(lab.FamilyOf(via.Addr())), heldPort))
	var listener net.PacketConn
	err = to.Do(func() (err error) {
		listener, err = (&net.ListenConfig{Control: reuseAddr}).ListenPacket(context.Background(), "udp", local.String())
		return err
	})
	if err != nil {
		return c, err
	}
	defer listener.Close()
	c.client, err = dial(from, "udp", nil, via)
	if err != nil {
		return c, err
	}
	if _, err := c.client.Write([]byte("hello")); err != nil {
		return c, err
	}
	if err := listener.SetDeadline(time.Now().Add(must.Patience())); err != nil {
		return c, err
	}
	_, caller, err := listener.ReadFrom(make([]byte, 16))
	if err != nil {
		return c, err
	}
	c.server, err = dial(to, "udp", local, caller.(*net.UDPAddr).AddrPort())
	return c, err
}

// dial opens a socket that sends nothing unasked. local may be nil.
func dial(from *lab.Host, protocol string, local net.Addr, to netip.AddrPort) (c net.Conn, err error) {
	dialer := net.Dialer{Timeout: must.Patience(), KeepAlive: -1}
	if local != nil {
		dialer.LocalAddr, dialer.Control = local, reuseAddr
	}
	err = from.Do(func() (err error) {
		c, err = dialer.Dial(protocol, to.String())
		return err
	})
	return c, err
}

func reuseAddr(_, _ string, c syscall.RawConn) error {
	var err error
	return errors.Join(c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) }), err)
}

func (c conn) close() {
	c.client.Close()
	c.server.Close()
}

// exchange lets the server speak first: a client's datagram would open a lost flow anew.
func (c conn) exchange() error {
	if err := lab.Say(c.server, c.client, must.Patience()); err != nil {
		return fmt.Errorf("%s: from the server: %w", c, err)
	}
	if err := lab.Say(c.client, c.server, must.Patience()); err != nil {
		return fmt.Errorf("%s: from the client: %w", c, err)
	}
	return nil
}

// expectAlive checks that every connection carries data both ways.
func (cs conns) expectAlive(t *testing.T) {
	t.Helper()
	if err := each(cs, conn.exchange); err != nil {
		t.Errorf("allowed connections died:\n%v", err)
	}
}

// expectCut checks that no connection carries data either way, whichever end
// sends the first packet after the change.
func (cs conns) expectCut(t *testing.T, serverFirst bool) {
	t.Helper()
	err := each(cs, func(c conn) error {
		a, b := c.client, c.server
		if serverFirst {
			a, b = b, a
		}
		for range 2 {
			if err := lab.Say(a, b, lab.Silence()); err == nil {
				return fmt.Errorf("%s: a message from %s arrived", c, a.LocalAddr())
			} else if !errors.Is(err, os.ErrDeadlineExceeded) {
				return fmt.Errorf("%s: want silence: %w", c, err)
			}
			a, b = b, a
		}
		return nil
	})
	if err != nil {
		t.Errorf("forbidden connections live on:\n%v", err)
	}
}

// each calls f for all items at once.
func each[T any](items []T, f func(T) error) error {
	errs := make([]error, len(items))
	var wg sync.WaitGroup
	for i, item := range items {
		wg.Go(func() { errs[i] = f(item) })
	}
	wg.Wait()
	return errors.Join(errs...)
}
