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

const (
	lookups = 1000
	// In the lab, neighbour caches are emptied before every coldEvery-th lookup.
	coldEvery = 5
	// resolverTimeout is when glibc gives a query up.
	resolverTimeout = 5 * time.Second
	// A lookup is late if it may have waited for a second ARP request.
	lateAfter = time.Second
)

// Each node has a client and a Service over two resolvers of its own.
func TestPairedLookupsUnderIngressOnlyPolicy(t *testing.T) {
	c := clusterlab.Connect(t)
	ns := c.Namespace(t)
	ns.Policy("client", `
podSelector: {matchLabels: {app: client}}
policyTypes: [Ingress]`)
	var specs []clusterlab.PodSpec
	var services [][]netip.AddrPort
	for i, node := range c.Nodes[:2] {
		dns := fmt.Sprintf("dns-%d", i)
		services = append(services, ns.Service(dns, 53, 53))
		specs = append(specs,
			clusterlab.PodSpec{Name: fmt.Sprintf("client-%d", i), App: "client", Node: node, Args: []string{"echo", fmt.Sprint(echoPort)}},
			clusterlab.PodSpec{Name: dns + "-a", App: dns, Node: node, Corefile: clusterlab.ExampleZone},
			clusterlab.PodSpec{Name: dns + "-b", App: dns, Node: node, Corefile: clusterlab.ExampleZone})
	}
	pods := ns.Pods(specs...)

	// A subtest, so that -skip can leave it out to measure a cluster without Latch.
	t.Run("isolated", func(t *testing.T) {
		for i := range services {
			client, neighbour := pods[3*i], pods[3*i+1]
			await(t, standin.Answered, client, "tcp", client.Port(echoPort)...)
			await(t, standin.TimedOut, neighbour, "tcp", client.Port(echoPort)...)
		}
	})
	inEachProxyMode(t, c, func(t *testing.T) {
		for i, service := range services {
			client, resolvers := pods[3*i], pods[3*i+1:3*i+3]
			for _, address := range service {
				lookup := standin.Lookup{Resolver: address, Name: "other.example.", Timeout: resolverTimeout}
				awaitResolver(t, client, lookup)
				lost, late := countLookups(t, c, client, resolvers, lookup)
				// Without Latch, none is lost or late.
				t.Logf("%s, %s: of %d lookups %d lost, %d late", client.Node, address, lookups, lost, late)
				if lost+late > 0 {
					t.Fail()
				}
			}
		}
	})
}

func awaitResolver(t *testing.T, client *clusterlab.Pod, lookup standin.Lookup) {
	t.Helper()
	lookup.Timeout = silence
	must.Within(t, clusterlab.Patience, func() error {
		result, err := client.Agent().Lookup(lookup)
		if result.Lost {
			return fmt.Errorf("no answer from %s", lookup.Resolver)
		}
		return err
	})
}

func countLookups(t *testing.T, c *clusterlab.Cluster, client *clusterlab.Pod, resolvers []*clusterlab.Pod, lookup standin.Lookup) (lost, late int) {
	t.Helper()
	for i := range lookups {
		if c.IsLab() && i%coldEvery == 0 {
			node := c.Node(t, client.Node)
			must.NoError(t, node.FlushNeighbours(client.Addresses[0], resolvers[0].Addresses[0], resolvers[1].Addresses[0]))
		}
		result, err := client.Agent().Lookup(lookup)
		must.NoError(t, err)
		if result.Lost {
			lost++
		} else if result.Took >= lateAfter {
			late++
		}
	}
	return lost, late
}
