package lab

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

// Conn is a held TCP or UDP connection to a Server.
type Conn struct{ net.Conn }

// Hold opens a connection to a host's server, which it starts if there is none.
func Hold(t T, from, to Peer, f Family, port Port) *Conn {
	t.Helper()
	Serve(t, to, port)
	conn, err := Probe{From: from, To: to.host().Addr(f), Port: port}.Hold()
	must.NoError(t, err)
	return conn
}

// HoldAll holds a TCP and a UDP connection over each family.
func HoldAll(t T, from, to Peer, port uint16) (conns []*Conn) {
	t.Helper()
	for _, f := range Families {
		conns = append(conns, Hold(t, from, to, f, TCP(port)), Hold(t, from, to, f, UDP(port)))
	}
	return conns
}

// Hold opens the probe's connection, sees one echo, and keeps it until its host ends.
func (p Probe) Hold() (*Conn, error) {
	p.Wait = cmp.Or(p.Wait, must.Patience())
	p.SourcePort = cmp.Or(p.SourcePort, freshPort())
	conn, err := p.dial()
	if err == nil {
		p.From.host().own(conn)
		err = conn.Echo(p.Wait)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", p, err)
	}
	return conn, nil
}

// dial starts its clock only when the first packet has left, so that a stalled
// process cannot report a drop without having sent anything.
func (p Probe) dial() (*Conn, error) {
	domain, kind := unix.AF_INET, unix.SOCK_STREAM
	if FamilyOf(p.To) == IPv6 {
		domain = unix.AF_INET6
	}
	if p.Port.Protocol == "udp" {
		kind = unix.SOCK_DGRAM
	}
	var fd int
	err := p.From.host().Do(func() (err error) {
		fd, err = unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), p.String())
	defer file.Close()
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1); err != nil {
		return nil, err
	}
	if err := unix.Bind(fd, sockaddr(domain, p.Source, p.SourcePort)); err != nil {
		return nil, fmt.Errorf("bind: %w", err)
	}
	err = unix.Connect(fd, sockaddr(domain, p.To, p.Port.Number))
	if errors.Is(err, unix.EINPROGRESS) {
		err = awaitHandshake(fd, time.Now().Add(p.Wait))
	}
	if err != nil {
		return nil, fmt.Errorf("connect: %w", err)
	}
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		err = tcp.SetKeepAlive(false)
	}
	return &Conn{conn}, err
}

func awaitHandshake(fd int, deadline time.Time) error {
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, int(max(0, time.Until(deadline).Milliseconds())))
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case ready == 0:
			return os.ErrDeadlineExceeded
		}
		code, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
		if code != 0 {
			return unix.Errno(code)
		}
		return err
	}
}

func sockaddr(domain int, addr netip.Addr, port uint16) unix.Sockaddr {
	if domain == unix.AF_INET6 {
		return &unix.SockaddrInet6{Addr: addr.As16(), Port: int(port)}
	}
	return &unix.SockaddrInet4{Addr: cmp.Or(addr, netip.IPv4Unspecified()).As4(), Port: int(port)}
}

// Say sends a fresh message from one end of a connection, and waits for it at
// the other. Earlier messages that come late are passed over.
func Say(from, to net.Conn, wait time.Duration) error {
	message := []byte(rand.Text())
	if _, err := from.Write(message); err != nil {
		return err
	}
	if err := to.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return err
	}
	var got []byte
	for b := make([]byte, 1500); !bytes.Contains(got, message); {
		n, err := to.Read(b)
		if err != nil {
			return err
		}
		got = append(got, b[:n]...)
	}
	return nil
}

// Echo sends a fresh message and waits for it to come back.
func (c *Conn) Echo(wait time.Duration) error { return Say(c, c, wait) }

// ExpectAlive wants every connection to carry data both ways.
func ExpectAlive(t T, conns ...*Conn) {
	t.Helper()
	if err := Each(conns, (*Conn).Alive); err != nil {
		t.Errorf("held connections died:\n%v", err)
	}
}

// ExpectCut wants nothing more of the connections to reach their server.
func ExpectCut(t T, server Peer, conns ...*Conn) {
	t.Helper()
	for _, conn := range conns {
		local := netip.MustParseAddrPort(conn.LocalAddr().String())
		witness, err := server.host().Witness(FamilyOf(local.Addr()), Port{Protocol: conn.LocalAddr().Network()})
		must.NoError(t, err)
		if conn.Echo(Silence()) == nil || witness.Saw(local.Port()) {
			t.Errorf("the %s connection from %s still reaches %s", conn.LocalAddr().Network(), local, server.host().Name)
		}
		witness.Close()
	}
}

// Alive returns an error unless the connection still carries data both ways.
func (c *Conn) Alive() error { return c.Echo(must.Patience()) }

// Retransmits returns how many segments a TCP connection has sent again, its SYN included.
func (c *Conn) Retransmits() (int, error) {
	raw, err := c.Conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var info *unix.TCPInfo
	if err := raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) }); err != nil {
		return 0, err
	}
	if err != nil {
		return 0, err
	}
	return int(info.Total_retrans), nil
}
