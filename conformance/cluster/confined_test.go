//go:build e2e

package cluster

import (
	"fmt"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

const confinement = `
apiVersion: latch-policy.github.io/v1alpha1
kind: LatchNetworkPolicy
metadata: {name: client}
spec:
  podSelector: {matchLabels: {app: client}}
  policyTypes: [Egress]
  egress:
    - to:
        - service: {namespace: kube-system, name: kube-dns}
        - service: {namespace: default, name: kubernetes}
        - service: {name: api}
    - to: [{domainNames: [allowed.example]}]
      ports: [{port: 443}]
`

// A backend that goes on serving while kube-proxy learns that it stops, as any must that is to lose no request.
const drains = `{"spec":{"template":{"spec":{"terminationGracePeriodSeconds":10,"containers":[{"name":"main",
	"readinessProbe":{"tcpSocket":{"port":7000},"periodSeconds":1},"lifecycle":{"preStop":{"sleep":{"seconds":4}}}}]}}}}`

func TestATenantConfinesAPodToADomainAServiceAndTheAPIServer(t *testing.T) {
	c := clusterlab.Connect(t)
	ns, node := c.Namespace(t), c.Node(t, c.Nodes[0])
	tenant, far := tenantShell(t, c, ns.Name, "edit"), farHost(t, node)
	c.StartDNS(t)
	echo := []string{"echo", "7000"}
	api, other := ns.Service("api", 80, 7000), ns.Service("other", 80, 7000)
	deploy(t, c, ns, 2, clusterlab.PodSpec{Name: "api", Args: echo})
	tenant.expect(t, "kubectl patch deployment api -p '"+drains+"' && kubectl rollout status deployment/api", 0)
	control := ns.Pods(clusterlab.PodSpec{Name: "other", Node: c.Nodes[1], Args: echo})[0]
	apiServer := netip.AddrPortFrom(netip.MustParseAddr(must.Get(c.Kubectl("", "get", "service/kubernetes", "-o", "jsonpath={.spec.clusterIP}"))), 443)
	await(t, standin.Answered, control, "tcp", append(append(api, other...), apiServer)...)

	tenant.enforce(t, confinement)
	client := ns.Pods(clusterlab.PodSpec{Name: "client", Node: node.Name})[0]
	expectAtOnce(t, standin.Answered, client, append(api, apiServer)...)
	awaitName(t, client, "other.example", clusterlab.ExampleAddrs...)
	expectAtOnce(t, standin.TimedOut, client, append(append(other, control.Port(7000)...), far)...)
	awaitName(t, client, "allowed.example", clusterlab.ExampleAddrs...)
	expectAtOnce(t, standin.Refused, client, far)
	expectAtOnce(t, standin.TimedOut, client, netip.AddrPortFrom(far.Addr(), 80))
	tenant.await(t, "kubectl latch traffic --verdict allow", "allowed.example", "service:default/kubernetes", "LatchNetworkPolicy/client")

	var connecting sync.WaitGroup
	done, made := make(chan struct{}), 0
	connecting.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(20 * time.Millisecond):
				expectAtOnce(t, standin.Answered, client, api...)
				made += len(api)
			}
		}
	})
	defer func() {
		close(done)
		connecting.Wait()
		t.Logf("%d connections during three rollouts", made)
	}()
	for i := range 3 {
		tenant.expect(t, fmt.Sprintf("kubectl set env deployment/api ROLL=%d && kubectl rollout status deployment/api", i), 0, "successfully rolled out")
	}
}
