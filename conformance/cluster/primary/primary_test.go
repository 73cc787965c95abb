//go:build e2e

// Package primary installs the chart on a running cluster, and sends traffic by
// each route that the lab's primary sets up. It leaves Latch installed.
package primary

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

func TestMain(m *testing.M) { clusterlab.MainWithoutLatch(m) }

// Every pod and the outside host serve all three ports.
const (
	open          = 7000
	egressDenied  = 7001
	ingressDenied = 7002

	// silence is how long a probe waits before it counts as unanswered.
	silence = time.Second
)

const serverPolicy = `
podSelector: {matchLabels: {app: server}}
ingress:
- from: [{podSelector: {matchLabels: {app: client}}}, {ipBlock: {cidr: "%s/32"}}, {ipBlock: {cidr: "%s/128"}}]
  ports: [{port: 7000, endPort: 7001}, {port: 7000, endPort: 7001, protocol: UDP}]`

const clientPolicy = `
podSelector: {matchLabels: {app: client}}
policyTypes: [Ingress, Egress]
egress:
- to: [{podSelector: {matchLabels: {app: server}}}, {ipBlock: {cidr: "%s/32"}}, {ipBlock: {cidr: "%s/128"}}]
  ports: [{port: 7000}, {port: 7002}, {port: 7000, protocol: UDP}, {port: 7002, protocol: UDP}]`

type site struct {
	*clusterlab.Cluster
	ns          *clusterlab.Namespace
	here, there *clusterlab.Node
	// Behind two interfaces, each pair has a pod on both.
	clients, farServers   []*clusterlab.Pod
	nearServer, untrusted *clusterlab.Pod
	service               []netip.AddrPort
}

func TestPolicyHoldsBehindThePrimary(t *testing.T) {
	c := clusterlab.Connect(t)
	lab, outside := c.Lab(t), clusterlab.Outside()
	s := &site{Cluster: c, ns: c.Namespace(t), here: lab.Nodes()[0], there: lab.Nodes()[1]}
	s.ns.Policy("servers", fmt.Sprintf(serverPolicy, outside[0], outside[1]))
	s.ns.Policy("clients", fmt.Sprintf(clientPolicy, outside[0], outside[1]))
	s.service = s.ns.Service("server", 90, open)

	// These run before Latch does, and are adopted.
	s.farServers = s.start(t, s.there, "server", "far-0", "far-1")
	must.NoError(t, lab.Install())
	s.clients = s.start(t, s.here, "client", "client-0", "client-1")
	s.nearServer, s.untrusted = s.start(t, s.here, "server", "near")[0], s.start(t, s.here, "none", "untrusted")[0]

	t.Run("the primary is the real one", s.realPrimary)
	t.Run("every pod is Enforced", s.enforced)
	t.Run("between pods", s.betweenPods)
	t.Run("to the outside", s.toOutside)
	if lab.Primary() != clusterlab.Reference {
		t.Run("from the outside to a hostPort", s.toHostPorts)
	}
	t.Run("a pod made again under its name", s.recreated)
}

// hostPort returns the node's port for a port of the far server of that name.
func hostPort(name string, port uint16) uint16 {
	return port + map[string]uint16{"far-0": 1000, "far-1": 2000}[name]
}

// start runs pods that become ready only if the kubelet's probe reaches them.
func (s *site) start(t *testing.T, node *clusterlab.Node, app string, names ...string) (pods []*clusterlab.Pod) {
	for _, name := range names {
		pod := s.ns.Object(clusterlab.PodSpec{
			Name: name, App: app, Node: node.Name,
			Args: []string{"echo", fmt.Sprint(open), fmt.Sprint(egressDenied), fmt.Sprint(ingressDenied)},
		})
		container := &pod.Spec.Containers[0]
		container.ReadinessProbe = &corev1.Probe{
			ProbeHandler:  corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt(ingressDenied)}},
			PeriodSeconds: 1, TimeoutSeconds: 10,
		}
		for _, port := range []uint16{open, ingressDenied} {
			if published := hostPort(name, port); published != port {
				container.Ports = append(container.Ports, corev1.ContainerPort{ContainerPort: int32(port), HostPort: int32(published)})
			}
		}
		_, err := s.Client.CoreV1().Pods(s.ns.Name).Create(t.Context(), pod, metav1.CreateOptions{})
		must.NoError(t, err)
	}
	for _, name := range names {
		pods = append(pods, s.ns.WaitForPod(name))
	}
	return pods
}

// realPrimary looks for what only the primary's own code sets up.
func (s *site) realPrimary(t *testing.T) {
	marks := map[clusterlab.Primary][]string{
		clusterlab.Reference:     {"10.244.2.0/24 via 192.168.77.12 dev eth0"},
		clusterlab.FlannelVXLAN:  {"FLANNEL-POSTRTG", "via 10.244.2.0 dev flannel.1", "via fd00:244:2:: dev flannel-v6.1"},
		clusterlab.FlannelHostGW: {"FLANNEL-POSTRTG", "10.244.2.0/24 via 192.168.77.12", "fd00:244:2::/64 via fd00:77::12"},
		clusterlab.AWSIPv4:       {"AWS-SNAT-CHAIN-0", "dev eni", "dev eth1 table 2", "1536:\tfrom 10.244.1."},
		clusterlab.AWSIPv6:       {"CNI-E4-", "dev eni", "dev veth"},
	}[s.Lab(t).Primary()]
	state, err := s.here.Run("sh", "-ec", "ip route show table all; ip rule; iptables --wait --table nat --list-rules")
	must.NoError(t, err)
	for _, mark := range marks {
		if !strings.Contains(state, mark) {
			t.Errorf("%s lacks %q:\n%s", s.here.Name, mark, state)
		}
	}
}

func (s *site) enforced(t *testing.T) {
	must.Within(t, clusterlab.Patience, func() error {
		pods, err := s.Client.CoreV1().Pods(s.ns.Name).List(t.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		for _, pod := range pods.Items {
			if !slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
				return c.Type == api.PodCondition && c.Reason == "PolicyInForce"
			}) {
				return fmt.Errorf("%s has conditions %v", pod.Name, pod.Status.Conditions)
			}
		}
		return nil
	})
}

func (s *site) betweenPods(t *testing.T) {
	allowed, denied := slices.Clone(s.service), s.untrusted.Port(open)
	for _, server := range append(s.farServers, s.nearServer) {
		allowed = append(allowed, server.Port(open)...)
		denied = slices.Concat(denied, server.Port(egressDenied), server.Port(ingressDenied))
	}
	for _, client := range s.clients {
		expect(t, client, allowed, denied)
	}
	expect(t, s.untrusted, s.untrusted.Port(open), slices.Concat(allowed, s.clients[0].Port(open), s.clients[1].Port(open)))
}

// toOutside always includes IPv4, which AWS's IPv6 pods send through their second veth.
func (s *site) toOutside(t *testing.T) {
	addresses := clusterlab.Outside()
	if s.Lab(t).Primary() == clusterlab.AWSIPv4 {
		addresses = addresses[:1]
	}
	var allowed, denied []netip.AddrPort
	for _, address := range addresses {
		allowed, denied = append(allowed, serveOutside(t, address, open)), append(denied, serveOutside(t, address, egressDenied))
	}
	expect(t, s.untrusted, denied, nil)
	for _, client := range s.clients {
		expect(t, client, allowed, denied)
		want := s.here.Addresses[0]
		if s.Lab(t).Primary() == clusterlab.Reference {
			want = client.Addresses[0]
		}
		if got := client.Probe(standin.Probe{Protocol: "udp", To: allowed[0], Timeout: time.Minute}); got.Server != want.String() {
			t.Errorf("%s arrived outside from %q (%s), want from %s", client.Name, got.Server, got, want)
		}
	}
}

// serveOutside accepts TCP connections, and answers each datagram with its source address.
func serveOutside(t *testing.T, address netip.Addr, port uint16) netip.AddrPort {
	at := netip.AddrPortFrom(address, port)
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(at))
	must.NoError(t, err)
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(at))
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, errors.Join(listener.Close(), conn.Close())) })
	go func() {
		for {
			_, from, err := conn.ReadFromUDPAddrPort(make([]byte, 64))
			if err != nil {
				return
			}
			_, _ = conn.WriteToUDPAddrPort([]byte(from.Addr().String()), from)
		}
	}()
	return at
}

// From a pod on AWS's second interface, the reply must leave by the first, which takes AWS's connection mark.
func (s *site) toHostPorts(t *testing.T) {
	for family, from := range clusterlab.Outside() {
		if !slices.ContainsFunc(s.nearServer.Addresses, func(a netip.Addr) bool { return a.Is4() == from.Is4() }) {
			continue
		}
		for _, server := range s.farServers {
			dial := func(port uint16, wait time.Duration) error {
				dialer := net.Dialer{Timeout: wait, LocalAddr: &net.TCPAddr{IP: from.AsSlice()}}
				conn, err := dialer.Dial("tcp", netip.AddrPortFrom(s.there.Addresses[family], hostPort(server.Name, port)).String())
				if err != nil {
					return err
				}
				defer conn.Close()
				return clusterlab.Exchange(conn, wait)
			}
			must.NoError(t, dial(open, time.Minute))
			if err := dial(ingressDenied, silence); !os.IsTimeout(err) {
				t.Errorf("from %s to the denied hostPort of %s: got %v, want a time-out", from, server.Name, err)
			}
		}
	}
}

// AWS's plugin gives the new pod the old one's veth name.
func (s *site) recreated(t *testing.T) {
	old := s.clients[0]
	_, err := s.Kubectl("", "delete", "pod", old.Name, "--namespace", s.ns.Name)
	must.NoError(t, err)
	again := s.start(t, s.here, "none", old.Name)[0]
	expect(t, again, s.untrusted.Port(open), slices.Concat(s.nearServer.Port(open), s.farServers[0].Port(open)))
}

// expect waits until the pod reaches each allowed address over TCP and UDP.
// Its first attempts at the denied ones must then go unanswered.
func expect(t *testing.T, from *clusterlab.Pod, allowed, denied []netip.AddrPort) {
	t.Helper()
	probe := func(want standin.Outcome, addresses []netip.AddrPort) (err error) {
		var probes []standin.Probe
		for _, to := range addresses {
			probes = append(probes, standin.Probe{Protocol: "tcp", To: to, Timeout: silence}, standin.Probe{Protocol: "udp", To: to, Timeout: silence})
		}
		results, err := from.Agent().Probe(probes)
		must.NoError(t, err)
		for i, result := range results {
			if result.Outcome != want {
				err = errors.Join(err, fmt.Errorf("%s to %s %s: got %s, want %s", from.Name, probes[i].Protocol, probes[i].To, result, want))
			}
		}
		return err
	}
	must.Within(t, clusterlab.Patience, func() error { return probe(standin.Answered, allowed) })
	if len(denied) > 0 {
		must.NoError(t, probe(standin.TimedOut, denied))
	}
}
