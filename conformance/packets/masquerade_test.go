package packets

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

func TestAMasqueradedConnectionIsItsTrueClients(t *testing.T) {
	onEach(t, affordable(routed, unfilteredBridge), func(t *testing.T, s *site, n network) {
		node := s.node(lab.NodeConfig{Primary: n.primary(t), NoLatch: true, NoDaemon: true})
		s.enforce(ingress("server", pods("client")))
		client, server := s.pod(node, "client"), s.pod(node, "server")
		svc := serve(t, node, service{backends: []*lab.Host{server.Host}, targetPort: heldPort, masquerade: true})
		adopted := s.holdVia(client.Host, svc)
		node.Start()
		must.Become(t, "both pods are adopted", func() bool { return status(t, node).GetAdopted() == 2 })
		evaluated := s.holdVia(client.Host, svc)
		held := append(adopted, evaluated...)
		held.ExpectAlive(t)

		// Both name the pod, with the port that it sent from.
		expectClients := func(command string, pairs lab.Pairs) {
			must.Eventually(t, func() error {
				out := node.Ctl(command, "--from", client.Name, "--direction", "ingress", "-o", "json")
				for _, c := range pairs {
					port := netip.MustParseAddrPort(c.Client.LocalAddr().String()).Port()
					if !strings.Contains(strings.ReplaceAll(out.Stdout, " ", ""), fmt.Sprint(`"port":`, port)) {
						return fmt.Errorf("latchctl %s lacks %s: %s", command, c, out)
					}
				}
				return nil
			})
		}
		expectClients("conntrack", held)
		expectClients("flows", evaluated)

		s.relabel(client, "former")
		held.ExpectCut(t, true)
		s.relabel(client, "client")
		lab.Expect(t, serve(t, node, service{backends: []*lab.Host{server.Host}, masquerade: true}).expect(client.Host, lab.Allowed))
	})
}

// drawnPort is the source port that drawOnePort gives to every client of heldPort.
const drawnPort = 5555

// drawOnePort makes certain what is otherwise chance: that after a flush the next client gets the last one's port.
func drawOnePort(t *testing.T, node *lab.Node, gateways []netip.Addr) {
	t.Helper()
	must.NoError(t, node.Do(func() error {
		var nft nftables.Conn
		for i, family := range []nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6} {
			table := nft.AddTable(&nftables.Table{Family: family, Name: "draw"})
			chain := nft.AddChain(&nftables.Chain{
				Table: table, Name: "postrouting", Type: nftables.ChainTypeNAT,
				Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityFilter,
			})
			for _, protocol := range []uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
				nft.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(sentTo(protocol, heldPort),
					&expr.Immediate{Register: 1, Data: gateways[i].AsSlice()},
					&expr.Immediate{Register: 2, Data: binaryutil.BigEndian.PutUint16(drawnPort)},
					&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(family), RegAddrMin: 1, RegProtoMin: 2})})
			}
		}
		return nft.Flush()
	}))
}

func sentTo(protocol uint8, port uint16) []expr.Any {
	return []expr.Any{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Register: 1, Data: []byte{protocol}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
		&expr.Cmp{Register: 1, Data: binaryutil.BigEndian.PutUint16(port)},
	}
}

func TestWhoeverDrawsAnothersPortGetsNothingWithIt(t *testing.T) {
	onEach(t, affordable(routed, unfilteredBridge), func(t *testing.T, s *site, n network) {
		node, outsider := s.node(lab.NodeConfig{Primary: n.primary(t)}), s.outside(1)
		var gateways lab.Host
		for _, cidr := range node.PodCIDRs {
			gateways.Addrs = append(gateways.Addrs, cidr.Addr().Next())
		}
		s.enforce(ingress("server", pods("client")), egress("server", hosts(&gateways).anyPort()))
		client, server := s.pod(node, "client"), s.pod(node, "server")
		svc := serve(t, node, service{addrs: node.Addrs, backends: []*lab.Host{server.Host}, targetPort: heldPort})
		drawOnePort(t, node, gateways.Addrs)
		atServer, atOutsider := tap(t, server.Host, "eth0"), tap(t, outsider, "eth0")
		denied := watchCounter(t, node, "denied")
		// intrude returns once the outsider's first packet has been denied.
		intrude := func(f lab.Family, build func(src, dst netip.AddrPort) wire.Packet) {
			t.Helper()
			flushConntrack(t, node)
			before := denied()
			must.NoError(t, newPuppet(t, outsider).send(build(at(outsider, f, freshPort()), svc.frontend(f))))
			must.Become(t, "the outsider is denied", func() bool { return denied() > before })
		}
		mark := rand.Text()
		syn := func(src, dst netip.AddrPort) wire.Packet { return wire.TCP(src, dst, "S", 1, 0, "") }
		datagram := func(src, dst netip.AddrPort) wire.Packet { return wire.UDP(src, dst, mark+"!") }

		for _, f := range lab.Families {
			for _, sender := range []*lab.Host{client.Host, node.Host, server.Host} {
				flushConntrack(t, node)
				c := s.connectTCP(sender, server.Host, svc.frontend(f))
				if seen := c.Server.RemoteAddr().String(); seen != at(&gateways, f, drawnPort).String() {
					t.Fatalf("%s arrived from %s", sender.Name, seen)
				}
				intrude(f, syn)
				before := denied()
				_, err := c.Server.Write([]byte(mark))
				must.NoError(t, err)
				heard := func() bool { return atOutsider.Count(wire.Containing(mark)) > 0 }
				must.Become(t, "the server's segment is evaluated", func() bool { return denied() > before || heard() })
				if heard() {
					t.Fatalf("over %s, the outsider heard the connection of %s", f, sender.Name)
				}
				must.NoError(t, errors.Join(c.Server.(*net.TCPConn).SetLinger(0), c.Client.(*net.TCPConn).SetLinger(0)))
				c.Close()
			}

			// The pod has called the node, from the port that it serves.
			flushConntrack(t, node)
			own, gateway := at(server.Host, f, heldPort), at(&gateways, f, drawnPort)
			echo := lab.Serve(t, node, lab.UDP(drawnPort))
			call, err := lab.Dial(server.Host, "udp", net.UDPAddrFromAddrPort(own), gateway)
			must.NoError(t, err)
			must.NoError(t, errors.Join(lab.Say(call, call, must.Patience()), call.Close(), echo.Close()))
			intrude(f, datagram)

			// A client's flow is cut, and the node then sends on its ports.
			flushConntrack(t, node)
			c := lab.Connect(t, client, server, lab.UDP(heldPort), svc.frontend(f))
			s.relabel(client, "former")
			before := denied()
			_, err = c.Client.Write([]byte(mark + "!"))
			must.NoError(t, err)
			must.Become(t, "the flow is cut", func() bool { return denied() > before })
			flushConntrack(t, node)
			probe, err := lab.Dial(node.Host, "udp", net.UDPAddrFromAddrPort(gateway), own)
			must.NoError(t, err)
			must.NoError(t, errors.Join(lab.Say(probe, c.Server, must.Patience()), probe.Close()))
			s.relabel(client, "client")
		}
		if atServer.Count(wire.Containing(mark+"!")) > 0 {
			t.Error("a forbidden datagram arrived")
		}
	})
}

// Once conntrack has forgotten a flow, masquerade may give its address and port to another sender.
func TestAMasqueradedSenderInheritsNoFlow(t *testing.T) {
	// Masquerade picks at random among 64,512 ports, so in each round about four forbidden datagrams meet a flow.
	const flows, attempts = 500, 500
	onEach(t, []network{routed, bridged, unfilteredBridge}, func(t *testing.T, s *site, n network) {
		node, outsider := s.node(lab.NodeConfig{Primary: n.primary(t)}), s.outside(1)
		s.enforce(ingress("protected"), egress("protected"))
		protected, neighbour := s.pod(node, "protected").Host, s.pod(node, "neighbour").Host
		untagged := s.pod(node, "untagged")
		addLaterClassifier(t, untagged)
		svc := serve(t, node, service{addrs: node.Addrs, backends: []*lab.Host{protected}, masquerade: true})
		lab.Expect(t, svc.expect(node.Host, lab.Allowed), svc.expect(protected, lab.Allowed))
		lab.Expect(t, svc.expect(outsider, lab.Dropped), svc.expect(neighbour, lab.Dropped))

		for _, sender := range []*lab.Host{node.Host, protected} {
			for _, f := range lab.Families {
				arrivals := tap(t, protected, "eth0")
				// The last datagram is the sender's, so all before it have been evaluated when it arrives.
				send := func(from *lab.Host, count int, text string) {
					last := rand.Text()
					scatter(t, from, svc.frontend(f), count, text)
					scatter(t, sender, svc.frontend(f), 1, last)
					must.Eventually(t, func() error {
						if arrivals.Count(wire.Containing(last)) == 0 {
							return fmt.Errorf("over %s, a datagram from %s did not arrive", f, sender.Name)
						}
						return nil
					})
				}
				for _, other := range []struct {
					from *lab.Host
					size int
				}{{outsider, 0}, {outsider, fragmented}, {neighbour, 0}, {untagged.Host, fragmented}} {
					mark := rand.Text()
					send(sender, flows, "allowed")
					flushConntrack(t, node)
					send(other.from, attempts, mark+strings.Repeat(" ", other.size))
					if n := arrivals.Count(wire.Containing(mark)); n > 0 {
						t.Errorf("over %s, %d datagrams of %s, padded by %d, rode on flows of %s", f, n, other.from.Name, other.size, sender.Name)
					}
				}
			}
		}
	})
}

// scatter sends datagrams, each from a socket of its own.
func scatter(t *testing.T, from *lab.Host, to netip.AddrPort, count int, text string) {
	t.Helper()
	must.NoError(t, from.Do(func() error {
		for range count {
			socket, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
			if err != nil {
				return err
			}
			_, err = socket.Write([]byte(text))
			socket.Close()
			if err != nil {
				return err
			}
		}
		return nil
	}))
}
