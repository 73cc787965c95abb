//go:build e2e

package cluster

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

const namePolicy = `
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: %[1]s}
spec:
  tier: Admin
  priority: 1
  subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}}
  egress:
    - {action: Accept, to: [{domainNames: [allowed.example]}]}
    - {action: Deny, to: [{networks: [%[2]s/32]}]}
`

// farHost has a node stand in for allowed.example, and refuse what reaches it.
func farHost(t *testing.T, node *clusterlab.Node) netip.AddrPort {
	addr := clusterlab.ExampleAddrs[0]
	must.Get(node.Run("ip", "address", "add", addr.String(), "dev", "lo"))
	t.Cleanup(func() { must.Get(node.Run("ip", "address", "delete", addr.String()+"/32", "dev", "lo")) })
	return netip.AddrPortFrom(addr, 443)
}

// Names take the tap device and a packet socket, which the chart must let the daemon have.
func TestADomainNameOpensItsAddress(t *testing.T) {
	c := clusterlab.Connect(t)
	node, ns := c.Node(t, c.Nodes[0]), c.Namespace(t)
	far := farHost(t, node)
	t.Cleanup(func() { must.Get(c.Kubectl("", "delete", "--wait=false", "clusternetworkpolicy/"+ns.Name)) })
	c.StartDNS(t)
	_, err := c.Kubectl(fmt.Sprintf(namePolicy, ns.Name, far.Addr()), "create", "-f", "-")
	must.NoError(t, err)
	client := ns.Pods(clusterlab.PodSpec{Name: "client", Node: node.Name})[0]

	awaitName(t, client, "other.example", clusterlab.ExampleAddrs...)
	await(t, standin.TimedOut, client, "tcp", far)
	must.Within(t, clusterlab.Patience, func() error {
		awaitName(t, client, "allowed.example", clusterlab.ExampleAddrs...)
		if got := client.Probe(standin.Probe{Protocol: "tcp", To: far, Timeout: silence}); got.Outcome != standin.Refused {
			return fmt.Errorf("after the lookup, %s: got %s, want the node's refusal", far, got)
		}
		return nil
	})
}
