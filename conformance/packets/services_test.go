package packets

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// A serviceSite has Latch and kube-proxy on one node, and more backends on another.
type serviceSite struct {
	*site
	network       network
	node, farNode *lab.Node
	outsider      *lab.Host

	client        *lab.Pod // may call good and protected, both nodes, and the cluster IPs as such
	free          *lab.Pod // is not isolated
	good, farGood *lab.Pod
	bad, farBad   *lab.Pod
	protected     *lab.Pod // admits the client and the outsider, and may call nothing
}

func TestServices(t *testing.T) {
	onEach(t, []network{routed, bridged, unfilteredBridge, overlay}, func(t *testing.T, base *site, n network) {
		s := &serviceSite{site: base, network: n, outsider: base.outside(1)}
		s.node, s.farNode = base.node(lab.NodeConfig{Primary: n.primary(t)}), s.plainNode(n.primary(t))
		n.join(t, s.node, s.farNode)
		s.enforce(
			ingress("client"),
			egress("client", pods("good"), pods("protected"), hosts(s.node.Host, s.farNode.Host), blocks(serviceCIDRs...).anyPort()),
			ingress("protected", pods("client"), hosts(s.outsider)),
			egress("protected"))
		s.client, s.free, s.protected = s.pod(s.node, "client"), s.pod(s.node, "free"), s.pod(s.node, "protected")
		s.good, s.bad = s.pod(s.node, "good"), s.pod(s.node, "bad")
		s.farGood, s.farBad = s.pod(s.farNode, "good-far"), s.pod(s.farNode, "bad-far")

		for _, mode := range proxyModes {
			t.Run(string(mode), func(t *testing.T) { s.checkAll(t, mode) })
		}
		last := proxyModes[len(proxyModes)-1]
		t.Run(string(last)+" with tc_index erased", func(t *testing.T) {
			classified := addLaterClassifier(t, s.client, s.free, s.protected, s.good, s.bad)
			s.checkAll(t, last)
			if classified() == 0 {
				t.Error("no allowed packet went on to the next tc filter")
			}
		})
	})
}

func (s *serviceSite) checkAll(t *testing.T, mode proxy.Mode) {
	for _, check := range []struct {
		name string
		run  func(*testing.T, *kubeProxy)
	}{
		{"the backend and target port are evaluated", s.checkVerdicts},
		{"of mixed backends only the allowed one is reached", s.checkMixedBackends},
		{"without endpoints a client is refused", s.checkRefusal},
		{"a UDP client follows the endpoint", s.checkFollowing},
		{"a conntrack flush opens no way to a forbidden backend", s.checkFlush},
		{"a frame to a neighbour is evaluated after translation", s.checkFrameToNeighbour},
	} {
		t.Run(check.name, func(t *testing.T) { check.run(t, &kubeProxy{node: s.node, mode: mode}) })
	}
}

// local describes a Service for clients and backends on the same node. Their
// replies would cross an unfiltered bridge untranslated, unless it masquerades.
func (s *serviceSite) local(backends ...*lab.Host) service {
	return service{backends: backends, masquerade: s.network.unfiltered}
}

func (s *serviceSite) checkVerdicts(t *testing.T, k *kubeProxy) {
	client, good, bad, protected := s.client.Host, s.good.Host, s.bad.Host, s.protected.Host
	only := func(backend *lab.Host) []*lab.Host { return []*lab.Host{backend} }
	nodePort := func(backend *lab.Host, masquerade bool) service {
		return service{addrs: s.node.Addrs, backends: only(backend), masquerade: masquerade}
	}
	hostPort := func(backend *lab.Host, masquerade bool) service {
		return service{addrs: s.node.Addrs, backends: only(backend), masquerade: masquerade, hostPort: true}
	}

	type row struct {
		name    string
		from    *lab.Host
		service service
		want    lab.Outcome
	}
	rows := []row{
		{"allowed backend", client, s.local(good), lab.Allowed},
		{"forbidden backend", client, s.local(bad), lab.Dropped},
		{"allowed backend on another node", client, backedBy(s.farGood.Host), lab.Allowed},
		{"forbidden backend on another node", client, backedBy(s.farBad.Host), lab.Dropped},
		{"allowed port, forbidden target port", client, service{backends: only(s.farGood.Host), port: openPort, targetPort: closedPort}, lab.Dropped},
		{"backend that admits the client", client, s.local(protected), lab.Allowed},
		{"backend that does not admit the client", s.free.Host, s.local(protected), lab.Dropped},
		{"hairpin", protected, backedBy(protected), lab.Allowed},
		{"masqueraded to an allowed backend", client, service{backends: only(s.farGood.Host), masquerade: true}, lab.Allowed},
		{"masqueraded to a forbidden backend", client, service{backends: only(s.farBad.Host), masquerade: true}, lab.Dropped},
		{"masqueraded does not count as the node", s.free.Host, service{backends: only(protected), masquerade: true}, lab.Dropped},
		{"the node itself", s.node.Host, service{backends: only(protected), masquerade: true}, lab.Allowed},
		{"node port from an admitted outsider", s.outsider, nodePort(protected, false), lab.Allowed},
		{"node port from another node", s.farNode.Host, nodePort(protected, false), lab.Dropped},
		{"masqueraded node port from an admitted outsider", s.outsider, nodePort(protected, true), lab.Allowed},
		{"masqueraded node port from another node", s.farNode.Host, nodePort(protected, true), lab.Dropped},
		{"node port to an allowed backend", client, nodePort(good, true), lab.Allowed},
		{"node port to a forbidden backend", client, nodePort(bad, true), lab.Dropped},
		{"host port from an admitted outsider", s.outsider, hostPort(protected, false), lab.Allowed},
		{"host port from another node", s.farNode.Host, hostPort(protected, false), lab.Dropped},
		{"host port of an allowed pod", client, hostPort(good, true), lab.Allowed},
		{"host port of a forbidden pod", client, hostPort(bad, true), lab.Dropped},
		{"host network backend", client, backedBy(s.node.Host), lab.Allowed},
		{"host network backend on a forbidden port", client, service{backends: only(s.node.Host), targetPort: closedPort}, lab.Dropped},
		{"host network backend of a pod that may call nothing", protected, backedBy(s.node.Host), lab.Dropped},
		{"host network backend on another node", client, backedBy(s.farNode.Host), lab.Allowed},
		{"host network backend there on a forbidden port", client, service{backends: only(s.farNode.Host), targetPort: closedPort}, lab.Dropped},
	}
	for i := range rows {
		rows[i].service = *k.add(rows[i].service)
	}
	k.sync(t)

	verify := func(want lab.Outcome) {
		err := lab.Each(rows, func(r row) error {
			if r.want != want {
				return nil
			}
			if err := lab.Verify(r.service.expect(r.from, want)); err != nil {
				return fmt.Errorf("%s:\n%w", r.name, err)
			}
			return nil
		})
		if err != nil {
			t.Error(err)
		}
	}
	// In this order, so that whatever an allowed packet leaves behind has its chance to let a forbidden one through.
	verify(lab.Allowed)
	// Masquerading changes the source port, by which the lab would know a leaked probe.
	defer expectNothingAt(t, openPort, bad, s.farBad.Host, protected)()
	verify(lab.Dropped)
}

// expectNothingAt returns a check that no packet has reached a port of the hosts since now.
func expectNothingAt(t *testing.T, port uint16, hosts ...*lab.Host) func() {
	t.Helper()
	var taps []*wire.Tap
	for _, host := range hosts {
		taps = append(taps, tap(t, host, "eth0"))
	}
	return func() {
		t.Helper()
		for i, tap := range taps {
			if n := tap.Count(wire.Calling(port)); n > 0 {
				t.Errorf("%d forbidden packets reached %s", n, hosts[i].Name)
			}
		}
	}
}

func (s *serviceSite) checkMixedBackends(t *testing.T, k *kubeProxy) {
	mixed := []*service{k.add(s.local(s.bad.Host, s.good.Host)), k.add(backedBy(s.farBad.Host, s.farGood.Host))}
	k.sync(t)
	type target struct {
		lab.Probe
		bad, good *lab.Server
	}
	var targets []target
	for _, svc := range mixed {
		for _, addr := range svc.addrs {
			for _, port := range open {
				probe := lab.Probe{To: addr, Port: lab.Port{Protocol: port.Protocol, Number: svc.port}}
				targets = append(targets, target{probe, lab.Serve(t, svc.backends[0], port), lab.Serve(t, svc.backends[1], port)})
			}
		}
	}
	// The Service does lead to both backends, in turn.
	for _, c := range targets {
		bad, good := len(c.bad.Sources()), len(c.good.Sources())
		c.From = s.free
		first, second := c.Run(), c.Run()
		if len(c.bad.Sources()) == bad || len(c.good.Sources()) == good {
			t.Fatalf("%s: two calls did not reach both backends: %+v, %+v", c.Probe, first, second)
		}
	}

	defer expectNothingAt(t, openPort, s.bad.Host, s.farBad.Host)()
	must.Eventually(t, func() error {
		return lab.Each(targets, func(c target) error {
			c.From, c.Wait = s.client, lab.Silence()
			results := lab.RunAll(c.Probe, c.Probe, c.Probe, c.Probe)
			if !slices.ContainsFunc(results, func(r lab.Result) bool { return r.Outcome == lab.Allowed }) {
				return fmt.Errorf("%s: the allowed backend never answered: %+v", c.Probe, results)
			}
			return nil
		})
	})
}

func (s *serviceSite) checkRefusal(t *testing.T, k *kubeProxy) {
	empty := k.add(service{})
	k.sync(t)
	lab.Expect(t,
		lab.Refuse(s.client, s.node, open...).Via(empty.port, empty.addrs...),
		lab.Refuse(s.protected, s.node, open...).Via(empty.port, empty.addrs...))
}

func (s *serviceSite) checkFollowing(t *testing.T, k *kubeProxy) {
	svc := k.add(s.local())
	k.sync(t)
	var sockets []*lab.Conn
	for _, f := range lab.Families {
		socket, err := lab.Dial(s.client.Host, "udp", nil, svc.frontend(f))
		must.NoError(t, err)
		defer socket.Close()
		sockets = append(sockets, &lab.Conn{Conn: socket})
		if err := sockets[len(sockets)-1].Alive(); !errors.Is(err, unix.ECONNREFUSED) {
			t.Fatalf("without endpoints: got %v, want a refusal", err)
		}
	}
	for _, backend := range []*lab.Pod{s.good, s.farGood} {
		server := lab.Serve(t, backend, lab.UDP(openPort))
		svc.backends = []*lab.Host{backend.Host}
		k.sync(t)
		for _, socket := range sockets {
			before := len(server.Sources())
			// IPVS itself drops the datagram that finds its server gone.
			if k.mode == proxy.IPVS {
				_ = socket.Echo(lab.Silence())
			}
			if err := socket.Alive(); err != nil || len(server.Sources()) == before {
				t.Fatalf("%s did not follow to %s (error: %v)", socket.LocalAddr(), backend.Name, err)
			}
		}
	}
}

func (s *serviceSite) checkFlush(t *testing.T, k *kubeProxy) {
	svc := k.add(service{backends: []*lab.Host{s.farGood.Host}, targetPort: heldPort})
	k.sync(t)
	held := s.holdVia(s.client.Host, svc)
	// Only a packet from the client makes conntrack translate the connection again.
	resume := func(c lab.Pair) error { return errors.Join(lab.Say(c.Client, c.Server, must.Patience()), c.Exchange()) }

	flushConntrack(t, s.node)
	must.NoError(t, lab.Each(held, resume))

	defer expectNothingAt(t, heldPort, s.farBad.Host)()
	svc.backends = []*lab.Host{s.farBad.Host}
	k.sync(t)
	flushConntrack(t, s.node)
	// IPVS picks anew only at the second datagram, and leaves TCP to the node, which resets it.
	for range 2 {
		_ = lab.Each(held, func(c lab.Pair) error { return lab.Say(c.Client, c.Server, lab.Silence()) })
	}
	for _, c := range held {
		// The Service ends with this test, and nothing must go on calling it.
		if tcp, ok := c.Client.(*net.TCPConn); ok {
			must.NoError(t, tcp.SetLinger(0))
		}
		c.Close()
	}
}

// checkFrameToNeighbour sends to a cluster IP by way of another pod's MAC address.
func (s *serviceSite) checkFrameToNeighbour(t *testing.T, k *kubeProxy) {
	forbidden := k.add(backedBy(s.bad.Host))
	k.sync(t)
	client, good, bad := newPuppet(t, s.client.Host), newPuppet(t, s.good.Host), newPuppet(t, s.bad.Host)
	for _, f := range lab.Families {
		mark := rand.Text()
		must.NoError(t, client.SendIP(good.MAC(), wire.UDP(at(client.Host, f, freshPort()), forbidden.frontend(f), mark)))
		lane{client, good, f}.flush(t)
		if bad.saw(mark) {
			t.Errorf("over %s the datagram reached the forbidden backend", f)
		}
	}
}
