//go:build e2e

package cni_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

// To map a port, portmap needs iptables or nft on PATH.
func TestHostPortsAreEvaluatedOnThePodsPort(t *testing.T) {
	eachPlace(t, portmap, nil, func(t *testing.T, r *rig) {
		pod := r.NewPod(lab.PodSpec{Name: "web"})
		// The host ports are crossed, so that evaluating them and not the pod's gives the wrong answers.
		pod.Runtime.CapabilityArgs = map[string]any{"portMappings": []lab.Plugin{
			{"hostPort": shut.Number, "containerPort": open.Number, "protocol": "tcp"},
			{"hostPort": open.Number, "containerPort": shut.Number, "protocol": "tcp"},
		}}
		must.NoError(t, pod.Add())
		neighbour := r.AddPod(lab.PodSpec{Name: "neighbour"})
		r.expectEnforced(pod)
		for _, client := range []lab.Peer{r.outside, neighbour} {
			lab.Expect(t,
				lab.Allow(client, pod, open).Via(shut.Number, r.Addrs...),
				lab.Deny(client, pod, shut).Via(open.Number, r.Addrs...))
		}
		must.NoError(t, r.alone("CHECK", pod))
		must.NoError(t, pod.Del())
		r.expectEndpoints("neighbour")
	})
}

// portmap masquerades a client on its own node, and a primary CNI one that leaves for another node's address.
func TestHostPortsAreEvaluatedOnTheTrueClient(t *testing.T) {
	t.Parallel()
	for path, config := range lab.Paths() {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			const hostPort = 8080
			c := lab.NewCluster(t, config)
			home, far := c.Node, c.AddNode(config)
			home.Chain = append(home.Chain, portmap)
			frontends := lab.At(hostPort, home.Addrs...)
			hidden := proxy.TCPAndUDP(frontends, frontends)
			for i := range hidden {
				hidden[i].Masquerade = true
			}
			must.NoError(t, far.Do(func() error { return proxy.Sync(proxy.NFTables, hidden) }))

			vault := home.NewPod(lab.Spec("vault/agent"))
			vault.Runtime.CapabilityArgs = map[string]any{"portMappings": []lab.Plugin{{"hostPort": hostPort, "containerPort": open.Number, "protocol": "tcp"}}}
			vault.Object.Spec.Containers[0].Ports = []corev1.ContainerPort{{HostPort: hostPort, ContainerPort: int32(open.Number)}}
			must.NoError(t, vault.Add())
			must.NoError(t, vault.Publish())
			guest, app := c.Pod("guests/guest"), c.Pod("shop/app", "app=client")
			farGuest, farApp := far.AddPod(lab.Spec("guests/far")), far.AddPod(lab.Spec("shop/far", "app=client"))
			allow := func(from *lab.Pod) lab.Expectation { return lab.Allow(from, vault, open).Via(hostPort, home.Addrs...) }
			deny := func(from *lab.Pod) lab.Expectation { return lab.Deny(from, vault, open).Via(hostPort, home.Addrs...) }

			c.Expect(allow(guest), allow(farGuest))
			for _, source := range lab.Serve(t, vault, open).Sources() {
				if slices.Contains(slices.Concat(guest.Addrs, farGuest.Addrs), source.Addr()) {
					t.Fatalf("%s was not masqueraded", source)
				}
			}
			held, err := lab.Probe{From: farGuest, To: home.Addrs[0], Port: lab.TCP(hostPort)}.Hold()
			must.NoError(t, err)
			defer held.Close()

			c.ClusterPolicy("no-guests", `tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: vault}}},
				ingress: [{action: Deny, from: [{namespaces: {matchLabels: {kubernetes.io/metadata.name: guests}}}]}]`)
			c.Expect(deny(guest), deny(farGuest), allow(app), allow(farApp))
			if held.Echo(lab.Silence()) == nil {
				t.Error("the far guest's connection was not cut")
			}
			for command, want := range map[string][]string{
				"flows --verdict deny --to vault/agent":                     {"guests/far", "ingress", "no-guests"},
				"explain --from guests/far --to node:node1 --port 8080/tcp": {"deny guests/far", "no-guests", "agrees"},
			} {
				must.Eventually(t, func() error {
					out := far.Ctl(strings.Fields(command)...)
					if slices.ContainsFunc(want, func(text string) bool { return !strings.Contains(out.Stdout, text) }) {
						return fmt.Errorf("latchctl %s: want %q, got %s", command, want, out)
					}
					return nil
				})
			}

			c.Remove(lab.PolicyFile("no-guests"))
			c.Expect(allow(farGuest))
			c.Policy("vault/clients", `podSelector: {}, ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: client}}}]}]`)
			c.Expect(allow(app), deny(guest), allow(vault))
		})
	}
}
