package fqdn

import (
	"bytes"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

var (
	resolver4, pod4 = netip.MustParseAddrPort("10.96.0.10:53"), netip.MustParseAddrPort("10.244.1.2:4000")
	resolver6, pod6 = netip.MustParseAddrPort("[fd00:96::10]:53"), netip.MustParseAddrPort("[fd00:244::2]:4000")
)

func serialize(t testing.TB, parts ...gopacket.SerializableLayer) []byte {
	t.Helper()
	b := gopacket.NewSerializeBuffer()
	must.NoError(t, gopacket.SerializeLayers(b, gopacket.SerializeOptions{FixLengths: true}, parts...))
	return b.Bytes()
}

// frameOf puts p in a frame that has IP options, and padding after its end.
func frameOf(t testing.TB, p packet) []byte {
	t.Helper()
	ethernet := &layers.Ethernet{SrcMAC: make([]byte, 6), DstMAC: make([]byte, 6), EthernetType: layers.EthernetTypeIPv4}
	padding := []byte("padding")
	if p.from.Is4() {
		ip := &layers.IPv4{
			Version: 4, SrcIP: p.from.AsSlice(), DstIP: p.to.AsSlice(), Protocol: layers.IPProtocol(p.protocol),
			Id: uint16(p.id), FragOffset: uint16(p.offset / 8), Options: slices.Repeat([]layers.IPv4Option{{OptionType: 1}}, 4),
		}
		if p.more {
			ip.Flags = layers.IPv4MoreFragments
		}
		return append(serialize(t, ethernet, ip, gopacket.Payload(p.payload)), padding...)
	}
	ethernet.EthernetType = layers.EthernetTypeIPv6
	ip := &layers.IPv6{Version: 6, SrcIP: p.from.AsSlice(), DstIP: p.to.AsSlice(), NextHeader: layers.IPProtocolIPv6Destination}
	headers := []byte{p.protocol, 0, 1, 4, 0, 0, 0, 0}
	if p.more || p.offset > 0 {
		headers[0] = unix.IPPROTO_FRAGMENT
		headers = append(headers, serialize(t, &layers.IPv6Fragment{
			NextHeader: layers.IPProtocol(p.protocol), FragmentOffset: uint16(p.offset / 8), MoreFragments: p.more, Identification: p.id,
		})...)
	}
	return append(serialize(t, ethernet, ip, gopacket.Payload(append(headers, p.payload...))), padding...)
}

func packetOf(t testing.TB, s segment) packet {
	t.Helper()
	var header gopacket.SerializableLayer = &layers.UDP{SrcPort: layers.UDPPort(s.from.Port()), DstPort: layers.UDPPort(s.to.Port())}
	if s.protocol == unix.IPPROTO_TCP {
		header = &layers.TCP{
			SrcPort: layers.TCPPort(s.from.Port()), DstPort: layers.TCPPort(s.to.Port()), Seq: s.seq, SYN: s.syn, FIN: s.end, ACK: true,
			Options: []layers.TCPOption{{OptionType: layers.TCPOptionKindTimestamps, OptionData: make([]byte, 8)}},
		}
	}
	return packet{from: s.from.Addr(), to: s.to.Addr(), protocol: s.protocol, payload: serialize(t, header, gopacket.Payload(s.payload))}
}

func fragmentsOf(whole packet, id uint32, size int) (fragments []packet) {
	for offset := 0; offset < len(whole.payload); offset += size {
		p, end := whole, min(offset+size, len(whole.payload))
		p.id, p.offset, p.more, p.payload = id, uint32(offset), end < len(whole.payload), whole.payload[offset:end]
		fragments = append(fragments, p)
	}
	return fragments
}

func segments(payload []byte) []segment {
	return []segment{
		{protocol: unix.IPPROTO_UDP, from: resolver4, to: pod4, payload: payload},
		{protocol: unix.IPPROTO_UDP, from: resolver6, to: pod6, payload: payload},
		{protocol: unix.IPPROTO_TCP, from: resolver4, to: pod4, payload: payload, seq: 7, syn: true},
		{protocol: unix.IPPROTO_TCP, from: resolver6, to: pod6, payload: payload, seq: 1 << 31, end: true},
	}
}

func (all buffers) read(frame []byte) (segment, bool) {
	p, ok := parseFrame(frame)
	if !ok {
		return segment{}, false
	}
	return parseSegment(all.defragment(p))
}

func TestFramesAreReadPastOptionsAndWithoutPadding(t *testing.T) {
	for _, want := range segments([]byte("a message")) {
		if got, ok := (buffers{}).read(frameOf(t, packetOf(t, want))); !ok || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestTheLastFragmentToArriveYieldsTheWhole(t *testing.T) {
	for _, want := range segments(bytes.Repeat([]byte("0123456789"), 12)) {
		for _, order := range [][]int{{0, 1, 2, 3}, {0, 3, 2, 1}, {0, 2, 2, 3, 1}} {
			all, whole := buffers{}, packetOf(t, want)
			fragments := fragmentsOf(whole, 7, 40)
			unrelated := fragmentsOf(whole, 8, 40)[1]
			unrelated.payload = make([]byte, 40)
			for i, n := range order {
				got, ok := all.read(frameOf(t, fragments[n]))
				switch last := i == len(order)-1; {
				case ok != (i == 0 || last), ok && !bytes.HasPrefix(want.payload, got.payload), last && !reflect.DeepEqual(got, want):
					t.Errorf("order %v, step %d: got %+v, %t", order, i, got, ok)
				}
				all.read(frameOf(t, unrelated))
			}
			if len(all) != 0 {
				t.Errorf("order %v left a buffer", order)
			}
		}
	}
}

// FuzzFrames feeds frames one after another through all that the snooper does with their bytes.
func FuzzFrames(f *testing.F) {
	message := pack(f, answer(f, "a.test.", "a.test. 9 CNAME b.test.", "b.test. 9 A 192.0.2.1"))
	for _, s := range segments(message) {
		if s.protocol == unix.IPPROTO_TCP {
			s.payload = framed(message)
		}
		whole := packetOf(f, s)
		fragments := fragmentsOf(whole, 7, 56)
		f.Add(frameOf(f, fragments[0]), frameOf(f, fragments[1]), frameOf(f, whole))
	}
	f.Fuzz(func(t *testing.T, a, b, c []byte) {
		fragments, streams := buffers{}, buffers{}
		for _, frame := range [][]byte{a, b, c} {
			sent := slices.Clone(frame)
			if s, ok := fragments.read(frame); ok {
				for _, message := range append(streams.messages(s), s.payload) {
					readAnswer(message)
					if len(message) > len(a)+len(b)+len(c) {
						t.Errorf("a message of %d bytes came from less", len(message))
					}
				}
			}
			if !bytes.Equal(frame, sent) {
				t.Error("reading changed a frame that the pod has yet to get")
			}
		}
	})
}
