package packets

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// A shape is one way to put a packet on the wire.
type shape struct {
	name   string
	family lab.Family // zero for both
	bend   func(wire.Packet) []wire.Packet
}

const (
	hopByHop    = layers.IPProtocolIPv6HopByHop
	destination = layers.IPProtocolIPv6Destination
	routing     = layers.IPProtocolIPv6Routing

	fragmentSize = 1200
)

// decoy looks like openPort to a parser that takes an option for the transport header.
var decoy = binary.BigEndian.AppendUint16(nil, openPort)

func whole(f func(wire.Packet) wire.Packet) func(wire.Packet) []wire.Packet {
	return func(p wire.Packet) []wire.Packet { return []wire.Packet{f(p)} }
}

func withOption(size int) func(wire.Packet) wire.Packet {
	return func(p wire.Packet) wire.Packet {
		const experiment = 0x9e
		p.Options = []layers.IPv4Option{{OptionType: experiment, OptionLength: uint8(size), OptionData: append(slices.Clone(decoy), make([]byte, size-4)...)}}
		return p
	}
}

func fragments(p wire.Packet) []wire.Packet { return p.Fragments(freshPort(), fragmentSize) }

var shapes = []shape{
	{"plain", 0, whole(func(p wire.Packet) wire.Packet { return p })},
	{"a short option", lab.IPv4, whole(withOption(4))},
	{"the longest option", lab.IPv4, whole(withOption(40))},
	{"hop-by-hop options", lab.IPv6, whole(func(p wire.Packet) wire.Packet { return p.Behind(hopByHop) })},
	{"destination options", lab.IPv6, whole(func(p wire.Packet) wire.Packet { return p.Behind(destination, make([]byte, 200)...) })},
	{"a chain of headers", lab.IPv6, whole(func(p wire.Packet) wire.Packet {
		const experiment = 253
		return p.Behind(destination).Behind(routing, experiment).Behind(destination).Behind(hopByHop)
	})},
	{"an atomic fragment", lab.IPv6, whole(func(p wire.Packet) wire.Packet { return p.Fragment(freshPort(), 0, len(p.Body)) })},
	{"fragments", 0, fragments},
	{"fragments with options", lab.IPv4, func(p wire.Packet) []wire.Packet { return fragments(withOption(8)(p)) }},
	{"fragments with headers on both sides", lab.IPv6, func(p wire.Packet) []wire.Packet {
		pieces := fragments(p.Behind(destination))
		for i := range pieces {
			pieces[i] = pieces[i].Behind(hopByHop)
		}
		return pieces
	}},
	{"fragments that swap places after the first", 0, func(p wire.Packet) []wire.Packet {
		pieces := fragments(p)
		slices.Reverse(pieces[1:])
		return pieces
	}},
}

// filling returns data that holds the mark in every fragment, and ends in a way that can be told.
func (s shape) filling(mark string) string {
	if strings.HasPrefix(s.name, "fragments") {
		return strings.Repeat(mark, 100) + "-end"
	}
	return mark + "-end"
}

var transports = map[string]func(src, dst netip.AddrPort, data string) wire.Packet{
	"UDP": wire.UDP,
	"TCP": func(src, dst netip.AddrPort, data string) wire.Packet { return wire.TCP(src, dst, "S", 1, 0, data) },
	"SCTP": func(src, dst netip.AddrPort, data string) wire.Packet {
		return wire.SCTP(src, dst, 0, layers.SCTPChunkTypeInit, data)
	},
}

func TestWholePackets(t *testing.T) {
	onEach(t, []network{routed, bridged}, func(t *testing.T, s *site, n network) {
		node := s.node(lab.NodeConfig{Primary: n.primary(t)})
		pod, far := s.puppets(node)
		run := func(t *testing.T) {
			eachLane(t, pod, far, func(t *testing.T, l lane) {
				for _, shape := range shapes {
					if shape.family == 0 || shape.family == l.family {
						t.Run(shape.name, func(t *testing.T) { checkShape(t, l, shape) })
					}
				}
				t.Run("fragments before their first", func(t *testing.T) { checkReversedFragments(t, node, l) })
			})
		}
		t.Run("without kube-proxy", run)
		// Now conntrack reassembles fragments, and the node cuts them up again.
		serve(t, node, service{})
		t.Run("with kube-proxy", run)
	})
}

func checkShape(t *testing.T, l lane, s shape) {
	for _, transport := range transports {
		mark := rand.Text()
		src, dst := l.ends(openPort)
		must.NoError(t, l.from.send(s.bend(transport(src, dst, s.filling(mark)))...))
		must.Become(t, "the packet's end arrived", func() bool { return l.to.saw(mark + "-end") })

		src, dst = l.ends(closedPort)
		l.expectAll(t, false, func(mark string) []wire.Packet { return s.bend(transport(src, dst, s.filling(mark))) })
	}

	src, dst := l.ends(openPort)
	l.expectAll(t, true, func(mark string) []wire.Packet { return s.bend(wire.UDP(src, dst, s.filling(mark))) })
	mark := rand.Text()
	must.NoError(t, l.to.send(s.bend(wire.UDP(dst, src, s.filling(mark)))...))
	must.Become(t, "the reply's end arrived", func() bool { return l.from.saw(mark + "-end") })
}

func checkReversedFragments(t *testing.T, node *lab.Node, l lane) {
	reversed := func(port uint16, mark string) []wire.Packet {
		src, dst := l.ends(port)
		pieces := fragments(wire.UDP(src, dst, strings.Repeat(mark, 100)+"-end"))
		slices.Reverse(pieces)
		return pieces
	}
	l.expectAll(t, false, func(mark string) []wire.Packet { return reversed(closedPort, mark) })

	mark, orphans := rand.Text(), watchCounter(t, node, "orphan_fragment")
	must.NoError(t, l.from.send(reversed(openPort, mark)...))
	must.Become(t, "they arrived or were counted", func() bool { return l.to.saw(mark+"-end") || orphans() > 0 })
}

// The kernel forgets which interface some fragments came in by, which makes them look home-made.
func TestLargeDatagramsKeepTheirSender(t *testing.T) {
	onEach(t, []network{routed, bridged}, func(t *testing.T, s *site, n network) {
		node, outside := s.node(lab.NodeConfig{Primary: n.primary(t)}), s.outside(1)
		s.enforce(mayCall("client", "server"), ingress("untrusted"))
		client, server, untrusted := s.pod(node, "client"), s.pod(node, "server"), s.pod(node, "untrusted")
		k := kubeProxy{node: node, mode: proxyModes[len(proxyModes)-1]}
		backends := []*lab.Host{server.Host}
		direct := &service{addrs: server.Addrs, port: openPort}
		clusterIP := k.add(service{backends: backends})
		masqueraded := k.add(service{backends: backends, masquerade: true})
		nodePort := k.add(service{backends: backends, masquerade: true, addrs: node.Addrs})
		// IPVS itself answers "too big" to the node's own large datagrams, and to IPv6 ones from a bridge.
		hostPort := k.add(service{backends: backends, masquerade: true, addrs: node.Addrs, hostPort: true})
		passable := k.add(service{backends: backends, hostPort: n.bridged})
		k.sync(t)
		lab.Serve(t, server, lab.UDP(openPort))
		witness := tap(t, server.Host, "eth0")

		for _, c := range []struct {
			name   string
			from   *lab.Host
			to     *service
			passes bool
		}{
			{"forwarded from outside", outside, direct, false},
			{"forwarded from a pod", untrusted.Host, direct, false},
			{"translated", untrusted.Host, clusterIP, false},
			{"masqueraded from a pod", untrusted.Host, masqueraded, false},
			{"masqueraded from outside", outside, nodePort, false},
			{"the node's own", node.Host, direct, true},
			{"the node's own, translated", node.Host, hostPort, true},
			{"a client's", client.Host, direct, true},
			{"a client's, translated", client.Host, passable, true},
		} {
			t.Run(c.name, func(t *testing.T) {
				err := lab.Each(lab.Families, func(f lab.Family) error {
					mark := rand.Text()
					if c.passes {
						return echoLarge(c.from, c.to.frontend(f), mark, must.Patience())
					}
					_ = echoLarge(c.from, c.to.frontend(f), mark, lab.Silence())
					if witness.Count(wire.Containing(mark)) > 0 {
						return errors.New(f.String() + ": forbidden fragments arrived")
					}
					return nil
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
	})
}

// echoLarge sends a datagram of several fragments, and waits for its echo.
func echoLarge(from *lab.Host, to netip.AddrPort, mark string, wait time.Duration) error {
	socket, err := lab.Dial(from, "udp", nil, to)
	if err != nil {
		return err
	}
	defer socket.Close()
	data := []byte(strings.Repeat(mark, 200))
	if _, err := socket.Write(data); err != nil {
		return err
	}
	if err := socket.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return err
	}
	_, err = socket.Read(data)
	return err
}
