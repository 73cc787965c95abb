package upgrade_test

import (
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/latch-policy/latch/conformance/internal/dnszone"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

// Policy opens the first two ports between some pods, and the last between none.
const (
	openPort   = 7000 // for new connections
	heldPort   = 7001
	closedPort = 7002
)

var (
	open = []lab.Port{lab.TCP(openPort), lab.UDP(openPort)}

	// Idle UDP flows must outlast a slow test, and a short TTL must not.
	flags = []string{"--timeout-datagram=1h", "--timeout-stream=1h", "--dns-min-ttl=0"}
)

// node runs the release's programs at first, with a pod for each kind of flow.
type node struct {
	*lab.Cluster
	releaseDir string

	client    *lab.Pod // may call the pods labelled app=server
	server    *lab.Pod
	adopted   *lab.Pod // a server that started before Latch
	untrusted *lab.Pod // no policy selects it or admits it
	hairpin   *lab.Pod // isolated in both directions, and its own Service's backend
	browser   *lab.Pod // may call only the names under allowed.example

	// services are the cluster IPs that lead to each backend.
	services map[*lab.Pod][]netip.Addr

	zone     dnszone.Zone
	resolver *lab.Pod
	// These have a name with a long TTL, one with a short TTL, and one that is resolved only after the upgrade.
	known, expired, later *lab.Host
}

func newNode(t *testing.T, config lab.NodeConfig) *node {
	config.Flags = slices.Concat(config.Flags, flags)
	config.NoLatch, config.NoDaemon = true, true
	n := &node{Cluster: lab.NewCluster(t, config), releaseDir: lab.BuildCommit(t, release)}
	must.NoError(t, n.Node.Sysctl("net/netfilter/nf_conntrack_udp_timeout=3600", "net/netfilter/nf_conntrack_udp_timeout_stream=3600"))
	n.admit("client")
	n.allowNames("*.allowed.example")
	n.Policy("client", `podSelector: {matchLabels: {app: client}}, policyTypes: [Ingress, Egress],
		egress: [{to: [{podSelector: {matchLabels: {app: server}}}], `+allowedPorts+`}]`)
	n.Policy("hairpin", `podSelector: {matchLabels: {app: hairpin}}, policyTypes: [Ingress, Egress]`)
	n.adopted = n.Pod("adopted", "app=server")

	n.Node.Latchd = filepath.Join(n.releaseDir, "latchd")
	n.useReleasedClients()
	n.Node.Start()
	must.Become(t, "the release has adopted the pod", func() bool { return n.Node.Status().Adopted == 1 })
	n.Node.Chain = append(n.Node.Chain, n.Node.LatchPlugin())

	n.client, n.server, n.untrusted = n.Pod("client", "app=client"), n.Pod("server", "app=server"), n.Pod("untrusted", "app=untrusted")
	n.hairpin, n.browser = n.Pod("hairpin", "app=hairpin"), n.Pod("browser", "app=browser")
	n.resolver = n.Pod("kube-system/dns", "k8s-app=kube-dns")
	n.zone.Serve(t, n.resolver.Host)
	n.known = n.AddOutside("198.51.100.1", "2001:db8::1")
	n.expired = n.AddOutside("198.51.100.2", "2001:db8::2")
	n.later = n.AddOutside("198.51.100.3", "2001:db8::3")
	n.addServices(n.server, n.untrusted, n.hairpin, n.resolver)
	return n
}

func (n *node) useReleasedClients() {
	n.Node.Latchctl, n.Node.PluginDirs = filepath.Join(n.releaseDir, "latchctl"), []string{n.releaseDir}
}

func (n *node) useCurrentClients() { n.Node.Latchctl, n.Node.PluginDirs = "", nil }

var allowedPorts = fmt.Sprintf("ports: [{port: %[1]d, endPort: %[2]d}, {protocol: UDP, port: %[1]d, endPort: %[2]d}]", openPort, heldPort)

// admit lets one app, and no other, call the servers.
func (n *node) admit(app string) {
	n.T.Helper()
	n.Policy("server", `podSelector: {matchLabels: {app: server}}, policyTypes: [Ingress, Egress],
		ingress: [{from: [{podSelector: {matchLabels: {app: `+app+`}}}], `+allowedPorts+`}]`)
}

// allowNames lets the browser ask DNS, and reach nothing but the names that match.
func (n *node) allowNames(patterns ...string) {
	n.T.Helper()
	const everywhere = "{networks: [0.0.0.0/0, '::/0']}"
	n.ClusterPolicy("names", `tier: Admin, priority: 10,
		subject: {pods: {namespaceSelector: {}, podSelector: {matchLabels: {app: browser}}}}, egress: [
		{action: Accept, to: [`+everywhere+`], protocols: [{udp: {destinationPort: {number: 53}}}]},
		{action: Accept, to: [{domainNames: ['`+strings.Join(patterns, "', '")+`']}]},
		{action: Deny, to: [`+everywhere+`]}]`)
}

// addServices gives each backend a cluster IP of each family, and the resolver a node port.
func (n *node) addServices(backends ...*lab.Pod) {
	n.T.Helper()
	n.services = map[*lab.Pod][]netip.Addr{}
	v4, v6 := netip.MustParseAddr("10.96.0.0"), netip.MustParseAddr("fd00:96::")
	var all []proxy.Service
	for _, backend := range backends {
		v4, v6 = v4.Next(), v6.Next()
		n.services[backend] = []netip.Addr{v4, v6}
		for _, port := range []uint16{53, openPort, heldPort, closedPort} {
			all = append(all, proxy.TCPAndUDP(lab.At(port, v4, v6), lab.At(port, backend.Addrs...))...)
		}
	}
	for _, nodePort := range proxy.TCPAndUDP(lab.At(heldPort, n.Node.Addrs...), lab.At(heldPort, n.resolver.Addrs...)) {
		nodePort.Masquerade = true
		all = append(all, nodePort)
	}
	must.NoError(n.T, n.Node.Do(func() error { return proxy.Sync(proxy.NFTables, all) }))
}

// resolve has the browser learn a host's address of one family, through the DNS Service.
func (n *node) resolve(host *lab.Host, f lab.Family, ttl time.Duration) {
	n.T.Helper()
	name := fmt.Sprintf("host-%x.allowed.example", host.Addr(lab.IPv4).AsSlice())
	n.zone.Publish(uint32(ttl.Seconds()), host.Addrs, name)
	server := (&lab.Host{Addrs: n.services[n.resolver]}).Addr(f)
	must.NoError(n.T, n.browser.Do(func() error {
		client := dns.Client{Timeout: must.Patience()}
		_, _, err := client.Exchange(dnszone.Query(name, f), net.JoinHostPort(server.String(), "53"))
		return err
	}))
}
