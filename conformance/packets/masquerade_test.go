package packets

import (
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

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
