package datapath

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

// IPv4, then IPv6.
var (
	serviceAddrs    = addrs("10.96.0.1", "fd00:96::1")
	masqueradeAddrs = addrs("10.255.0.1", "fd00:255::1")
)

// A packet's trailer follows 20 bytes of transport header, and tells the NAT rules what to do.
// So a few fixed rules stand for any Service.
const (
	trailerAt    = 20
	backendAt    = trailerAt // an address, in 16 bytes
	targetPortAt = trailerAt + 16
	masqueradeAt = trailerAt + 18
	transportLen = trailerAt + 20
)

// packet is the first of a flow from a pod.
type packet struct {
	protocol model.Protocol
	from, to netip.AddrPort
	// backend is set if the destination is a Service.
	backend    netip.AddrPort
	masquerade bool
	hairpin    bool
	// badChecksum makes TCP and UDP invalid to conntrack, as SCTP always is here.
	badChecksum bool
}

// destination returns where the packet goes after NAT.
func (p packet) destination() netip.AddrPort {
	if p.backend.IsValid() {
		return p.backend
	}
	return p.to
}

// path names the packet's family and its way through the node.
func (p packet) path() string {
	family := [...]string{"IPv4 ", "IPv6 "}[bit[uint8](p.from.Addr().Is6())]
	switch {
	case p.hairpin:
		return family + "hairpin"
	case p.masquerade:
		return family + "masqueraded"
	case p.backend.IsValid():
		return family + "translated"
	case p.badChecksum && p.protocol != gre, p.protocol == model.SCTP:
		return family + "invalid"
	}
	return family + "direct"
}

func (p packet) String() string {
	return fmt.Sprintf("%s packet of protocol %d from %s to %s, and on to %s", p.path(), p.protocol, p.from, p.to, p.destination())
}

func (p packet) frame(to net.HardwareAddr) []byte {
	ethernet := &layers.Ethernet{SrcMAC: []byte{2, 0, 0, 0, 0, 2}, DstMAC: to, EthernetType: layers.EthernetTypeIPv4}
	src, dst, protocol := p.from.Addr().AsSlice(), p.to.Addr().AsSlice(), layers.IPProtocol(p.protocol)
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{Version: 4, TTL: 64, SrcIP: src, DstIP: dst, Protocol: protocol}
	if p.from.Addr().Is6() {
		ethernet.EthernetType, ip = layers.EthernetTypeIPv6, &layers.IPv6{Version: 6, HopLimit: 64, SrcIP: src, DstIP: dst, NextHeader: protocol}
	}

	transport := make([]byte, transportLen)
	copy(transport[backendAt:], p.backend.Addr().AsSlice())
	binary.BigEndian.PutUint16(transport[targetPortAt:], p.backend.Port())
	transport[masqueradeAt] = bit[uint8](p.masquerade)
	all := []gopacket.SerializableLayer{ethernet, ip}
	switch p.protocol {
	case model.TCP:
		tcp := &layers.TCP{SrcPort: layers.TCPPort(p.from.Port()), DstPort: layers.TCPPort(p.to.Port()), SYN: true, Seq: uint32(p.from.Port())}
		_ = tcp.SetNetworkLayerForChecksum(ip) // it takes either family
		all = append(all, tcp, gopacket.Payload(transport[20:]))
	case model.UDP:
		udp := &layers.UDP{SrcPort: layers.UDPPort(p.from.Port()), DstPort: layers.UDPPort(p.to.Port())}
		_ = udp.SetNetworkLayerForChecksum(ip)
		all = append(all, udp, gopacket.Payload(transport[8:]))
	default:
		binary.BigEndian.PutUint16(transport, p.from.Port())
		binary.BigEndian.PutUint16(transport[2:], p.to.Port())
		transport[12] = 1 // SCTP's INIT
		all = append(all, gopacket.Payload(transport))
	}
	buffer := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, all...); err != nil {
		panic(err)
	}
	frame := buffer.Bytes()
	frame[len(frame)-1] += bit[uint8](p.badChecksum)
	return frame
}

// router is a network namespace that forwards between veths, with conntrack and NAT.
// The veths' other ends are in it too, and ignore what they receive.
type router struct {
	veths  []int // one for each sandbox
	uplink int
	links  map[int]netlink.Link
	routes map[netip.Addr]int
	socket int // sends frames, and sees those of every interface
	sent   uint16
}

// newRouter moves the test's thread to a new namespace, for good.
func newRouter(t *testing.T) *router {
	runtime.LockOSThread()
	must.NoError(t, errors.Join(unix.Unshare(unix.CLONE_NEWNET), stayOnOneCPU()))
	addNATRules(t)
	setSysctls(t, "1", "ipv4/ip_forward", "ipv6/conf/all/forwarding", "ipv6/conf/default/addr_gen_mode")
	setSysctls(t, "0", "ipv4/conf/*/rp_filter", "ipv4/conf/*/send_redirects",
		// Conntrack forgets each packet at once, so the next may have the same tuple and another backend.
		"netfilter/nf_conntrack_*_timeout*")

	indexes := mustVeths(t, sandboxCount+1)
	r := &router{veths: indexes[:sandboxCount], uplink: indexes[sandboxCount], links: map[int]netlink.Link{}, routes: map[netip.Addr]int{}}
	for _, ifindex := range indexes {
		link := must.Get(netlink.LinkByIndex(ifindex))
		podEnd := must.Get(netlink.LinkByIndex(link.Attrs().ParentIndex))
		// Without ARP the node sends at once, to its own MAC address.
		must.NoError(t, errors.Join(netlink.LinkSetARPOff(link), netlink.LinkSetUp(link), netlink.LinkSetUp(podEnd)))
		r.links[ifindex] = link
	}
	for ifindex := range r.links {
		must.Become(t, "the veth is up", func() bool {
			link := must.Get(netlink.LinkByIndex(ifindex))
			podEnd := must.Get(netlink.LinkByIndex(link.Attrs().ParentIndex))
			return link.Attrs().OperState == netlink.OperUp && podEnd.Attrs().OperState == netlink.OperUp
		})
	}

	everyProtocol := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	r.socket = must.Get(unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, int(everyProtocol)))
	t.Cleanup(func() { unix.Close(r.socket) })
	must.NoError(t, unix.SetsockoptTimeval(r.socket, unix.SOL_SOCKET, unix.SO_RCVTIMEO, new(unix.NsecToTimeval(must.Patience().Nanoseconds()))))
	return r
}

// stayOnOneCPU makes the kernel handle the thread's frames in the order in which it sends them.
func stayOnOneCPU() error {
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return err
	}
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	return unix.SchedSetaffinity(0, &one)
}

// setSysctls sets the namespace's own values that match the patterns.
func setSysctls(t *testing.T, value string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		files := must.Get(filepath.Glob("/proc/sys/net/" + pattern))
		if files == nil {
			t.Fatalf("no sysctl matches %s", pattern)
		}
		for _, file := range files {
			must.NoError(t, os.WriteFile(file, []byte(value), 0))
		}
	}
}

func addNATRules(t *testing.T) {
	conn := &nftables.Conn{}
	for i, family := range []nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6} {
		table := conn.AddTable(&nftables.Table{Family: family, Name: "services"})
		add := func(name string, hook *nftables.ChainHook, priority *nftables.ChainPriority, rule ...expr.Any) {
			chain := conn.AddChain(&nftables.Chain{Table: table, Name: name, Type: nftables.ChainTypeNAT, Hooknum: hook, Priority: priority})
			conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rule})
		}
		service, destinationAt := serviceAddrs[i].AsSlice(), [...]uint32{16, 24}[i]
		add("prerouting", nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest,
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: destinationAt, Len: uint32(len(service))},
			&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: service},
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: backendAt, Len: uint32(len(service))},
			&expr.Payload{DestRegister: 2, Base: expr.PayloadBaseTransportHeader, Offset: targetPortAt, Len: 2},
			&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family), RegAddrMin: 1, RegProtoMin: 2})
		add("postrouting", nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource,
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: masqueradeAt, Len: 1},
			&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{1}},
			&expr.Immediate{Register: 1, Data: masqueradeAddrs[i].AsSlice()},
			&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(family), RegAddrMin: 1})
	}
	must.NoError(t, conn.Flush())
}

// source gives an address a port that no recent packet had, if the protocol has ports.
func (r *router) source(addr netip.Addr, p probe) netip.AddrPort {
	if p.protocol == gre {
		return netip.AddrPortFrom(addr, 0)
	}
	r.sent++
	return netip.AddrPortFrom(addr, 20000+r.sent%40000)
}

// forward sends a packet into the node by one veth, with a route to its destination through
// another. It reports whether the packet left by that one, and with which source.
func (r *router) forward(t failer, entry, exit int, p packet) (source netip.AddrPort, left bool) {
	t.Helper()
	to := p.destination()
	if r.routes[to.Addr()] != exit {
		must.NoError(t, netlink.RouteReplace(&netlink.Route{LinkIndex: exit, Dst: netlink.NewIPNet(to.Addr().AsSlice())}))
		r.routes[to.Addr()] = exit
	}

	// Once a second frame has come in, the node is done with the first. So a drop needs no waiting.
	attrs := r.links[entry].Attrs()
	marker := slices.Concat(make([]byte, 12), []byte{0x88, 0xb5}, make([]byte, 46))
	for _, frame := range [][]byte{p.frame(attrs.HardwareAddr), marker} {
		must.NoError(t, unix.Sendto(r.socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: attrs.ParentIndex}))
	}
	for buffer := make([]byte, 256); ; {
		n, sockaddr, err := unix.Recvfrom(r.socket, buffer, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		must.NoError(t, err)
		at := sockaddr.(*unix.SockaddrLinklayer)
		if at.Ifindex == entry && bytes.Equal(buffer[:n], marker) {
			return source, left
		}
		if at.Ifindex == exit && at.Pkttype == unix.PACKET_OUTGOING {
			if protocol, src, dst := ends(buffer[:n]); protocol == p.protocol && dst == to {
				source, left = src, true
			}
		}
	}
}

// ends reads a frame that has no IP options or extension headers.
func ends(frame []byte) (protocol model.Protocol, src, dst netip.AddrPort) {
	ip := frame[14:]
	protocolAt, sourceAt, addrLen := 9, 12, 4
	if ip[0]>>4 == 6 {
		protocolAt, sourceAt, addrLen = 6, 8, 16
	}
	end := func(n int) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(ip[sourceAt+n*addrLen:][:addrLen])
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(ip[sourceAt+2*addrLen+2*n:]))
	}
	return model.Protocol(ip[protocolAt]), end(0), end(1)
}
