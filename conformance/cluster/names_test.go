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

// Names take the tap device and a packet socket, which the chart must let the daemon have.
func TestADomainNameOpensItsAddress(t *testing.T) {
	c := clusterlab.Connect(t)
	node, ns := c.Node(t, c.Nodes[0]), c.Namespace(t)
	// The node stands in for the far host, and refuses what reaches it.
	far := netip.AddrPortFrom(standin.ResolvedIPv4, 443)
	_, err := node.Run("ip", "address", "add", far.Addr().String(), "dev", "lo")
	must.NoError(t, err)
	system := *ns
	system.Name = "kube-system"
	t.Cleanup(func() {
		_, err := node.Run("ip", "address", "delete", far.Addr().String()+"/32", "dev", "lo")
		must.NoError(t, err)
		_, err = c.Kubectl("", "delete", "--wait=false", "-n", system.Name, "deployment/coredns", "clusternetworkpolicy/"+ns.Name)
		must.NoError(t, err)
	})
	resolvers := deploy(t, c, &system, 1, clusterlab.PodSpec{Name: "coredns", Node: c.Nodes[1], Args: []string{"dns"}})
	_, err = c.Kubectl(fmt.Sprintf(namePolicy, ns.Name, far.Addr()), "create", "-f", "-")
	must.NoError(t, err)
	client := ns.Pods(clusterlab.PodSpec{Name: "client", Node: node.Name})[0]
	resolver := resolvers()[0].Port(53)[0]
	lookup := func(name string) {
		must.Within(t, clusterlab.Patience, func() error {
			found, err := client.Agent().Lookup(standin.Lookup{Resolver: resolver, Name: name, Timeout: 5 * time.Second})
			if err == nil && found.Lost {
				return fmt.Errorf("no answer for %s", name)
			}
			return err
		})
	}

	lookup("other.example.")
	await(t, standin.TimedOut, client, "tcp", far)
	must.Within(t, clusterlab.Patience, func() error {
		lookup("allowed.example.")
		if got := client.Probe(standin.Probe{Protocol: "tcp", To: far, Timeout: silence}); got.Outcome != standin.Refused {
			return fmt.Errorf("after the lookup, %s: got %s, want the node's refusal", far, got)
		}
		return nil
	})
}
