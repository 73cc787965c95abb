package datapath

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// releasedMark is DNS_RELEASED_MARK in bpf/dns.h.
	releasedMark = 0x1a7c0000
	// If the daemon hangs or lags for a whole lease, answers stop waiting for it.
	dnsLease   = 2 * time.Second
	dnsRenewal = dnsLease / 8

	// maxReads is how many frames are queued between two that are served.
	maxReads = 64

	tapPrefix = "latch-dns"
)

// DNSTap receives the frames from port 53 to pods. Those to a pod under a
// domain-name rule wait for it while it serves, and the others are copies.
type DNSTap struct {
	d       *Datapath
	device  *os.File
	socket  int
	renewed time.Time
	queue   fairQueue
	buffer  [1 << 17]byte
}

// OpenDNSTap makes a tap device, which goes when the process does. Until Serve,
// answers reach their pods at once and the device collects copies.
func (d *Datapath) OpenDNSTap() (*DNSTap, error) {
	device := &netlink.Tuntap{
		LinkAttrs: netlink.LinkAttrs{Name: tapPrefix + "%d"},
		Mode:      netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI, NonPersist: true, Queues: 1,
	}
	if err := netlink.LinkAdd(device); err != nil {
		return nil, fmt.Errorf("make a tap device (needs /dev/net/tun): %w", err)
	}
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	t := &DNSTap{d: d, device: device.Fds[0], socket: socket}
	const noAddresses = 1
	_ = netlink.LinkSetIP6AddrGenMode(device, noAddresses) // fails on a node without IPv6
	err = errors.Join(err, unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_MARK, releasedMark),
		// Answers that queue behind one pod's bandwidth limit must leave room for the others'.
		unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 16<<20),
		netlink.LinkSetTxQLen(device, 1<<14), netlink.LinkSetUp(device), t.lease(0))
	if err != nil {
		t.Close()
		return nil, fmt.Errorf("set up %s: %w", device.Name, err)
	}
	atomic.StoreUint32(&d.state.DnsIfindex, uint32(device.Index))
	return t, nil
}

// lease has answers wait for the daemon from now until the time has passed.
func (t *DNSTap) lease(duration time.Duration) error {
	now, err := t.d.now()
	if err == nil {
		atomic.StoreUint64(&t.d.state.DnsLease, now+t.d.jiffies(duration)-1)
	}
	return err
}

// DNSHandler takes the tap's frames. Each method returns the veth to send the frame on through, or zero.
type DNSHandler interface {
	// Classify must be quick. Its veth is used only if the tenant has too many frames waiting.
	Classify(frame []byte) (tenant string, ifindex int)
	Learn(frame []byte) (ifindex int)
}

// Serve hands on frames until ctx ends, each tenant's in order.
func (t *DNSTap) Serve(ctx context.Context, h DNSHandler) error {
	if err := t.lease(dnsLease); err != nil {
		return err
	}
	for ctx.Err() == nil {
		if _, err := t.relay(dnsRenewal, h); err != nil {
			return err
		}
	}
	// Answers that are already waiting still go out.
	atomic.StoreUint32(&t.d.state.DnsIfindex, 0)
	for {
		if frames, err := t.relay(50*time.Millisecond, h); frames == 0 || err != nil {
			return err
		}
	}
}

func (t *DNSTap) relay(duration time.Duration, h DNSHandler) (frames int, _ error) {
	if err := t.device.SetReadDeadline(time.Now().Add(duration)); err != nil {
		return 0, err
	}
	for ; ; frames++ {
		err := t.fill(h)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return frames, nil
		}
		if err != nil {
			return frames, fmt.Errorf("read the tap device: %w", err)
		}
		t.queue.serve(func(frame []byte) time.Duration {
			began := time.Now()
			t.send(frame, h.Learn(frame))
			return time.Since(began)
		})
	}
}

func (t *DNSTap) send(frame []byte, ifindex int) {
	if ifindex != 0 {
		// The protocol is the frame's own, in the same byte order. Failure means that the pod has gone.
		_ = unix.Sendto(t.socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: ifindex, Protocol: binary.NativeEndian.Uint16(frame[12:])})
	}
}

// fill moves frames from the device to the queue, and waits until that has one. It renews the
// lease only on finding the device empty, so that a daemon that is outrun stops holding answers up.
func (t *DNSTap) fill(h DNSHandler) (err error) {
	device, err := t.device.SyscallConn()
	if err != nil {
		return err
	}
	waitErr := device.Read(func(fd uintptr) (done bool) {
		for reads := 0; reads < maxReads || t.queue.empty(); reads++ {
			var n int
			n, err = unix.Read(int(fd), t.buffer[:])
			if err != nil {
				break
			}
			if tenant, ifindex := h.Classify(t.buffer[:n]); !t.queue.push(tenant, t.buffer[:n]) {
				t.send(t.buffer[:n], ifindex)
			}
		}
		if errors.Is(err, unix.EAGAIN) {
			err = nil
			if time.Since(t.renewed) > dnsRenewal {
				t.renewed, err = time.Now(), t.lease(dnsLease)
			}
		}
		return err != nil || !t.queue.empty()
	})
	return errors.Join(waitErr, err)
}

// Close removes the device.
func (t *DNSTap) Close() {
	atomic.StoreUint32(&t.d.state.DnsIfindex, 0)
	t.device.Close()
	unix.Close(t.socket)
}
