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
	// If the daemon hangs for a whole lease, answers stop waiting for it.
	dnsLease   = 2 * time.Second
	dnsRenewal = dnsLease / 8
)

// DNSTap receives the frames from port 53 to pods under a domain-name rule.
// They wait for it only while it serves.
type DNSTap struct {
	d       *Datapath
	device  *os.File
	ifindex int
	socket  int
	buffer  [1 << 17]byte
}

// OpenDNSTap makes a tap device, which goes when the process does.
func (d *Datapath) OpenDNSTap() (*DNSTap, error) {
	device := &netlink.Tuntap{
		LinkAttrs: netlink.LinkAttrs{Name: "latch-dns%d"},
		Mode:      netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI, NonPersist: true, Queues: 1,
	}
	if err := netlink.LinkAdd(device); err != nil {
		return nil, fmt.Errorf("make a tap device (needs /dev/net/tun): %w", err)
	}
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	t := &DNSTap{d: d, device: device.Fds[0], ifindex: device.Index, socket: socket}
	const noAddresses = 1
	_ = netlink.LinkSetIP6AddrGenMode(device, noAddresses) // fails on a node without IPv6
	err = errors.Join(err, unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_MARK, releasedMark),
		netlink.LinkSetTxQLen(device, 1<<14), netlink.LinkSetUp(device))
	if err != nil {
		t.Close()
		return nil, fmt.Errorf("set up %s: %w", device.Name, err)
	}
	return t, nil
}

// Serve calls f with each frame until ctx ends, and then sends the frame on
// through the veth that f returns, unless that is zero.
func (t *DNSTap) Serve(ctx context.Context, f func(frame []byte) (ifindex int)) error {
	atomic.StoreUint32(&t.d.state.DnsIfindex, uint32(t.ifindex))
	for ctx.Err() == nil {
		now, err := t.d.now()
		if err != nil {
			return err
		}
		atomic.StoreUint64(&t.d.state.DnsLease, now+t.d.jiffies(dnsLease))
		if err := t.relay(dnsRenewal, f); err != nil {
			return err
		}
	}
	// Answers that are already waiting still go out.
	atomic.StoreUint32(&t.d.state.DnsIfindex, 0)
	return t.relay(50*time.Millisecond, f)
}

func (t *DNSTap) relay(duration time.Duration, f func([]byte) int) error {
	if err := t.device.SetReadDeadline(time.Now().Add(duration)); err != nil {
		return err
	}
	for {
		n, err := t.device.Read(t.buffer[:])
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("read the tap device: %w", err)
		}
		frame := t.buffer[:n]
		if ifindex := f(frame); ifindex != 0 {
			// The protocol is the frame's own, in the same byte order. Failure means that the pod has gone.
			_ = unix.Sendto(t.socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: ifindex, Protocol: binary.NativeEndian.Uint16(frame[12:])})
		}
	}
}

// Close removes the device.
func (t *DNSTap) Close() {
	atomic.StoreUint32(&t.d.state.DnsIfindex, 0)
	t.device.Close()
	unix.Close(t.socket)
}
