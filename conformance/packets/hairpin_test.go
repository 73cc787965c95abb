package packets

import (
	"crypto/rand"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// fragmented is the size of a datagram that no link here carries whole.
const fragmented = 3000

// A hairpin is an isolated pod, and two Services that lead back to it.
type hairpin struct {
	kubeProxy
	pod        *lab.Pod
	held, open *service
}

func newHairpin(s *site, n network) hairpin {
	var h hairpin
	h.node, h.mode = s.node(lab.NodeConfig{Primary: n.primary(s.t)}), proxyModes[len(proxyModes)-1]
	s.enforce(ingress("protected"), egress("protected"))
	h.pod = s.pod(h.node, "protected")
	h.held, h.open = h.add(service{backends: []*lab.Host{h.pod.Host}, targetPort: heldPort}), h.add(backedBy(h.pod.Host))
	h.sync(s.t)
	lab.Serve(s.t, h.pod, lab.UDP(openPort))
	return h
}

// sender returns a function that sends equal datagrams from one socket, and waits for each one's echo.
func (h hairpin) sender(t *testing.T, f lab.Family, padding int) func(what string, count int) {
	socket, err := lab.Dial(h.pod.Host, "udp", nil, h.open.frontend(f))
	must.NoError(t, err)
	t.Cleanup(func() { socket.Close() })
	return func(what string, count int) {
		t.Helper()
		mark, echo := rand.Text(), make([]byte, 100)
		for range count {
			_, err := socket.Write([]byte(mark + strings.Repeat(" ", padding)))
			must.NoError(t, err)
		}
		must.NoError(t, socket.SetReadDeadline(time.Now().Add(must.Patience())))
		for range count {
			if n, err := socket.Read(echo); err != nil || !strings.HasPrefix(string(echo[:n]), mark) {
				t.Fatalf("%s over %s, padded by %d: got %q, %v", what, f, padding, echo[:n], err)
			}
		}
	}
}

func TestAnIsolatedPodKeepsReachingItself(t *testing.T) {
	onEach(t, []network{routed, bridged, unfilteredBridge}, func(t *testing.T, s *site, n network) {
		h := newHairpin(s, n)
		check := func(t *testing.T) {
			s.holdVia(h.pod.Host, h.held).ExpectAlive(t)
			for _, f := range lab.Families {
				for _, padding := range []int{0, fragmented} {
					if padding > 0 && f == lab.IPv6 && n == bridged && h.mode == proxy.IPVS {
						continue // Linux 5.10 calls these too big, with or without Latch
					}
					send := h.sender(t, f, padding)
					send("the first datagram", 1)
					send("the second", 1)
					flushConntrack(t, h.node)
					send("one after a conntrack flush", 1)
				}
			}
		}
		t.Run("tagged", check)
		classified := addLaterClassifier(t, h.pod)
		t.Run("with tc_index erased", check)
		if classified() == 0 {
			t.Error("no tag was erased")
		}
	})
}

func TestAPodReachesItselfThroughAQueue(t *testing.T) {
	onEach(t, []network{unfilteredBridge}, func(t *testing.T, s *site, n network) {
		h := newHairpin(s, n)
		// A bucket of two frames holds bursts back, and cuts TCP's large packets into segments.
		const bytesPerSecond, bucket = 1 << 20, 3200
		must.NoError(t, h.node.Link("cni0", func(bridge netlink.Link) error {
			return netlink.QdiscAdd(&netlink.Tbf{
				QdiscAttrs: netlink.QdiscAttrs{LinkIndex: bridge.Attrs().Index, Parent: netlink.HANDLE_ROOT},
				Rate:       bytesPerSecond, Limit: 1 << 20, Buffer: netlink.Xmittime(bytesPerSecond, bucket),
			})
		}))
		denied := watchCounter(t, h.node, "denied")
		for _, f := range lab.Families {
			send := h.sender(t, f, 1000)
			send("the first datagram", 1)
			send("a burst", 20)

			c, data := s.connectTCP(h.pod.Host, h.pod.Host, h.held.frontend(f)), make([]byte, 10_000)
			_, err := c.Client.Write(data)
			must.NoError(t, errors.Join(err, c.Server.SetReadDeadline(time.Now().Add(must.Patience()))))
			_, err = io.ReadFull(c.Server, data)
			must.NoError(t, err)
		}
		if n := denied(); n > 0 {
			t.Errorf("%d of the pod's packets to itself were denied", n)
		}
	})
}

// Without flow labels, nothing in its headers but the source tells one IPv6 datagram from another of its length.
func TestANeighbourCannotStandInForADatagramThatNeverCameBack(t *testing.T) {
	onEach(t, []network{bridged}, func(t *testing.T, s *site, n network) {
		h := newHairpin(s, n)
		neighbour := s.pod(h.node, "neighbour")
		must.NoError(t, errors.Join(h.pod.Sysctl("net/ipv6/auto_flowlabels=0"), neighbour.Sysctl("net/ipv6/auto_flowlabels=0")))
		own, err := lab.Dial(h.pod.Host, "udp", nil, h.open.frontend(lab.IPv6))
		must.NoError(t, err)
		defer own.Close()
		must.NoError(t, lab.Say(own, own, must.Patience()))

		h.open.backends = nil
		h.sync(t)
		flushConntrack(t, h.node)
		arrivals, denied, mark := tap(t, h.pod.Host, "eth0"), watchCounter(t, h.node, "denied"), rand.Text()
		if lab.Say(own, own, lab.Silence()) == nil {
			t.Fatal("the Service still leads to the pod")
		}
		before := denied()
		scatter(t, neighbour.Host, at(h.pod.Host, lab.IPv6, openPort), 1, mark)
		must.Become(t, "the datagram was evaluated", func() bool { return denied() > before || arrivals.Count(wire.Containing(mark)) > 0 })
		if arrivals.Count(wire.Containing(mark)) > 0 {
			t.Error("the neighbour's datagram passed for the pod's own")
		}
	})
}
