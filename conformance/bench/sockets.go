package main

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// One thread plays both ends, on blocking sockets. A veth delivers inside the
// sender's system call, so that thread's CPU time is all that the kernel spends on the traffic.

// cpuTime returns what f costs the calling thread, which must be locked.
func cpuTime(f func() error) (time.Duration, error) {
	var before, after unix.Timespec
	err := errors.Join(unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &before), f(), unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &after))
	return time.Duration(after.Nano() - before.Nano()), err
}

// uninterrupted repeats a call that a signal has cut short.
func uninterrupted(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

func sockaddrOf(to netip.AddrPort) (domain int, _ unix.Sockaddr) {
	if to.Addr().Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
}

type listener int

func listen(t lab.T, pod *lab.Pod, at netip.AddrPort) (l listener) {
	must.NoError(t, pod.Do(func() error {
		domain, addr := sockaddrOf(at)
		fd, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		l = listener(fd)
		t.Cleanup(func() { unix.Close(fd) })
		// Accepted sockets inherit the timeout, so a lost packet fails the run and does not hang it.
		patience := unix.NsecToTimeval(must.Patience().Nanoseconds())
		return errors.Join(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &patience), unix.Bind(fd, addr), unix.Listen(fd, 16))
	}))
	return l
}

// A connection is both of its ends.
type connection struct{ client, server int }

// connect must be called inside the client's pod.
func (l listener) connect(to netip.AddrPort) (c connection, err error) {
	domain, addr := sockaddrOf(to)
	c.client, err = unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return c, err
	}
	err = unix.Connect(c.client, addr)
	if err == nil || errors.Is(err, unix.EINTR) {
		c.server, err = uninterrupted(func() (int, error) {
			fd, _, err := unix.Accept4(int(l), unix.SOCK_CLOEXEC)
			return fd, err
		})
	}
	if err != nil {
		unix.Close(c.client)
		return c, fmt.Errorf("connect to %s: %w", to, err)
	}
	return c, nil
}

// hold returns a connection that lasts as long as t.
func (l listener) hold(t lab.T, from *lab.Pod, to netip.AddrPort) (c connection) {
	must.NoError(t, from.Do(func() (err error) {
		c, err = l.connect(to)
		return err
	}))
	t.Cleanup(c.close)
	must.NoError(t, unix.SetsockoptInt(c.client, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1))
	return c
}

// close has the server go first, so that the client does not run out of ports.
func (c connection) close() {
	unix.Close(c.server)
	unix.Close(c.client)
}

// exchange sends a request and its response.
func (c connection) exchange(message []byte) error {
	if err := carry(c.client, c.server, message); err != nil {
		return err
	}
	return carry(c.server, c.client, message)
}

func carry(from, to int, data []byte) error {
	for len(data) > 0 {
		sent, err := uninterrupted(func() (int, error) { return unix.SendmsgN(from, data, nil, nil, unix.MSG_DONTWAIT) })
		for read := 0; err == nil && read < sent; {
			var n int
			n, err = uninterrupted(func() (int, error) { return unix.Read(to, data[read:sent]) })
			if n == 0 && err == nil {
				err = unix.ECONNRESET
			}
			read += n
		}
		if err != nil {
			return err
		}
		data = data[sent:]
	}
	return nil
}

// A socketQueue holds connections in flight on a Unix socket, where they take no file descriptors.
type socketQueue [2]int

func newSocketQueue(t lab.T) socketQueue {
	q, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	must.NoError(t, err)
	t.Cleanup(connection{q[0], q[1]}.close)
	return q
}

// push closes the connections' descriptors.
func (q socketQueue) push(batch []connection) error {
	var fds []int
	for _, c := range batch {
		defer c.close()
		fds = append(fds, c.client, c.server)
	}
	return unix.Sendmsg(q[0], []byte{0}, unix.UnixRights(fds...), nil, 0)
}

func (q socketQueue) pop(batch []connection) error {
	control := make([]byte, unix.CmsgSpace(8*len(batch)))
	if _, _, _, _, err := unix.Recvmsg(q[1], []byte{0}, control, unix.MSG_CMSG_CLOEXEC); err != nil {
		return err
	}
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil {
		return err
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	for i := range len(fds) / 2 {
		batch[i] = connection{fds[2*i], fds[2*i+1]}
	}
	return err
}
