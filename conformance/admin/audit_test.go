package admin_test

import (
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestAuditShowsThatAPolicyWillBlockDNS(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	node := l.AddNode(lab.NodeConfig{})
	client, dns := addPod(node, "shop", "client"), addPod(node, "kube-system", "dns")
	held := lab.Hold(t, client, dns, lab.IPv4, lab.TCP(9153))

	l.Namespace("shop", lab.Labels{"latch-mode": "audit"})
	l.Apply("egress.yaml", networkPolicy("shop", "https", "", `{podSelector: {}, policyTypes: [Egress], egress: [{ports: [{port: 443}]}]}`))
	must.NoError(t, held.Alive())
	lab.Expect(t, lab.Allow(client, dns, lab.UDP(53), lab.TCP(443)))
	expectFlows(t, node, "--verdict audit", "allow egress client>dns 53/UDP not-isolated, would deny isolated https")
	ctl(t, node, "flows --verdict audit", 0, "audit: would deny, isolated by NetworkPolicy shop/https")
	ctl(t, node, "explain --from shop/client --to kube-system/dns --port 53/udp", 0, "after audit: deny", "it covers 443/TCP, not 53/UDP", "node1 agrees")
	ctl(t, node, "endpoints -n shop", 0, "shop/https(audit)", "open")

	l.Namespace("shop", nil)
	lab.Expect(t, lab.Deny(client, dns, lab.UDP(53)), lab.Allow(client, dns, lab.TCP(443)))
	expectFlows(t, node, "--verdict deny", "deny egress client>dns 53/UDP isolated https")
}

func TestAnAuditedAllowanceIsRecordedButOpensNothing(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.Apply("more.yaml", networkPolicy("data", "more", "latch-mode: audit", `{podSelector: {}, ingress: [{ports: [{port: 5000}]}]}`))
	lab.Expect(t, lab.Deny(s.untrusted, s.backend, lab.TCP(5000), lab.TCP(5001)))
	expectFlows(t, s.node, "--verdict deny",
		"deny ingress untrusted>backend 5000/TCP isolated backend, would allow rule more[0]",
		"deny ingress untrusted>backend 5001/TCP isolated backend")
}

func TestAWholeNodeCanBeAudited(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.Apply("restrict.yaml", `
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: restrict}
spec:
  tier: Admin
  priority: 1
  subject: {namespaces: {}}
  ingress: [{name: no-ssh, action: Deny, from: [{namespaces: {}}], protocols: [{tcp: {destinationPort: {number: 22}}}]}]
`)
	held := lab.Hold(t, s.web, s.backend, lab.IPv4, lab.TCP(4000))
	lab.Expect(t, lab.Deny(s.untrusted, s.backend, lab.TCP(22)))
	ctl(t, s.node, "flows --verdict deny", 0, `by ClusterNetworkPolicy restrict ingress[0] "no-ssh" (Admin tier)`)

	s.node.Restart("--audit")
	must.NoError(t, held.Alive())
	lab.Expect(t, lab.Allow(s.untrusted, s.backend, lab.TCP(22), lab.TCP(4000)))
	expectFlows(t, s.node, "--verdict audit",
		"allow ingress untrusted>backend 22/TCP not-isolated, would deny rule restrict[0]",
		"allow ingress untrusted>backend 4000/TCP not-isolated, would deny isolated backend")
	ctl(t, s.node, "status", 0, "audit: what policy would deny passes")
}
