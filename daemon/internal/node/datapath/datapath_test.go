package datapath

import (
	"encoding/binary"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/daemon/internal/sandboxed"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) {
	// Defaults, which the command line overrides.
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": propertyChecks, "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	sandboxed.Main(m)
}

// failer is what testing.T and rapid.T have in common.
type failer interface {
	Helper()
	Fatal(...any)
	Fatalf(string, ...any)
}

func testConfig(t testing.TB) Config {
	c := DefaultConfig()
	c.Dir = sandboxed.BPFDir(t)
	c.MaxFlows, c.MaxPendingFlows, c.MaxAddresses, c.MaxRows = 4096, 4096, 4096, 1<<15
	c.DirectEntries = 0 // direct_test.go shows that they change no verdict
	return c
}

func mustOpen(t testing.TB, c Config) *Datapath {
	t.Helper()
	d, err := Open(c, slog.New(slog.DiscardHandler))
	must.NoError(t, err)
	t.Cleanup(d.Close)
	return d
}

// mustVeths returns the indexes of new interfaces.
func mustVeths(t testing.TB, count int) (indexes []int) {
	t.Helper()
	for n := range count {
		veth := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: fmt.Sprint("node", n)}, PeerName: fmt.Sprint("pod", n)}
		must.NoError(t, netlink.LinkAdd(veth))
		t.Cleanup(func() { must.NoError(t, netlink.LinkDel(veth)) })
		indexes = append(indexes, veth.Index)
	}
	return indexes
}

func wantTables(t failer, d *Datapath, want tables.Tables) {
	t.Helper()
	have, err := d.Read()
	must.NoError(t, err)
	learned, err := d.ReadNames()
	must.NoError(t, err)
	have.Names = learned.Names
	maps.Copy(have.Ports, learned.Ports)
	if diff := tables.Diff(have, want); diff.Len() > 0 {
		t.Fatalf("the kernel's tables need these changes: %+v", diff)
	}
}

var bridgeMAC = [6]byte{2, 0, 0, 0, 0, 1}

// conversation runs frames between a pod and a peer through the programs.
type conversation struct {
	t             failer
	d             *Datapath
	ifindex       int
	protocol      uint8
	local, remote netip.AddrPort
	hairpin       bool
	fromNode      bool
	seq           uint32 // of the peer's next packet
}

// syn is the flag of TCP's first packet. Other protocols send theirs whatever the flags.
const syn = 0x02

// send reports whether a packet passes.
func (c conversation) send(fromPod bool, flags byte) bool {
	c.t.Helper()
	if fromPod {
		return passes(c.t, c.d, bpfProgLatchFromPod, c.ifindex, 0, c.frame(c.local, c.remote, flags))
	}
	incoming := elsewhere
	if c.hairpin {
		incoming = c.ifindex
	} else if c.fromNode {
		incoming = 0
	}
	return passes(c.t, c.d, bpfProgLatchToPod, c.ifindex, incoming, c.frame(c.remote, c.local, flags))
}

// elsewhere is an interface by which packets come into the node.
const elsewhere = 9999

// passes runs a frame through a program.
func passes(t failer, d *Datapath, program string, ifindex, incoming int, frame []byte) bool {
	t.Helper()
	// struct __sk_buff, of which only these two are set.
	const contextSize, incomingAt, ifindexAt = 44, 36, 40
	context := make([]byte, contextSize)
	binary.NativeEndian.PutUint32(context[incomingAt:], uint32(incoming))
	binary.NativeEndian.PutUint32(context[ifindexAt:], uint32(ifindex))
	result, err := d.programs[program].Run(&ebpf.RunOptions{Data: frame, Context: context})
	must.NoError(t, err)
	if program == bpfProgLatchMatchNew {
		return result == 0
	}
	return int32(result) == int32(netlink.TC_ACT_UNSPEC)
}

func (c conversation) frame(from, to netip.AddrPort, flags byte) []byte {
	transport := make([]byte, 20)
	binary.BigEndian.PutUint16(transport, from.Port())
	binary.BigEndian.PutUint16(transport[2:], to.Port())
	switch c.protocol {
	case unix.IPPROTO_TCP:
		binary.BigEndian.PutUint32(transport[4:], c.seq)
		binary.BigEndian.PutUint32(transport[8:], c.seq)
		transport[12], transport[13] = 5<<4, flags
	case unix.IPPROTO_SCTP:
		transport[12] = 1 // INIT
	}
	ethernet := &layers.Ethernet{SrcMAC: make([]byte, 6), DstMAC: []byte{2, 0, 0, 0, 0, 2}, EthernetType: layers.EthernetTypeIPv4}
	src, dst, protocol := from.Addr().AsSlice(), to.Addr().AsSlice(), layers.IPProtocol(c.protocol)
	var ip gopacket.SerializableLayer = &layers.IPv4{Version: 4, TTL: 64, SrcIP: src, DstIP: dst, Protocol: protocol}
	if from.Addr().Is6() {
		ethernet.EthernetType, ip = layers.EthernetTypeIPv6, &layers.IPv6{Version: 6, HopLimit: 64, SrcIP: src, DstIP: dst, NextHeader: protocol}
	}
	buffer := gopacket.NewSerializeBuffer()
	must.NoError(c.t, gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true}, ethernet, ip, gopacket.Payload(transport)))
	return buffer.Bytes()
}

func (c conversation) tuple() Tuple { return Tuple{c.ifindex, c.local, c.remote, c.protocol} }

// erase removes an unanswered flow.
func (c conversation) erase() {
	key := c.tuple().encode()
	if c.d.flows[bpfMapPending].Delete(&key) != nil {
		_ = c.d.flows[bpfMapOverflow].Delete(&key) // a denial leaves none
	}
}
