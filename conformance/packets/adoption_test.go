package packets

import (
	"slices"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

func awaitAdoption(t *testing.T, node *lab.Node, pods uint32) {
	t.Helper()
	must.Become(t, "the pods were adopted", func() bool { return status(t, node).GetAdopted() == pods })
}

func TestPodsOlderThanLatchKeepTheirAllowedConnections(t *testing.T) {
	onEach(t, affordable(routed, bridged), func(t *testing.T, s *site, n network) {
		node := s.patientNode(lab.NodeConfig{Primary: n.primary(t), NoLatch: true, NoDaemon: true, Flags: quickChecks})
		w := s.workload(node)
		w.addQdiscs()
		// Each is allowed the other way round, or to another backend, so each must be told apart.
		k := &w.proxy
		k.mode = proxyModes[len(proxyModes)-1]
		toServer := k.add(service{backends: []*lab.Host{w.server.Host}, targetPort: heldPort})
		toUntrusted := k.add(service{backends: []*lab.Host{w.untrusted.Host}, targetPort: heldPort})
		if k.mode == proxy.IPVS {
			w.toServer.hostPort = true // its connections were made under netfilter's rules
		}
		k.sync(t)
		w.idle = slices.Concat(w.idle, s.holdVia(w.client.Host, toServer), s.hold(node.Host, w.server.Host))
		forbidden := slices.Concat(
			s.hold(w.server.Host, w.client.Host), s.hold(w.untrusted.Host, w.server.Host),
			s.holdVia(w.client.Host, toUntrusted), s.hold(w.client.Host, node.Host))
		traffic := s.startTraffic(w.client.Host, w.server.Host)
		traffic.keepBusy(s.holdVia(w.client.Host, toServer))

		node.Start()
		awaitAdoption(t, node, 3)
		traffic.stop(t)
		w.expectWell(t)
		forbidden.ExpectCut(t, true)
		for _, e := range node.Endpoints() {
			if !e.Adopted || e.IngressIsolated != (e.Name != "untrusted") {
				t.Errorf("latchctl reports %+v", e)
			}
		}

		w.idle = w.idle[:len(w.idle)-2*len(lab.Families)] // the node's own stay allowed
		w.expectChangesApply(t)
	})
}

// Without kube-proxy a node tracks no connections, so the pods' sockets must tell.
func TestAdoptionWithoutConntrack(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.patientNode(lab.NodeConfig{NoLatch: true, NoDaemon: true})
		s.enforce(mayCall("client", "server"))
		client, server := s.pod(node, "client"), s.pod(node, "server")
		var allowed, forbidden lab.Pairs
		for _, f := range lab.Families {
			allowed = append(allowed, s.connectTCP(client.Host, server.Host, at(server.Host, f, heldPort)))
			forbidden = append(forbidden, s.connectTCP(server.Host, client.Host, at(client.Host, f, heldPort)))
		}
		resolver := lab.Hold(t, client, server, lab.IPv4, lab.UDP(openPort))

		node.Start()
		awaitAdoption(t, node, 2)
		allowed.ExpectAlive(t)
		must.NoError(t, resolver.Alive())
		forbidden.ExpectCut(t, false)
	})
}

func TestAPodThatStartsWhileTheChainLacksLatchIsFound(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node := s.patientNode(lab.NodeConfig{Flags: quickChecks})
		s.enforce(mayCall("client", "server"))
		server, untrusted := s.pod(node, "server"), s.pod(node, "untrusted")
		toServer := serve(t, node, service{backends: []*lab.Host{server.Host}, targetPort: heldPort})

		chain := node.Chain
		node.Chain = chain[:len(chain)-1]
		client := node.NewPod(spec("client"))
		must.NoError(t, client.Add())
		// Until the kubelet reports its address, nobody knows whose sandbox this is.
		friend := s.outside(1)
		s.enforce(ingress("client"), egress("client", pods("server"), hosts(friend)), ingress("server", pods("client")))
		early, forbidden := s.hold(client.Host, friend), s.hold(untrusted.Host, client.Host)
		must.NoError(t, client.Publish())

		awaitAdoption(t, node, 1)
		early.ExpectAlive(t)
		forbidden.ExpectCut(t, false)
		s.holdVia(client.Host, toServer).ExpectAlive(t)
		lab.Expect(t, lab.Deny(client, untrusted, open...), lab.Deny(untrusted, client, open...))

		// Its DEL comes through the repaired chain, which never saw its ADD.
		node.Chain = chain
		must.NoError(t, client.Delete())
		must.Become(t, "the endpoint was gone", func() bool { return status(t, node).GetEndpoints() == 2 })
	})
}
