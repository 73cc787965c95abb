package packets

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestReplies(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.node(lab.NodeConfig{})
		policies := mayCall("shop/web", "store/backend")
		s.enforce(policies)
		web, backend := s.pod(node, "shop/web"), s.pod(node, "store/backend")
		held := s.hold(web.Host, backend.Host)

		t.Run("need no rule, and give no right to call back", func(t *testing.T) {
			ports := []lab.Port{lab.TCP(openPort), lab.UDP(openPort), lab.SCTP(openPort)}
			lab.Expect(t, lab.Allow(web, backend, ports...), lab.Deny(backend, web, ports...),
				lab.Deny(web, backend, lab.TCP(closedPort), lab.UDP(closedPort), lab.SCTP(closedPort), lab.Ping))
		})

		t.Run("arrive while siblings start and stop", func(t *testing.T) {
			traffic := s.startTraffic(web.Host, backend.Host)
			for i, app := range []string{"shop/web", "store/backend"} {
				sibling := s.pod(node, fmt.Sprintf("%s-%d", app, i))
				traffic.Flow(t)
				must.NoError(t, sibling.Delete())
				s.settle()
			}
			traffic.stop(t)
			held.ExpectAlive(t)
		})

		t.Run("follow the direction of a pod's very first connections", func(t *testing.T) {
			free := s.pod(node, "free")
			addrs := []netip.Addr{netip.MustParseAddr("10.244.1.200"), netip.MustParseAddr("fd00:244:1::200")}
			newborn := node.NewPod(lab.PodSpec{Name: "newborn", Labels: lab.Labels{"app": "newborn"}, Addrs: addrs})
			must.Get(free.Listener(heldPort))
			early := callUntilAnswered(t, free.Host, netip.AddrPortFrom(addrs[0], heldPort))
			must.NoError(t, newborn.Add())
			listener := must.Get(newborn.Listener(heldPort))
			opened := s.hold(newborn.Host, free.Host)
			accepted := lab.Pairs{early(listener)}
			must.NoError(t, newborn.Publish())

			s.enforce(policies, ingress("newborn", pods("free")), egress("newborn", pods("free")))
			opened.ExpectAlive(t)
			accepted.ExpectAlive(t)
			s.enforce(policies, ingress("newborn"))
			opened.ExpectAlive(t)
			accepted.ExpectCut(t, true)
		})
	})
}

// callUntilAnswered dials a pod that does not have its address yet. The
// function returned waits for the first connection that it accepts.
func callUntilAnswered(t *testing.T, from *lab.Host, to netip.AddrPort) func(*net.TCPListener) lab.Pair {
	var (
		wg  sync.WaitGroup
		c   lab.Pair
		err error
	)
	wg.Go(func() {
		deadline := time.Now().Add(must.Patience())
		for c.Client == nil && time.Now().Before(deadline) {
			err = from.Do(func() (err error) {
				c.Client, err = net.DialTimeout("tcp", to.String(), must.Scale(5*time.Millisecond))
				return err
			})
			time.Sleep(time.Millisecond)
		}
	})
	return func(listener *net.TCPListener) lab.Pair {
		t.Helper()
		wg.Wait()
		must.NoError(t, err)
		must.NoError(t, listener.SetDeadline(time.Now().Add(must.Patience())))
		// Attempts that timed out just as they succeeded may be waiting too.
		for c.Server == nil || c.Server.RemoteAddr().String() != c.Client.LocalAddr().String() {
			server, err := listener.Accept()
			must.NoError(t, err)
			t.Cleanup(func() { server.Close() })
			c.Server = server
		}
		t.Cleanup(c.Close)
		return c
	}
}

func TestNodeReachesAPodThatDeniesEverything(t *testing.T) {
	onEach(t, affordable(routed, bridged), func(t *testing.T, s *site, n network) {
		node, other := s.node(lab.NodeConfig{Primary: n.primary(t)}), s.plainNode(lab.PTP)
		s.enforce(isolated("sealed"))
		pod := s.pod(node, "sealed")
		ports := []lab.Port{lab.TCP(openPort), lab.UDP(openPort), lab.Ping}
		// With empty caches, this needs ARP and neighbour discovery in both directions.
		forgetNeighbours(t, node.Host, pod.Host)
		lab.Expect(t, lab.Allow(node, pod, ports...))
		lab.Expect(t, lab.Deny(other, pod, ports...), lab.Deny(pod, node, ports...))
		s.hold(node.Host, pod.Host).ExpectAlive(t)
	})
}
