package datapath

import (
	"context"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
	"github.com/gopacket/gopacket/layers"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/internal/must"
)

// FuzzPacket runs a packet through the loaded programs, under a policy that
// denies all and one that allows all. Its fate and its event show how it was read.
func FuzzPacket(f *testing.F) {
	for _, packet := range seedPackets() {
		etherType := map[byte]layers.EthernetType{4: layers.EthernetTypeIPv4, 6: layers.EthernetTypeIPv6}[packet[0]>>4]
		f.Add(uint16(etherType), packet)
		f.Add(uint16(etherType), packet[:len(packet)-1])
		length := map[byte]int{4: 3, 6: 5}[packet[0]>>4] // its low byte
		for _, claim := range []byte{0, packet[length] - 2} {
			f.Add(uint16(etherType), slices.Concat(packet[:length], []byte{claim}, packet[length+1:]))
		}
	}
	for _, other := range []layers.EthernetType{layers.EthernetTypeARP, layers.EthernetTypeDot1Q, layers.EthernetTypeIPv6, 64} {
		f.Add(uint16(other), make([]byte, 64))
	}

	config := testConfig(f)
	config.VerdictHook, config.EventRate = XtBPF, 1<<30 // the kernel can test-run that form of the verdict
	// The fuzzer's processes share a network namespace, so they all use the interface that it already has.
	const loopback = 1
	r := &rig{d: mustOpen(f, config), ifindex: loopback, written: tables.New()}
	var err error
	r.events, err = ringbuf.NewReader(r.d.maps[bpfMapEvents])
	must.NoError(f, err)
	defer r.events.Close()
	r.events.SetDeadline(time.Now())

	f.Fuzz(func(t *testing.T, etherType uint16, packet []byte) {
		// The kernel test-runs only frames that fit a page and hold their type's fixed header.
		least := map[uint16]int{uint16(layers.EthernetTypeIPv4): 20, uint16(layers.EthernetTypeIPv6): 40}[etherType]
		packet = slices.Concat(packet[:min(len(packet), 3000)], make([]byte, max(least-len(packet), 0)))
		frame := slices.Concat([]byte{2, 0, 0, 0, 0, 2}, make([]byte, 6), be.AppendUint16(nil, etherType), packet)
		model := read(layers.EthernetType(etherType), packet)
		programs := []string{bpfProgLatchFromPod}
		if inboundFrames {
			programs = append(programs, bpfProgLatchToPod)
		}
		if inboundFrames && model.shape != arp && model.shape != malformed {
			programs = append(programs, bpfProgLatchMatchNew)
		}
		for _, program := range programs {
			for _, allow := range []bool{false, true} {
				if got, want := r.run(t, program, allow, model.src, frame), model.fate(program, allow, r.ifindex); got != want {
					t.Fatalf("%s, allowing %v:\n got %+v\nwant %+v", program, allow, got, want)
				}
			}
		}
	})
}

// A fate is what can be seen of a packet's passage.
type fate struct {
	passed, reported bool
	outcome          Outcome
	tuple            Tuple
	query            Query
}

func (r reading) fate(program string, allow bool, ifindex int) fate {
	egress, verdict := program != bpfProgLatchToPod, program == bpfProgLatchMatchNew
	src, dst := netip.AddrPortFrom(r.src, r.srcPort), netip.AddrPortFrom(r.dst, r.dstPort)
	f := fate{passed: allow, reported: true, outcome: Denied, tuple: Tuple{ifindex, src, dst, uint8(r.protocol)}}
	f.query = Query{Egress: egress, Peer: r.dst, Protocol: uint8(r.protocol)}
	if !egress {
		f.tuple.Local, f.tuple.Remote, f.query.Peer = dst, src, r.src
	}
	if r.hasPorts {
		f.query.Port = r.dstPort
	}
	if egress && r.src == r.dst {
		f.query.Relation = Self
	}
	switch {
	case r.shape == malformed:
		return fate{reported: true, outcome: Malformed}
	case r.shape == arp, r.shape == neighbour, r.shape == routerOnly && !egress, r.shape == icmpError && verdict:
		return fate{passed: true}
	case allow && (!r.opens || verdict): // the verdict opens flows only for what from_pod has seen
		return fate{passed: true}
	case allow:
		f.outcome = Allowed
	case r.shape == laterFragment:
		f.outcome = OrphanFragment
	}
	return f
}

type rig struct {
	d       *Datapath
	ifindex int
	events  *ringbuf.Reader
	written tables.Tables
	owner   tables.Owner
}

// run gives the frame a new pod, which has no flows, has the address own, and may send from any.
func (r *rig) run(t *testing.T, program string, allow bool, own netip.Addr, frame []byte) fate {
	const set, table = 4, 4
	r.owner += 4
	decision := tables.Decisions{Admin: tables.NoDecision, Lower: tables.Decide(1, tables.Action(bit[uint8](allow)))}
	want := tables.New()
	want.Ports[tables.PortKey{Table: table}] = tables.Row{Enforced: decision, Audited: decision}
	for _, everywhere := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		want.Nets[tables.NetKey{RuleSet: set, Net: netip.PrefixFrom(everywhere, 0)}] = table
	}
	want.Endpoints[r.ifindex] = tables.Endpoint{RuleSets: [2]tables.RuleSet{set, set}, Owner: r.owner, Pod: r.ifindex, Bridge: bridgeMAC, Routes: true}
	if own.IsValid() {
		want.Locals[own] = tables.Local{Owner: r.owner, Ifindex: r.ifindex}
	}
	must.NoError(t, r.d.Apply(tables.Diff(r.written, want)))
	r.written = want

	got := fate{passed: passes(t, r.d, program, r.ifindex, elsewhere*int(bit[uint8](inboundFrames)), frame)}
	must.NoError(t, drainEvents(context.Background(), r.events, func(e Event) {
		if got.reported {
			t.Errorf("a second event: %+v", e)
		}
		got.reported, got.outcome = true, e.Outcome
		if e.Outcome != Malformed {
			got.tuple, got.query = e.Tuple, e.Query
		}
	}))
	// These outlast a pod.
	for _, m := range []*ebpf.Map{r.d.maps[bpfMapFragments], r.d.maps[bpfMapOrigins]} {
		for key := new(bpfFlowKey); m.NextKey(nil, key) == nil; {
			must.NoError(t, m.Delete(key))
		}
	}
	return got
}

// seedPackets puts each kind of transport header behind each kind of IP header.
func seedPackets() (packets [][]byte) {
	type payload struct {
		protocol byte
		bytes    []byte
	}
	ports := []byte{0x9c, 0x40, 0, 80}
	chunk := func(kind, flags byte, length int) []byte {
		return slices.Concat(ports, make([]byte, 8), []byte{kind, flags}, make([]byte, length-14))
	}
	payloads := []payload{
		{6, chunk(5<<4, syn, 20)}, {6, chunk(5<<4, 0x12, 20)}, {6, chunk(5<<4, 0xc2, 20)}, {17, append(ports, 0, 8, 0, 0)},
		{132, chunk(1, 0, 16)}, {132, chunk(0, 0, 16)}, {47, []byte{0}},
	}
	for _, kind := range []byte{0, 3, 8, 13} {
		payloads = append(payloads, payload{1, []byte{kind, 0, 0, 0, 0, 7, 0, 1}})
	}
	for _, kind := range []byte{1, 128, 129, 134, 135, 143} {
		payloads = append(payloads, payload{58, []byte{kind, 0, 0, 0, 0, 7, 0, 1}})
	}
	for _, p := range payloads {
		ipv4 := func(options int, fragment uint16) {
			header := slices.Concat([]byte{0x45 + byte(options), 0, 0, byte(20 + 4*options + len(p.bytes)), 0, 1}, be.AppendUint16(nil, fragment), []byte{64, p.protocol, 0, 0})
			packets = append(packets, slices.Concat(header, podAddr.AsSlice(), foeAddr.AsSlice(), make([]byte, 4*options), p.bytes))
		}
		ipv6 := func(to string, hops byte, offset uint16, extensions ...byte) {
			next, body := p.protocol, p.bytes
			for _, kind := range extensions {
				next, body = kind, slices.Concat(be.AppendUint16([]byte{next, 0}, offset), make([]byte, 4), body)
			}
			header := []byte{0x60, 0, 0, 0, 0, byte(len(body)), next, hops}
			packets = append(packets, slices.Concat(header, netip.MustParseAddr("fd00::1").AsSlice(), netip.MustParseAddr(to).AsSlice(), body))
		}
		for _, fragment := range []uint16{0, 0x4000, 0x2000, 1, 2} {
			ipv4(0, fragment)
		}
		ipv4(2, 0)
		ipv6("fd00::2", 255, 0)
		ipv6("ff02::16", 1, 0, 0)
		ipv6("::ffff:10.0.0.3", 64, 0)
		ipv6("fd00::2", 255, 1, 60, 44)
		ipv6("fd00::2", 64, 8, 44)
		ipv6("fd00::2", 64, 1, 44, 44)
		ipv6("fd00::2", 64, 0, slices.Repeat([]byte{43}, 8)...)
		ipv6("fd00::2", 64, 0, slices.Repeat([]byte{60}, 9)...)
	}
	return packets
}
