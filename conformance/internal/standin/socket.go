package standin

import (
	"errors"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Go's deadlines can fire on a socket that has long had its answer, if the
// process was kept off the CPU. So probes wait in poll(2), which looks at the
// socket before the clock, and start that clock once they have sent.

func poll(fd int, events int16, deadline time.Time) error {
	for {
		left := max(0, time.Until(deadline).Milliseconds())
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: events}}, int(left))
		if err == nil && n == 0 {
			return os.ErrDeadlineExceeded
		}
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// awaitPacket returns once a read of conn would not block.
func awaitPacket(conn syscall.Conn, deadline time.Time) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var pollErr error
	if err := raw.Control(func(fd uintptr) { pollErr = poll(int(fd), unix.POLLIN, deadline) }); err != nil {
		return err
	}
	return pollErr
}

// dialStream connects by TCP or SCTP. The caller closes the descriptor.
func dialStream(protocol int, to netip.AddrPort, timeout time.Duration) (int, error) {
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())})
	if to.Addr().Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return -1, err
	}
	err = unix.Connect(fd, address)
	if errors.Is(err, unix.EINPROGRESS) {
		err = awaitConnection(fd, time.Now().Add(timeout))
	}
	if err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func awaitConnection(fd int, deadline time.Time) error {
	if err := poll(fd, unix.POLLOUT, deadline); err != nil {
		return err
	}
	code, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	if code != 0 {
		return unix.Errno(code)
	}
	return err
}
