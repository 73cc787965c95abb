//go:build guest

package packets

import (
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

// Under emulation the tests wait less for clocks than for the CPU.
const testsAtOnce = 2

// A guest tests the hooks that its kernel gets, and what the build machines lack.
var (
	hookSets   = []hookSet{bestHooks}
	proxyModes = []proxy.Mode{proxy.IPTables, proxy.NFTables, proxy.IPVS}
)

// affordable keeps the last of some networks, since each start of latchd takes seconds here.
func affordable(networks ...network) []network { return networks[len(networks)-1:] }

func TestSCTPAssociations(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.node(lab.NodeConfig{})
		s.enforce(mayCall("client", "server"))
		client, server, untrusted := s.pod(node, "client"), s.pod(node, "server"), s.pod(node, "untrusted")

		var held lab.Pairs
		for _, f := range lab.Families {
			listener := sctpSocket(t, server.Host, at(server.Host, f, heldPort))
			must.NoError(t, unix.Listen(listener, 1))
			associate := func(from *lab.Pod, wait time.Duration) (int, error) {
				fd := sctpSocket(t, from.Host, at(from.Host, f, 0))
				limit := unix.NsecToTimeval(wait.Nanoseconds())
				must.NoError(t, unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &limit))
				return fd, unix.Connect(fd, sockaddr(at(server.Host, f, heldPort)))
			}
			if _, err := associate(untrusted, lab.Silence()); err == nil {
				t.Errorf("over %s an untrusted pod got an association", f)
			}
			calling, err := associate(client, must.Patience())
			must.NoError(t, err)
			called, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
			must.NoError(t, err)
			t.Cleanup(func() { unix.Close(called) })
			held = append(held, lab.Pair{Client: streamConn(t, calling), Server: streamConn(t, called)})
		}
		held.ExpectAlive(t)
		node.Restart()
		held.ExpectAlive(t)
		s.relabel(client, "untrusted")
		held.ExpectCut(t, true)
	})
}

func sctpSocket(t *testing.T, in *lab.Host, local netip.AddrPort) (fd int) {
	t.Helper()
	domain := unix.AF_INET6
	if local.Addr().Is4() {
		domain = unix.AF_INET
	}
	must.NoError(t, in.Do(func() (err error) {
		fd, err = unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		return err
	}))
	t.Cleanup(func() { unix.Close(fd) })
	must.NoError(t, unix.Bind(fd, sockaddr(local)))
	return fd
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

// streamConn wraps a copy of a stream socket, which Go takes for TCP.
func streamConn(t *testing.T, fd int) net.Conn {
	t.Helper()
	fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	must.NoError(t, err)
	file := os.NewFile(uintptr(fd), "sctp")
	defer file.Close()
	c, err := net.FileConn(file)
	must.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}
