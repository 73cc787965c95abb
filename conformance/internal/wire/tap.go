package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"
)

// A Tap sends frames from an interface, and remembers those that arrive there.
type Tap struct {
	fd    int
	iface *net.Interface

	mu      sync.Mutex
	arrived [][]byte
}

// OpenTap opens a tap on an interface of the calling thread's network namespace.
func OpenTap(name string) (*Tap, error) {
	iface, err := net.InterfaceByName(name)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	everyProtocol := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: iface.Index}),
	)
	if err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("tap %s: %w", name, err)
	}
	return &Tap{fd: fd, iface: iface}, nil
}

// KeepOnlyPort has the kernel drop all but the packets to one port from the
// tap, so that a busy interface cannot fill its buffer. It knows only packets
// without options or extension headers.
func (t *Tap) KeepOnlyPort(port uint16) error {
	const (
		load16  = unix.BPF_LD | unix.BPF_H | unix.BPF_ABS
		ifEqual = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
	)
	filter := []unix.SockFilter{
		{Code: load16, K: 14 + 20 + 2},
		{Code: ifEqual, K: uint32(port), Jt: 2},
		{Code: load16, K: 14 + 40 + 2},
		{Code: ifEqual, K: uint32(port), Jf: 1},
		{Code: unix.BPF_RET, K: 256},
		{Code: unix.BPF_RET},
	}
	return unix.SetsockoptSockFprog(t.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
}

// Close releases the tap. It may be called again.
func (t *Tap) Close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	fd := t.fd
	t.fd = -1
	return unix.Close(fd)
}

// MAC returns the address of the tapped interface.
func (t *Tap) MAC() net.HardwareAddr { return t.iface.HardwareAddr }

// SendIP sends packets to a neighbour.
func (t *Tap) SendIP(to net.HardwareAddr, packets ...Packet) error {
	for _, p := range packets {
		if err := t.Send(to, p.EtherType(), p.Bytes()); err != nil {
			return err
		}
	}
	return nil
}

// Send sends one Ethernet frame. A frame that the far end drops is no error.
func (t *Tap) Send(to net.HardwareAddr, etherType uint16, payload []byte) error {
	return t.SendFrom(t.MAC(), to, etherType, payload)
}

// SendFrom is Send with a source address of the caller's choice.
func (t *Tap) SendFrom(from, to net.HardwareAddr, etherType uint16, payload []byte) error {
	frame := slices.Concat(to, from, binary.BigEndian.AppendUint16(nil, etherType), payload)
	protocol := binary.NativeEndian.Uint16(frame[12:])
	err := unix.Sendto(t.fd, frame, 0, &unix.SockaddrLinklayer{Protocol: protocol, Ifindex: t.iface.Index})
	if errors.Is(err, unix.ENOBUFS) {
		return nil
	}
	return err
}

// SendPaged sends a packet from a ring of shared memory, which leaves it outside
// the linear part of its buffer. Call it in the tap's network namespace.
func (t *Tap) SendPaged(to net.HardwareAddr, p Packet) error {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	page := uint32(unix.Getpagesize())
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VERSION, unix.TPACKET_V2),
		unix.SetsockoptTpacketReq(fd, unix.SOL_PACKET, unix.PACKET_TX_RING, &unix.TpacketReq{Block_size: page, Block_nr: 1, Frame_size: page, Frame_nr: 1}))
	if err != nil {
		return err
	}
	ring, err := unix.Mmap(fd, 0, int(page), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	// struct tpacket2_hdr starts with a status and a length.
	binary.NativeEndian.PutUint32(ring, unix.TP_STATUS_SEND_REQUEST)
	binary.NativeEndian.PutUint32(ring[4:], uint32(copy(ring[unix.SizeofTpacket2Hdr:], p.Bytes())))
	address := &unix.SockaddrLinklayer{Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, p.EtherType())), Ifindex: t.iface.Index}
	address.Halen = uint8(copy(address.Addr[:], to))
	return errors.Join(unix.Sendto(fd, nil, 0, address), unix.Munmap(ring))
}

// Count returns how many of the frames that have arrived so far match.
func (t *Tap) Count(match func(frame []byte) bool) (n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var buffer [2048]byte
	for {
		size, _, err := unix.Recvfrom(t.fd, buffer[:], unix.MSG_DONTWAIT)
		if err != nil {
			break
		}
		t.arrived = append(t.arrived, bytes.Clone(buffer[:size]))
	}
	for _, frame := range t.arrived {
		if match(frame) {
			n++
		}
	}
	return n
}

// Containing matches the frames that hold a text.
func Containing(text string) func([]byte) bool {
	return func(frame []byte) bool { return bytes.Contains(frame, []byte(text)) }
}

// Calling matches the datagrams, SYNs and TCP data that go to a port. It leaves
// out the bare segments with which an earlier connection may still be closing.
func Calling(port uint16) func([]byte) bool {
	return func(frame []byte) bool {
		switch header := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Lazy).TransportLayer().(type) {
		case *layers.UDP:
			return uint16(header.DstPort) == port
		case *layers.TCP:
			return uint16(header.DstPort) == port && (header.SYN || len(header.Payload) > 0)
		}
		return false
	}
}

// Refusing matches resets, and the ICMP errors that say "administratively prohibited".
func Refusing(frame []byte) bool {
	for _, layer := range gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default).Layers() {
		switch header := layer.(type) {
		case *layers.TCP:
			return header.RST
		case *layers.ICMPv4:
			return header.TypeCode == layers.CreateICMPv4TypeCode(layers.ICMPv4TypeDestinationUnreachable, layers.ICMPv4CodeCommAdminProhibited)
		case *layers.ICMPv6:
			return header.TypeCode == layers.CreateICMPv6TypeCode(layers.ICMPv6TypeDestinationUnreachable, layers.ICMPv6CodeAdminProhibited)
		}
	}
	return false
}
