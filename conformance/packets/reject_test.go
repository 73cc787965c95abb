package packets

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

var rejecting = lab.Labels{"latch-deny": "reject"}

// expectRefused is for ports that have servers, so that a refusal can only be Latch's.
func expectRefused(t *testing.T, expectations ...lab.Expectation) {
	t.Helper()
	for _, e := range expectations {
		for _, port := range e.Ports {
			lab.Serve(t, e.To, port)
		}
	}
	// A daemon that is starved for a second leaves a packet unanswered, and only TCP sends it again.
	if err := lab.Verify(expectations...); err != nil {
		t.Logf("trying again: %v", err)
		lab.Expect(t, expectations...)
	}
}

func TestARejectedConnectionFailsOnEachPath(t *testing.T) {
	onEach(t, []network{routed, bridged, overlay}, func(t *testing.T, s *site, n network) {
		node, farNode, outsider := s.node(lab.NodeConfig{Primary: n.primary(t)}), s.plainNode(n.primary(t)), s.outside(1)
		n.join(t, node, farNode)
		s.Namespace("default", rejecting)
		s.enforce(isolated("subject", pods("friend")), isolated("quiet/dropper"))
		subject, friend, near, far := s.pod(node, "subject"), s.pod(node, "friend"), s.pod(node, "near"), s.pod(farNode, "far")
		dropper := s.pod(node, "quiet/dropper")
		ports := append([]lab.Port{lab.Ping}, open...)
		for _, other := range []lab.Peer{near, far, farNode, outsider} {
			expectRefused(t, lab.Refuse(subject, other, ports...), lab.Refuse(other, subject, ports...))
		}
		expectRefused(t, lab.Refuse(subject, node, open...))
		lab.Expect(t, lab.Allow(subject, friend, open...), lab.Deny(near, dropper, open...), lab.Deny(dropper, near, open...))

		for _, mode := range []proxy.Mode{proxy.IPTables, proxy.NFTables} {
			k := &kubeProxy{node: node, mode: mode}
			toNear, toFar, toSubject := k.add(backedBy(near.Host)), k.add(backedBy(far.Host)), k.add(backedBy(subject.Host))
			nodePort := k.add(service{addrs: node.Addrs, backends: []*lab.Host{subject.Host}, masquerade: true})
			k.sync(t)
			expectRefused(t, toNear.expect(subject.Host, lab.Refused), toFar.expect(subject.Host, lab.Refused),
				toSubject.expect(near.Host, lab.Refused), nodePort.expect(outsider, lab.Refused))
		}

		node.Kill()
		lab.Expect(t, lab.Deny(subject, near, open...), lab.Deny(near, subject, open...))
	})
}

func TestANamespacesLabelOverridesTheDefaultWhileItsPodsRun(t *testing.T) {
	t.Parallel()
	s := newSite(t, bestHooks)
	node := s.node(lab.NodeConfig{Flags: []string{"--deny-action=reject"}})
	s.enforce(isolated("subject"))
	subject, near := s.pod(node, "subject"), s.pod(node, "near")
	for _, value := range []string{"drop", "Reject", "DROP", "no-such-action"} {
		s.Namespace("default", lab.Labels{"latch-deny": value})
		if strings.EqualFold(value, "drop") {
			lab.Expect(t, lab.Deny(subject, near, open...), lab.Deny(near, subject, open...))
		} else {
			expectRefused(t, lab.Refuse(subject, near, open...), lab.Refuse(near, subject, open...))
		}
	}
}

func TestACutResetsBothEnds(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node, farNode := s.node(lab.NodeConfig{Flags: []string{"--deny-action=reject"}}), s.plainNode(lab.PTP)
		subject, peer := s.pod(node, "subject"), s.pod(farNode, "peer")
		svc := serve(t, node, service{backends: []*lab.Host{peer.Host}, targetPort: heldPort})
		var held lab.Pairs
		for _, f := range lab.Families {
			for _, c := range []lab.Pair{
				s.connectTCP(subject.Host, peer.Host, at(peer.Host, f, heldPort)), s.connectTCP(peer.Host, subject.Host, at(subject.Host, f, heldPort)),
				s.connectTCP(subject.Host, peer.Host, svc.frontend(f)),
			} {
				held = append(held, c)
			}
			serverFirst := s.connectTCP(subject.Host, peer.Host, svc.frontend(f))
			held = append(held, lab.Pair{Client: serverFirst.Server, Server: serverFirst.Client})
		}
		s.enforce(isolated("subject"))
		must.NoError(t, lab.Each(held, func(c lab.Pair) error {
			must.Get(c.Client.Write([]byte("late")))
			for _, end := range []net.Conn{c.Client, c.Server} {
				_ = end.SetReadDeadline(time.Now().Add(must.Patience()))
				if n, err := end.Read(make([]byte, 8)); !errors.Is(err, unix.ECONNRESET) {
					return fmt.Errorf("%s: at %s, read %d bytes and %w", c, end.LocalAddr(), n, err)
				}
			}
			return nil
		}))
	})
}

func TestWhatIsNeverRefused(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node, farNode := s.node(lab.NodeConfig{}), s.plainNode(lab.PTP)
		s.Namespace("default", rejecting)
		s.enforce(isolated("subject", pods("newcomer")))
		subject := s.pod(node, "subject")

		// This pod's node has yet to publish its address.
		newcomer := farNode.NewPod(spec("newcomer"))
		must.NoError(t, newcomer.Add())
		lab.Expect(t, lab.Deny(newcomer, subject, open...), lab.Deny(subject, newcomer, open...))
		must.NoError(t, newcomer.Publish())
		s.settle()
		lab.Expect(t, lab.Allow(newcomer, subject, open...))

		own, victim, outsider := deafPuppet(t, subject.Host), deafPuppet(t, s.pod(node, "victim").Host), deafPuppet(t, s.outside(1))
		for i, f := range lab.Families {
			const silent, answered = 41001, 41002
			to, back := at(outsider.Host, f, closedPort), at(own.Host, f, closedPort)
			broadcast := map[lab.Family]string{lab.IPv4: "255.255.255.255", lab.IPv6: "ff02::1"}[f]
			quoted := wire.UDP(to, at(own.Host, f, silent), "").Bytes()
			must.NoError(t, own.send(
				wire.TCP(at(own.Host, f, silent), to, "R", 1, 0, ""),
				wire.ICMP(own.Addr(f), to.Addr(), wire.Message{Type4: 3, Code4: 3, Type6: 1, Code6: 4}, 0, quoted),
				wire.UDP(at(own.Host, f, silent), netip.AddrPortFrom(netip.MustParseAddr(broadcast), closedPort), ""),
				wire.TCP(at(victim.Host, f, silent), to, "S", 1, 0, "")))
			must.NoError(t, outsider.send(wire.TCP(at(victim.Host, f, silent), back, "S", 1, 0, "")))
			// The daemon answers in order, so this refusal would follow the others.
			must.NoError(t, outsider.send(wire.TCP(at(outsider.Host, f, answered), back, "S", 1, 0, "")))
			must.Become(t, "the last packet is refused", func() bool { return outsider.Count(wire.Refusing) > i })
			if n := own.Count(wire.Refusing) + victim.Count(wire.Refusing); n > 0 {
				t.Errorf("over %s, %d packets were answered that must not be", f, n)
			}
		}
	})
}

func TestADeniedFloodDrawsOnlyTheStatedRate(t *testing.T) {
	t.Parallel()
	const perSecond, sent = 100, 2000
	s := newSite(t, bestHooks)
	node := s.node(lab.NodeConfig{Flags: []string{"--deny-action=reject"}})
	s.enforce(isolated("subject"))
	subject, outsider := s.pod(node, "subject"), deafPuppet(t, s.outside(1))
	start := time.Now()
	for i := range uint16(sent) {
		must.NoError(t, outsider.send(wire.TCP(at(outsider.Host, lab.IPv4, 41000), at(subject.Host, lab.IPv4, 1+i), "S", 1, 0, "")))
		if i%100 == 0 {
			time.Sleep(20 * time.Millisecond)
		}
	}
	must.Become(t, "the burst is answered", func() bool { return outsider.Count(wire.Refusing) >= perSecond })
	time.Sleep(lab.Silence())
	if got, most := outsider.Count(wire.Refusing), perSecond*(1+time.Since(start).Seconds()); float64(got) > most {
		t.Errorf("%d packets drew %d refusals, want at most %.0f", sent, got, most)
	}
}
