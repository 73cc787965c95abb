package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// A Pair is both ends of a TCP or UDP connection, so that either can speak first.
type Pair struct{ Client, Server net.Conn }

func (c Pair) String() string {
	return fmt.Sprintf("%s %s -> %s", c.Client.LocalAddr().Network(), c.Client.LocalAddr(), c.Client.RemoteAddr())
}

// Pairs are connections that are checked together.
type Pairs []Pair

// Connect dials an address that leads to a host's port, and hears from both ends.
// No Server may be on that port.
func Connect(t T, from, to Peer, port Port, via netip.AddrPort) Pair {
	t.Helper()
	connect := connectUDP
	if port.Protocol == "tcp" {
		connect = connectTCP
	}
	c, err := connect(from.host(), to.host(), port.Number, via)
	if err == nil {
		t.Cleanup(c.Close)
		err = c.Exchange()
	}
	if err != nil {
		t.Fatalf("connect from %s to %s on %s at %s: %v", from.host().Name, to.host().Name, port, via, err)
	}
	return c
}

// ConnectAll opens a TCP and a UDP connection by way of each address.
func ConnectAll(t T, from, to Peer, port uint16, via ...netip.AddrPort) (pairs Pairs) {
	t.Helper()
	for _, addr := range via {
		pairs = append(pairs, Connect(t, from, to, TCP(port), addr), Connect(t, from, to, UDP(port), addr))
	}
	return pairs
}

// At pairs each address with a port.
func At(port uint16, addrs ...netip.Addr) (all []netip.AddrPort) {
	for _, addr := range addrs {
		all = append(all, netip.AddrPortFrom(addr, port))
	}
	return all
}

func connectTCP(from, to *Host, port uint16, via netip.AddrPort) (c Pair, err error) {
	listener, err := to.Listener(port)
	if err != nil {
		return c, err
	}
	c.Client, err = Dial(from, "tcp", nil, via)
	if err != nil {
		return c, err
	}
	if err := listener.SetDeadline(time.Now().Add(must.Patience())); err != nil {
		return c, err
	}
	c.Server, err = listener.Accept()
	return c, err
}

// Listener returns the host's TCP listener for pairs, which stays open as a server's would.
func (h *Host) Listener(port uint16) (*net.TCPListener, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if listener := h.listeners[port]; listener != nil {
		return listener, nil
	}
	err := h.Do(func() error {
		listener, err := ListenTCP("tcp", port)
		if err == nil {
			h.listeners[port], h.sockets = listener, append(h.sockets, listener)
		}
		return err
	})
	return h.listeners[port], err
}

// ListenTCP listens in the calling thread's namespace. Its connections send no
// keep-alives, which would stop them from ever being idle.
func ListenTCP(network string, port uint16) (*net.TCPListener, error) {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), network, fmt.Sprintf(":%d", port))
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

func connectUDP(from, to *Host, port uint16, via netip.AddrPort) (c Pair, err error) {
	local := net.UDPAddrFromAddrPort(netip.AddrPortFrom(to.Addr(FamilyOf(via.Addr())), port))
	var listener net.PacketConn
	err = to.Do(func() (err error) {
		listener, err = (&net.ListenConfig{Control: reuseAddr}).ListenPacket(context.Background(), "udp", local.String())
		return err
	})
	if err != nil {
		return c, err
	}
	defer listener.Close()
	c.Client, err = Dial(from, "udp", nil, via)
	if err != nil {
		return c, err
	}
	if _, err := c.Client.Write([]byte("hello")); err != nil {
		return c, err
	}
	if err := listener.SetDeadline(time.Now().Add(must.Patience())); err != nil {
		return c, err
	}
	_, caller, err := listener.ReadFrom(make([]byte, 16))
	if err != nil {
		return c, err
	}
	c.Server, err = Dial(to, "udp", local, caller.(*net.UDPAddr).AddrPort())
	return c, err
}

// Dial opens a socket that sends nothing unasked. local may be nil.
func Dial(from *Host, protocol string, local net.Addr, to netip.AddrPort) (c net.Conn, err error) {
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

// Close closes both ends.
func (c Pair) Close() {
	c.Client.Close()
	c.Server.Close()
}

// Exchange lets the server speak first: a client's datagram would open a lost flow anew.
func (c Pair) Exchange() error {
	if err := Say(c.Server, c.Client, must.Patience()); err != nil {
		return fmt.Errorf("%s: from the server: %w", c, err)
	}
	if err := Say(c.Client, c.Server, must.Patience()); err != nil {
		return fmt.Errorf("%s: from the client: %w", c, err)
	}
	return nil
}

// ExpectAlive checks that every connection carries data both ways.
func (cs Pairs) ExpectAlive(t T) {
	t.Helper()
	if err := Each(cs, Pair.Exchange); err != nil {
		t.Errorf("allowed connections died:\n%v", err)
	}
}

// ExpectCut checks that no connection carries data either way, whichever end
// sends the first packet after the change.
func (cs Pairs) ExpectCut(t T, serverFirst bool) {
	t.Helper()
	err := Each(cs, func(c Pair) error {
		a, b := c.Client, c.Server
		if serverFirst {
			a, b = b, a
		}
		for range 2 {
			if err := Say(a, b, Silence()); err == nil {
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

// Each calls f for all items at once.
func Each[Item any](items []Item, f func(Item) error) error {
	errs := make([]error, len(items))
	var wg sync.WaitGroup
	for i, item := range items {
		wg.Go(func() { errs[i] = f(item) })
	}
	wg.Wait()
	return errors.Join(errs...)
}
