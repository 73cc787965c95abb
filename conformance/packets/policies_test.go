package packets

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

// Every rule admits the first two ports, unless it is anyPort.
const (
	openPort   = 7000 // for the lab's echo servers, and for puppets
	heldPort   = 7001 // for connections whose two ends a test holds
	closedPort = 7999
)

var (
	open   = []lab.Port{lab.TCP(openPort), lab.UDP(openPort)}
	closed = []lab.Port{lab.TCP(closedPort), lab.UDP(closedPort)}
)

// A rule is a NetworkPolicy rule's peers and ports, in YAML.
type rule struct{ peers, ports string }

func peers(peers ...string) rule {
	const ports = "{protocol: TCP, port: 7000, endPort: 7001}, {protocol: UDP, port: 7000, endPort: 7001}, {protocol: SCTP, port: 7000, endPort: 7001}"
	return rule{strings.Join(peers, ", "), ports}
}

// pods admits an app's pods, in any namespace.
func pods(app string) rule {
	return peers(fmt.Sprintf("{namespaceSelector: {}, podSelector: {matchLabels: {app: %s}}}", app))
}

func blocks(cidrs ...string) rule {
	var all []string
	for _, cidr := range cidrs {
		all = append(all, fmt.Sprintf("{ipBlock: {cidr: %q}}", cidr))
	}
	return peers(all...)
}

// hosts admits hosts by their addresses.
func hosts(hosts ...*lab.Host) rule {
	var cidrs []string
	for _, host := range hosts {
		for _, addr := range host.Addrs {
			cidrs = append(cidrs, alone(addr).String())
		}
	}
	return blocks(cidrs...)
}

func alone(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

func (r rule) anyPort() rule { return rule{peers: r.peers} }

// ingress isolates an app, which may be written "namespace/app", and lets in what the rules admit.
func ingress(app string, rules ...rule) string { return networkPolicy(app, "Ingress", "from", rules) }

// egress is ingress for the other direction.
func egress(app string, rules ...rule) string { return networkPolicy(app, "Egress", "to", rules) }

// isolated applies the same rules in both directions.
func isolated(app string, rules ...rule) string {
	return ingress(app, rules...) + egress(app, rules...)
}

// mayCall isolates two apps, so that nothing passes but the client's calls and their replies.
func mayCall(client, server string) string {
	_, clientApp := splitName(client)
	_, serverApp := splitName(server)
	return ingress(client) + egress(client, pods(serverApp)) + ingress(server, pods(clientApp)) + egress(server)
}

func networkPolicy(app, policyType, peersField string, rules []rule) string {
	namespace, app := splitName(app)
	var list []string
	for _, r := range rules {
		list = append(list, fmt.Sprintf("{%s: [%s], ports: [%s]}", peersField, r.peers, r.ports))
	}
	return fmt.Sprintf(`---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {namespace: %s, name: %[2]s-%[3]s}
spec:
  podSelector: {matchLabels: {app: %[2]s}}
  policyTypes: [%[4]s]
  %[3]s: [%[5]s]
`, namespace, app, strings.ToLower(policyType), policyType, strings.Join(list, ", "))
}
