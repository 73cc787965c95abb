//go:build e2e

package cluster

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

// awaitName waits until the pod's resolver gives a name just these addresses.
func awaitName(t *testing.T, pod *clusterlab.Pod, name string, want ...netip.Addr) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() error {
		got, err := pod.Agent().Resolve(name)
		if err == nil && !slices.Equal(got, want) {
			return fmt.Errorf("%s resolves %s to %v, want %v", pod.Name, name, got, want)
		}
		return err
	})
}

func TestPodsResolveServicesThroughCoreDNSUnderPolicy(t *testing.T) {
	c := clusterlab.Connect(t)
	ns, resolver := c.Namespace(t), c.StartDNS(t)
	ns.Policy("closed", `{podSelector: {}, policyTypes: [Egress]}`)
	ns.Policy("clients", `
podSelector: {matchLabels: {app: client}}
egress:
- to: [{podSelector: {matchLabels: {app: db}}}]
- to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}, podSelector: {matchLabels: {k8s-app: kube-dns}}}]
  ports: [{port: 53, protocol: UDP}, {port: 53}]`)
	service := ns.Service("db", echoPort, echoPort)
	_, err := c.Kubectl(`
apiVersion: v1
kind: Service
metadata: {name: each-db}
spec: {clusterIP: None, ipFamilyPolicy: PreferDualStack, selector: {app: db}}`, "create", "--namespace", ns.Name, "--filename", "-")
	must.NoError(t, err)
	pods := ns.Pods(
		clusterlab.PodSpec{Name: "db", Node: c.Nodes[0], Args: []string{"echo", fmt.Sprint(echoPort)}},
		clusterlab.PodSpec{Name: "client-0", App: "client", Node: c.Nodes[0]},
		clusterlab.PodSpec{Name: "client-1", App: "client", Node: c.Nodes[1]})
	db := pods[0]

	var clusterIPs []netip.Addr
	for _, address := range service {
		clusterIPs = append(clusterIPs, address.Addr())
	}
	for _, client := range pods[1:] {
		awaitName(t, client, "db", clusterIPs...)
		awaitName(t, client, "each-db."+ns.Name+".svc.cluster.local", db.Addresses...)
		await(t, standin.Answered, client, "tcp", slices.Concat(service, db.Port(echoPort), resolver)...)
	}
	for _, address := range resolver {
		found, err := db.Agent().Lookup(standin.Lookup{Resolver: address, Name: "other.example.", Timeout: silence})
		if err != nil || !found.Lost {
			t.Errorf("a pod without a DNS rule asked %s, and got %+v, %v", address, found, err)
		}
	}
}
