package packets

import (
	"bytes"
	"crypto/rand"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

func TestAPodSendsOnlyFromItsOwnAddresses(t *testing.T) {
	onEach(t, affordable(routed, bridged), func(t *testing.T, s *site, n network) {
		node := s.node(lab.NodeConfig{Primary: n.primary(t), Flags: []string{"--routing-namespaces=vpn"}})
		far := deafPuppet(t, s.outside(1))
		// The forger is not isolated: the check must hold for every pod.
		s.enforce(egress("vpn/gateway", hosts(far.Host)))
		forger := deafPuppet(t, s.pod(node, "forger").Host)
		victim := deafPuppet(t, s.pod(node, "victim").Host)
		gateway := deafPuppet(t, s.pod(node, "vpn/gateway").Host)
		remote := &lab.Host{Addrs: []netip.Addr{netip.MustParseAddr("192.0.2.9"), netip.MustParseAddr("2001:db8:9::9")}}

		for _, f := range lab.Families {
			from := func(src *lab.Host, port uint16) func(string) wire.Packet {
				return func(mark string) wire.Packet { return wire.UDP(at(src, f, freshPort()), at(far.Host, f, port), mark) }
			}
			victimsFlow := lane{far, victim, f}.converse(t, openPort)
			forgeries := []func(string) wire.Packet{from(victim.Host, openPort), from(node.Host, openPort), from(remote, openPort), victimsFlow}
			spoofed := watchCounter(t, node, "spoofed")
			for _, forgery := range forgeries {
				lane{forger, far, f}.expect(t, false, forgery)
			}
			if got := spoofed(); got != uint64(len(forgeries)) {
				t.Errorf("%s: %d packets were counted as spoofed, want %d", f, got, len(forgeries))
			}

			// A pod that routes is exempt from the check, and not from policy.
			lane{gateway, far, f}.expect(t, true, from(remote, openPort))
			lane{gateway, far, f}.expect(t, false, from(remote, closedPort))
		}

		t.Run("nor does it pose as a router", func(t *testing.T) {
			const advertisement, redirect = 134, 137
			mark, spoofed := rand.Text(), watchCounter(t, node, "spoofed")
			for _, kind := range []uint8{advertisement, redirect} {
				p := wire.ICMP(linkLocal, victim.Addr(lab.IPv6), wire.Message{Type6: kind}, 0, []byte(mark))
				p.HopLimit = 255
				must.NoError(t, forger.SendIP(victim.MAC(), p))
			}
			lane{forger, victim, lab.IPv6}.flush(t)
			if victim.saw(mark) || spoofed() != 2 {
				t.Errorf("arrived = %v, and %d of 2 were counted as spoofed", victim.saw(mark), spoofed())
			}
		})

		if n.bridged {
			t.Run("nor do link-local addresses hide it from a selector", func(t *testing.T) {
				send := func() string {
					mark := rand.Text()
					src, dst := netip.AddrPortFrom(linkLocal, freshPort()), netip.AddrPortFrom(linkLocal.Next(), openPort)
					must.NoError(t, forger.SendIP(victim.MAC(), wire.UDP(src, dst, mark)))
					return mark
				}
				before := send()
				must.Become(t, "the datagram arrived", func() bool { return victim.saw(before) })
				s.enforce(noPodsToVictim)
				after := send()
				lane{far, victim, lab.IPv6}.flush(t)
				if victim.saw(after) {
					t.Error("it passed the Deny rule")
				}
			})
		}
	})
}

var linkLocal = netip.MustParseAddr("fe80::1234")

const noPodsToVictim = `
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: no-pods}
spec:
  tier: Admin
  priority: 1
  subject: {pods: {namespaceSelector: {}, podSelector: {matchLabels: {app: victim}}}}
  ingress: [{action: Deny, from: [{namespaces: {}}]}]
`

// priorityTag is a VLAN tag for IPv4 that a receiver without VLANs takes off and ignores.
var priorityTag = []byte{0, 0, 8, 0}

type frame struct {
	name      string
	etherType uint16
	payload   []byte
}

// malformedFrames would all be admitted by their ports, if they had any that can be trusted.
func malformedFrames(from, to *lab.Host, mark string) []frame {
	udp := func(f lab.Family) wire.Packet { return wire.UDP(at(from, f, freshPort()), at(to, f, openPort), mark) }
	syn := func(f lab.Family) wire.Packet {
		return wire.TCP(at(from, f, freshPort()), at(to, f, openPort), "S", 1, 0, mark)
	}
	of := func(name string, p wire.Packet) frame { return frame{name, p.EtherType(), p.Bytes()} }
	edited := func(name string, p wire.Packet, edit func([]byte) []byte) frame {
		return frame{name, p.EtherType(), edit(p.Bytes())}
	}
	first := func(b byte) func([]byte) []byte { return func(p []byte) []byte { p[0] = b; return p } }
	cut := func(p wire.Packet, size int) wire.Packet { p.Body = p.Body[:size]; return p }

	endless := udp(lab.IPv6)
	for range 40 {
		endless = endless.Behind(destination)
	}
	mapped := udp(lab.IPv6)
	mapped.Src = netip.AddrFrom16(from.Addr(lab.IPv4).As16())
	twice := udp(lab.IPv6)
	twice = twice.Fragment(1, 0, len(twice.Body))

	return []frame{
		edited("half an IPv4 header", udp(lab.IPv4), func(p []byte) []byte { return p[:12] }),
		edited("half an IPv6 header", udp(lab.IPv6), func(p []byte) []byte { return p[:24] }),
		edited("an IPv4 header that claims 16 bytes", udp(lab.IPv4), first(0x44)),
		edited("an IPv4 header longer than its packet", udp(lab.IPv4), first(0x4f)),
		edited("version 6 in an IPv4 frame", udp(lab.IPv4), first(0x65)),
		edited("version 4 in an IPv6 frame", udp(lab.IPv6), first(0x40)),
		of("half a UDP header", cut(udp(lab.IPv4), 4)),
		of("half a TCP header", cut(syn(lab.IPv6), 12)),
		of("an IPv4 first fragment without TCP's flags", syn(lab.IPv4).Fragment(1, 0, 8)),
		of("an IPv6 first fragment without TCP's flags", syn(lab.IPv6).Fragment(1, 0, 8)),
		of("a fragment that overwrites TCP's flags", syn(lab.IPv4).Fragment(1, 8, 40)),
		of("a first fragment that ends before the ports", udp(lab.IPv6).Behind(destination).Fragment(1, 0, 8)),
		of("an extension header longer than its packet", cut(udp(lab.IPv6).Behind(destination, make([]byte, 100)...), 16)),
		of("forty extension headers", endless),
		of("two fragment headers", twice.Fragment(2, 0, len(twice.Body))),
		of("an IPv4 source in an IPv6 packet", mapped),
		{"a protocol that is neither IP nor ARP", unix.ETH_P_MPLS_UC, udp(lab.IPv4).Bytes()},
		{"two VLAN tags", unix.ETH_P_8021Q, slices.Concat([]byte{0, 0, 0x81, 0}, priorityTag, udp(lab.IPv4).Bytes())},
	}
}

// A bridge without br_netfilter hands on any frame, so only Latch can stop these.
func TestMalformedPacketsAreDroppedAndCounted(t *testing.T) {
	onEach(t, []network{unfilteredBridge}, func(t *testing.T, s *site, n network) {
		node := s.node(lab.NodeConfig{Primary: n.primary(t)})
		s.enforce(isolated("protected", blocks("0.0.0.0/0", "::/0")))
		protected := deafPuppet(t, s.pod(node, "protected").Host)

		// The far end is a port of the bridge that is no pod.
		neighbour := s.NewHost("neighbour")
		neighbour.Addrs = []netip.Addr{netip.MustParseAddr("10.244.1.250"), netip.MustParseAddr("fd00:244:1::250")}
		must.NoError(t, lab.Veth(node, "port0", neighbour, "eth0"))
		must.NoError(t, node.Link("cni0", func(bridge netlink.Link) error {
			return netlink.LinkSetMaster(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "port0"}}, bridge)
		}))
		far := &puppet{Host: neighbour, Tap: tap(t, neighbour, "eth0"), gateway: protected.MAC()}
		protected.gateway = far.MAC()

		for name, l := range map[string]lane{"out": {protected, far, lab.IPv4}, "in": {far, protected, lab.IPv4}} {
			t.Run("a VLAN tag hides nothing "+name, func(t *testing.T) {
				mark := rand.Text()
				src, dst := l.ends(closedPort)
				must.NoError(t, l.from.Send(l.from.gateway, unix.ETH_P_8021Q, slices.Concat(priorityTag, wire.UDP(src, dst, mark).Bytes())))
				l.flush(t)
				if l.to.saw(mark) {
					t.Error("it arrived")
				}
			})
			for _, f := range malformedFrames(l.from.Host, l.to.Host, rand.Text()) {
				t.Run(f.name+" "+name, func(t *testing.T) {
					malformed := watchCounter(t, node, "malformed")
					// Not its first bytes, since a VLAN tag is taken off on the way.
					arrivals := func() int {
						return l.to.Count(func(frame []byte) bool { return bytes.HasSuffix(frame, f.payload[4:]) })
					}
					before := arrivals()
					must.NoError(t, l.from.Send(l.from.gateway, f.etherType, f.payload))
					l.flush(t)
					if arrivals() > before {
						t.Error("it arrived")
					}
					if got := malformed(); got != 1 {
						t.Errorf("it was counted as malformed %d times", got)
					}
				})
			}
		}
	})
}
