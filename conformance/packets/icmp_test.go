package packets

import (
	"io"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

func TestICMP(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		pod, far := s.puppets(s.node(lab.NodeConfig{}))
		eachLane(t, pod, far, func(t *testing.T, l lane) {
			t.Run("errors pass only if they quote a flow", func(t *testing.T) { checkErrors(t, l) })
			t.Run("a rule with ports admits no other ICMP or protocol", func(t *testing.T) {
				for _, build := range portless(l) {
					l.expect(t, false, build)
				}
			})
		})

		t.Run("discovery does not cross the node", func(t *testing.T) {
			for _, l := range []lane{{pod, far, lab.IPv6}, {far, pod, lab.IPv6}} {
				for kind := uint8(130); kind <= 137; kind++ {
					l.expect(t, false, func(mark string) wire.Packet {
						p := wire.ICMP(l.src(), l.dst(), wire.Message{Type6: kind}, 0, []byte(mark))
						p.HopLimit = 255
						return p
					})
				}
			}
		})

		t.Run("an error about a flow goes only to that flow's peer", func(t *testing.T) {
			other := deafPuppet(t, s.outside(2))
			s.enforce(isolated("puppet", hosts(far.Host, other.Host)))
			for _, f := range lab.Families {
				reply := lane{pod, far, f}.converse(t, openPort)
				l := lane{pod, other, f}
				l.expect(t, false, func(mark string) wire.Packet {
					return wire.ICMP(l.src(), l.dst(), wire.PortUnreachable, 0, reply(mark).Bytes())
				})
			}
		})

		s.enforce(isolated("puppet", hosts(far.Host).anyPort()))
		t.Run("a rule without ports admits them", func(t *testing.T) {
			eachLane(t, pod, far, func(t *testing.T, l lane) {
				for _, build := range portless(l) {
					l.expect(t, true, build)
				}
			})
		})
	})
}

func portless(l lane) []func(mark string) wire.Packet {
	message := func(m wire.Message) func(string) wire.Packet {
		return func(mark string) wire.Packet {
			// The identifier is openPort, in case it were taken for a port.
			return wire.ICMP(l.src(), l.dst(), m, openPort<<16|openPort, []byte(mark))
		}
	}
	return []func(string) wire.Packet{
		message(wire.EchoRequest), message(wire.EchoReply), message(wire.Message{Type4: 13, Type6: 139}),
		func(mark string) wire.Packet { return experimental(l.src(), l.dst(), string(decoy)+string(decoy)+mark) },
	}
}

func checkErrors(t *testing.T, l lane) {
	complain := func(passes bool, m wire.Message, quote []byte) {
		t.Helper()
		l.back().expect(t, passes, func(mark string) wire.Packet {
			return wire.ICMP(l.dst(), l.src(), m, 1280, append(quote[:len(quote):len(quote)], mark...))
		})
	}
	for _, transport := range transports {
		src, dst := l.ends(openPort)
		// The flow is still unanswered, as when a first packet is refused.
		l.expect(t, true, func(mark string) wire.Packet { return transport(src, dst, mark) })
		sent := transport(src, dst, "")
		for _, m := range []wire.Message{wire.PortUnreachable, wire.TooBig, wire.TimeExceeded, wire.ParameterProblem} {
			complain(true, m, sent.Bytes())
		}
		complain(false, wire.TooBig, transport(netip.AddrPortFrom(src.Addr(), freshPort()), dst, "").Bytes())
		complain(false, wire.TooBig, transport(src, netip.AddrPortFrom(dst.Addr(), heldPort), "").Bytes())
		complain(false, wire.TooBig, transport(src, netip.AddrPortFrom(dst.Addr().Next(), openPort), "").Bytes())
		complain(false, wire.TooBig, sent.Bytes()[:8])
	}

	src, dst := l.ends(closedPort)
	l.expect(t, false, func(mark string) wire.Packet { return wire.UDP(src, dst, mark) })
	complain(false, wire.PortUnreachable, wire.UDP(src, dst, "").Bytes())
}

func TestUploadAcrossANarrowerLink(t *testing.T) {
	const narrowMTU = 1300
	onEach(t, affordable(routed, bridged), func(t *testing.T, s *site, n network) {
		node := s.node(lab.NodeConfig{Primary: n.primary(t)})
		direct, backend := s.outside(1), s.outside(2)
		s.enforce(ingress("client"), egress("client", hosts(direct, backend)))
		client := s.pod(node, "client")
		for _, addr := range append(direct.Addrs, backend.Addrs...) {
			must.NoError(t, s.Router.Do(func() error {
				routes, err := netlink.RouteGet(addr.AsSlice())
				if err != nil {
					return err
				}
				return netlink.RouteReplace(&netlink.Route{Dst: lab.IPNet(alone(addr)), Gw: routes[0].Gw, MTU: narrowMTU, MTULock: true})
			}))
		}
		k := kubeProxy{node: node, mode: proxyModes[len(proxyModes)-1]}
		svc := k.add(service{backends: []*lab.Host{backend}, targetPort: heldPort, masquerade: true})
		k.sync(t)

		for _, f := range lab.Families {
			for _, c := range []lab.Pair{
				s.connectTCP(client.Host, direct, at(direct, f, heldPort)),
				s.connectTCP(client.Host, backend, svc.frontend(f)),
			} {
				upload(t, c, 1<<20)
				if mtu := pathMTU(t, c); mtu != narrowMTU {
					t.Errorf("%s: the pod takes the path's MTU for %d, want %d", c, mtu, narrowMTU)
				}
			}
		}
	})
}

func upload(t *testing.T, c lab.Pair, size int) {
	t.Helper()
	go func() { _, _ = c.Client.Write(make([]byte, size)) }()
	must.NoError(t, c.Server.SetReadDeadline(time.Now().Add(must.Patience())))
	if n, err := io.CopyN(io.Discard, c.Server, int64(size)); err != nil {
		t.Errorf("%s: only %d of %d bytes arrived: %v", c, n, size, err)
	}
}

func pathMTU(t *testing.T, c lab.Pair) uint32 {
	t.Helper()
	raw, err := c.Client.(syscall.Conn).SyscallConn()
	must.NoError(t, err)
	var info *unix.TCPInfo
	must.NoError(t, raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) }))
	must.NoError(t, err)
	return info.Pmtu
}
