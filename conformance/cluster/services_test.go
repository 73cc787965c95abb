//go:build e2e

package cluster

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

func TestServiceWithoutEndpoints(t *testing.T) {
	c := clusterlab.Connect(t)
	inEachProxyMode(t, c, func(t *testing.T) {
		ns := c.Namespace(t)
		ns.Policy("client", `
podSelector: {matchLabels: {app: client}}
policyTypes: [Ingress, Egress]
egress:
- to: [{podSelector: {matchLabels: {app: server}}}]
  ports: [{protocol: UDP, port: 7000}, {protocol: TCP, port: 7000}]`)
		service := ns.Service("server", 90, echoPort)
		echo := []string{"echo", fmt.Sprint(echoPort)}
		pods := ns.Pods(
			clusterlab.PodSpec{Name: "client-0", App: "client", Node: c.Nodes[0]},
			clusterlab.PodSpec{Name: "client-1", App: "client", Node: c.Nodes[1]},
			clusterlab.PodSpec{Name: "bystander", Node: c.Nodes[0], Args: echo})
		clients, bystander := pods[:2], pods[2]

		for _, client := range clients {
			// The client is isolated, and kube-proxy has seen the Service.
			await(t, standin.TimedOut, client, "tcp", bystander.Port(echoPort)...)
			await(t, standin.Refused, client, "udp", service...)
			for _, to := range service {
				// A UDP probe is a single datagram, so its refusal cannot be a later try's.
				for _, probe := range []standin.Probe{
					{Protocol: "tcp", To: to, Timeout: time.Minute},
					{Protocol: "udp", To: to, Timeout: time.Minute, SourcePort: keptPort},
				} {
					if result := client.Probe(probe); result.Outcome != standin.Refused {
						t.Errorf("%s to %s %s: got %s, want a refusal", client.Name, probe.Protocol, to, result)
					}
				}
			}
		}

		first := ns.Pods(clusterlab.PodSpec{Name: "first", App: "server", Node: c.Nodes[0], Args: echo})[0]
		awaitServer(t, clients, service, first)
		first.Delete()
		second := ns.Pods(clusterlab.PodSpec{Name: "second", App: "server", Node: c.Nodes[1], Args: echo})[0]
		awaitServer(t, clients, service, second)
	})
}

// keptPort is the source port of a client that never changes it.
const keptPort = 20000

// awaitServer sends from keptPort until the server answers each client. It
// sends to every address in every round, so that no stale flow can time out.
func awaitServer(t *testing.T, clients []*clusterlab.Pod, service []netip.AddrPort, server *clusterlab.Pod) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() (err error) {
		for _, client := range clients {
			for _, to := range service {
				result := client.Probe(standin.Probe{Protocol: "udp", To: to, Timeout: silence, SourcePort: keptPort})
				if result.Server != server.Name {
					err = fmt.Errorf("%s to %s: got %s %s, want an answer from %s", client.Name, to, result, result.Server, server.Name)
				}
			}
		}
		return err
	})
}
