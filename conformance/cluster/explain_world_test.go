//go:build e2e

package cluster

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

// world is what explain is asked about: pods on both nodes, and Services of each sort over them.
type world struct {
	*clusterlab.Cluster
	ns       *clusterlab.Namespace
	pods     []*clusterlab.Pod
	hosts    []*clusterlab.Pod // one on each node's network
	services []*corev1.Service
	senders  []*sender
	resolver netip.AddrPort
	outside  []netip.Addr
}

type sender struct {
	// kind is pod, node or outside.
	kind string
	// names are the sender as an end, for IPv4 and for IPv6.
	names [2]string
	// agent is nil for the outside, which is the test itself.
	agent *clusterlab.Agent
	probe func([]standin.Probe) ([]standin.Result, error)
}

// Every pod serves both ports, and gives one of them the name http.
var servedPorts = []uint16{7000, 7001}

func newWorld(t *testing.T, c *clusterlab.Cluster) *world {
	w := &world{Cluster: c, ns: c.Namespace(t)}
	names := []string{"a-0", "a-1", "b-0", "b-1", "c-1", "host-0", "host-1"}
	for i, name := range names {
		app, node := name[:len(name)-2], int(name[len(name)-1]-'0')
		pod := w.ns.Object(clusterlab.PodSpec{Name: name, App: app, Node: c.Nodes[node], Args: []string{"echo", "7000", "7001"}})
		pod.Labels["side"], pod.Spec.Hostname, pod.Spec.Subdomain = fmt.Sprint("s", node), name, "headless"
		pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{Name: "http", ContainerPort: int32(servedPorts[i%2])}}
		if app == "host" {
			pod.Spec.HostNetwork, pod.Spec.Containers[0].Args, pod.Spec.Containers[0].Ports = true, nil, nil
		}
		must.Get(c.Client.CoreV1().Pods(w.ns.Name).Create(t.Context(), pod, metav1.CreateOptions{}))
	}
	w.addService(t, "named", "a", intstr.FromString("http"), func(*corev1.ServiceSpec) {})
	w.addService(t, "single", "c", intstr.FromInt(7000), func(*corev1.ServiceSpec) {})
	w.addService(t, "local", "b", intstr.FromInt(7001), func(spec *corev1.ServiceSpec) {
		spec.ExternalTrafficPolicy, spec.InternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal, new(corev1.ServiceInternalTrafficPolicyLocal)
	})
	w.addService(t, "headless", "a", intstr.FromInt(7000), func(spec *corev1.ServiceSpec) {
		spec.Type, spec.ClusterIP = corev1.ServiceTypeClusterIP, corev1.ClusterIPNone
	})
	w.resolver = c.StartDNS(t)[0]

	for _, name := range names {
		pod := w.ns.WaitForPod(name)
		s := &sender{"pod", [2]string{w.ns.Name + "/" + name, w.ns.Name + "/" + name}, pod.Agent(), pod.Agent().Probe}
		if strings.HasPrefix(name, "host") {
			s.kind, s.names, w.hosts = "node", [2]string{"node:" + pod.Node, "node:" + pod.Node}, append(w.hosts, pod)
		} else {
			w.pods = append(w.pods, pod)
		}
		w.senders = append(w.senders, s)
	}
	for _, node := range w.hosts[0].Addresses {
		// This sends nothing, and only finds the source address.
		conn := must.Get(net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(node, 9))))
		w.outside = append(w.outside, conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap())
		must.NoError(t, conn.Close())
	}
	w.senders = append(w.senders, &sender{"outside", [2]string{w.outside[0].String(), w.outside[1].String()}, nil, func(probes []standin.Probe) (results []standin.Result, err error) {
		err = standin.Agent{}.Probe(probes, &results)
		return results, err
	}})

	// Without policies everything connects, once both kube-proxies and the resolver have caught up.
	questions := w.questions()
	must.Within(t, clusterlab.Patience, func() error {
		w.observe(t, questions)
		questions = slices.DeleteFunc(questions, func(q *question) bool { return q.failed == 0 })
		for _, q := range questions {
			q.failed = 0
		}
		if len(questions) > 0 {
			return fmt.Errorf("these fail without any policy: %v", questions)
		}
		return nil
	})
	return w
}

func (w *world) addService(t *testing.T, name, app string, target intstr.IntOrString, edit func(*corev1.ServiceSpec)) {
	service := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.ServiceSpec{
		Type: corev1.ServiceTypeNodePort, Selector: map[string]string{"app": app}, IPFamilyPolicy: new(corev1.IPFamilyPolicyPreferDualStack),
		Ports: []corev1.ServicePort{{Port: 80, TargetPort: target}},
	}}
	edit(&service.Spec)
	w.services = append(w.services, must.Get(w.Client.CoreV1().Services(w.ns.Name).Create(t.Context(), service, metav1.CreateOptions{})))
}

// questions has every route from every sender, in each family.
func (w *world) questions() (all []*question) {
	for _, s := range w.senders {
		for family, first := range w.pods[0].Addresses {
			ask := func(route, to string, addr netip.Addr, port uint16) {
				all = append(all, &question{
					From: s.names[map[bool]int{true: 1}[first.Is6()]], To: to, Port: port, IPv6: first.Is6(), Expect: "allow",
					route: s.kind + " to " + route, sender: s, addr: addr,
				})
			}
			for _, service := range w.services[:3] {
				for _, host := range w.hosts {
					ask("NodePort", host.Addresses[family].String(), host.Addresses[family], uint16(service.Spec.Ports[0].NodePort))
				}
				if ip := service.Spec.ClusterIPs[family]; s.kind != "outside" {
					ask("cluster IP", ip, netip.MustParseAddr(ip), 80)
				}
			}
			for _, pod := range w.pods {
				for _, port := range servedPorts {
					// A pod's packet to its own address never leaves it.
					if s.kind != "outside" && s.names[0] != w.ns.Name+"/"+pod.Name {
						ask("pod address", pod.Addresses[family].String(), pod.Addresses[family], port)
					}
				}
			}
			if name := "headless." + w.ns.Name + ".svc.cluster.local"; s.kind == "pod" {
				ask("headless name", name, netip.Addr{}, 7000)
				ask("headless name", "a-1."+name, netip.Addr{}, 7001)
			}
		}
	}
	return all
}

// applyRandomPolicies replaces the policies, and waits until both nodes enforce the new ones.
func (w *world) applyRandomPolicies(t *testing.T, random *rand.Rand, seed uint64, plugin func(string) *exec.Cmd) string {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	some := func(most int, one func() string) string {
		items := make([]string, 1+random.IntN(most))
		for i := range items {
			items[i] = one()
		}
		return "[" + strings.Join(items, ", ") + "]"
	}
	selector := func() string {
		return "{matchLabels: {" + pick("", "app: a", "app: b", "app: c", "side: s0", "side: s1") + "}}"
	}
	networks := w.networks(t)
	peer := func() string {
		block := "{ipBlock: {cidr: '" + pick(networks...) + "'}}"
		return pick("{podSelector: "+selector()+"}", block, block)
	}
	ports := func() string {
		return pick("[]", "[]", "[port: 7000]", "[port: 7001]", "[port: http]", "[port: 80, port: 7000]", "[{port: 7001, endPort: 32767}]")
	}
	rules := func(key string) string {
		return some(3, func() string { return fmt.Sprintf("{%s: %s, ports: %s}", key, some(4, peer), ports()) })
	}

	var text strings.Builder
	add := func(name, labels, spec string) {
		fmt.Fprintf(&text, "---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: %s, name: %s, labels: {%s}}, spec: {%s}}\n", w.ns.Name, name, labels, spec)
	}
	for i := range 3 {
		add(fmt.Sprint("in-", i), "", fmt.Sprintf("podSelector: %s, ingress: %s", selector(), rules("from")))
	}
	add("out", "", fmt.Sprintf("podSelector: %s, policyTypes: [Egress], egress: %s", selector(), rules("to")))
	add("dns", "", fmt.Sprintf("podSelector: {matchLabels: {app: %s}}, policyTypes: [Egress], egress: [ports: [{port: 53, protocol: UDP}], {to: %s}]", pick("a", "b"), some(6, peer)))
	// An audited policy changes nothing. It is written last, and shows that a node has the others.
	marker := fmt.Sprintf("%s-seed-%d", w.ns.Name, seed)
	add(marker, "latch-mode: audit", "podSelector: {}")
	fmt.Fprintf(&text, `---
{apiVersion: policy.networking.k8s.io/v1beta1, kind: ClusterNetworkPolicy, metadata: {name: admin-%s, labels: {test: %s}}, spec: {tier: Admin, priority: 1,
 subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: %[2]s}}},
 egress: [{action: %s, to: [%s], protocols: [tcp: {destinationPort: {range: %s}}]}]}}
`, marker, w.ns.Name, pick("Accept", "Deny"), pick("nodes: {}", "networks: ['"+pick(networks...)+"']"), pick("{start: 7001, end: 7002}", "{start: 30000, end: 32767}"))

	remove := func() {
		must.Get(w.Kubectl("", "delete", "--wait=false", "clusternetworkpolicy", "-l", "test="+w.ns.Name))
	}
	remove()
	t.Cleanup(remove)
	must.NoError(t, w.Client.NetworkingV1().NetworkPolicies(w.ns.Name).DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	must.Get(w.Kubectl(text.String(), "create", "-f", "-"))
	for _, host := range w.hosts {
		awaitOutput(t, plugin, "endpoints -o json --node "+host.Node, 0, `"`+marker+`"`, `"admin-`+marker+`"`)
	}
	return text.String()
}

// networks are those that tell senders and their disguises apart: each node's address, its
// pod range, and the tunnel and the gateway in that. Cluster IPs are there to match nothing.
func (w *world) networks(t *testing.T) (networks []string) {
	single := func(addrs ...netip.Addr) {
		for _, addr := range addrs {
			networks = append(networks, netip.PrefixFrom(addr, addr.BitLen()).String())
		}
	}
	for _, host := range w.hosts {
		single(host.Addresses...)
		for _, cidr := range must.Get(w.Client.CoreV1().Nodes().Get(t.Context(), host.Node, metav1.GetOptions{})).Spec.PodCIDRs {
			first := netip.MustParsePrefix(cidr).Addr()
			single(first, first.Next())
			networks = append(networks, cidr)
		}
	}
	single(w.outside...)
	single(netip.MustParseAddr(w.services[0].Spec.ClusterIP))
	return append(networks, "0.0.0.0/0", "::/0")
}
