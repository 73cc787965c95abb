package reject

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// sockets has a raw socket for each address family that has been used.
type sockets map[int]int

// send fails only if there is no socket. A refusal that has no route, or no room, is lost as its packet was.
func (s sockets) send(p packet) error {
	// Routing needs the source too: AWS chooses a pod's network card by it.
	family, level, option := unix.AF_INET6, unix.SOL_IPV6, unix.IPV6_TRANSPARENT
	to, source := unix.Sockaddr(&unix.SockaddrInet6{Addr: p.to.As16()}), unix.PktInfo6(&unix.Inet6Pktinfo{Addr: p.from.As16()})
	if p.to.Is4() {
		family, level, option = unix.AF_INET, unix.SOL_IP, unix.IP_TRANSPARENT
		to, source = &unix.SockaddrInet4{Addr: p.to.As4()}, unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: p.from.As4()})
	}
	if _, open := s[family]; !open {
		fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_RAW)
		if err != nil {
			return fmt.Errorf("open a raw socket: %w", err)
		}
		if err := unix.SetsockoptInt(fd, level, option, 1); err != nil {
			unix.Close(fd)
			return fmt.Errorf("let a socket send from any address: %w", err)
		}
		s[family] = fd
	}
	_ = unix.Sendmsg(s[family], p.data, source, to, 0)
	return nil
}

func (s sockets) close() {
	for _, fd := range s {
		unix.Close(fd)
	}
}
