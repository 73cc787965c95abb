package main

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	netv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/latch-policy/latch/conformance/internal/bigcluster"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

// A site is a node with two pods, and a Service for each. Policy i lets one team talk to
// the enforced pods on one port, and only the middle policy suits these two.
type site struct {
	layout
	lab            *lab.Lab
	node           *lab.Node
	client, server *lab.Pod
	// These are for an engine that follows an API server. The cluster's pods have nothing to do with the policies.
	api     *bigcluster.Server
	cluster *bigcluster.Cluster
	// controller is kube-router's.
	controller *lab.Process
}

// A layout is what is enforced, whichever engine does it.
type layout struct {
	policies int
	enforced ends
}

// ends says on which pods the node enforces policy. To the engine the other is a pod of another node.
type ends string

const (
	bothEnds  ends = "both pods"
	clientEnd ends = "client"
	serverEnd ends = "server"
	// The client is on the node, and the policies select other pods.
	unselected ends = "a client that no policy selects"
)

func (e ends) has(end ends) bool {
	return e == end || e == bothEnds || e == unselected && end == clientEnd
}

const teams = 100

var (
	clusterIP = netip.MustParseAddrPort("10.96.0.10:80")
	hairpinIP = netip.MustParseAddrPort("10.96.0.11:80")
)

func teamOf(policy int) int    { return policy % teams }
func portOf(policy int) uint16 { return uint16(10000 + policy) }

func teamLabels(team int) lab.Labels { return lab.Labels{"team": fmt.Sprint("t", team)} }

// memberOf returns the address of a team's pod on some other node.
func memberOf(team int) netip.Addr { return netip.AddrFrom4([4]byte{10, 200, 0, byte(1 + team)}) }

func (s *site) at(pod *lab.Pod, f lab.Family) netip.AddrPort {
	return netip.AddrPortFrom(pod.Addr(f), portOf(s.policies/2))
}

func (s *site) direct(f lab.Family) netip.AddrPort { return s.at(s.server, f) }

// openSite has no policy.
func openSite(t lab.T, l layout) *site {
	s := &site{layout: l, lab: lab.New(t)}
	s.node = s.lab.AddNode(lab.NodeConfig{NoLatch: true, NoDaemon: true})
	start := func(end ends) *lab.Pod {
		pod, err := s.node.NewSandbox(lab.PodSpec{Name: string(end), Labels: teamLabels(teamOf(l.policies / 2))})
		must.NoError(t, err)
		must.NoError(t, errors.Join(pod.Add(), pod.Publish()))
		pod.Object.Status.Phase, pod.Object.Status.HostIP = corev1.PodRunning, s.node.Addr(lab.IPv4).String()
		if !l.enforced.has(end) {
			pod.Object.Spec.NodeName, pod.Object.Status.HostIP = "other", "192.0.2.1"
		}
		return pod
	}
	s.client, s.server = start(clientEnd), start(serverEnd)
	must.NoError(t, s.node.Do(func() error {
		return proxy.Sync(proxy.IPTables, []proxy.Service{
			{Protocol: unix.IPPROTO_TCP, Frontend: clusterIP, Backends: []netip.AddrPort{s.direct(lab.IPv4)}},
			{Protocol: unix.IPPROTO_TCP, Frontend: hairpinIP, Backends: []netip.AddrPort{s.at(s.client, lab.IPv4)}},
		})
	}))
	return s
}

func (s *site) enforcedPods() (pods []*lab.Pod) {
	if s.enforced.has(clientEnd) {
		pods = append(pods, s.client)
	}
	if s.enforced.has(serverEnd) {
		pods = append(pods, s.server)
	}
	return pods
}

func (s *site) policy(i, team int, port uint16) *netv1.NetworkPolicy {
	peers := []netv1.NetworkPolicyPeer{{PodSelector: &metav1.LabelSelector{MatchLabels: teamLabels(team)}}}
	ports := []netv1.NetworkPolicyPort{{Protocol: new(corev1.ProtocolTCP), Port: new(intstr.FromInt32(int32(port)))}}
	p := &netv1.NetworkPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "NetworkPolicy"},
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: fmt.Sprint("policy-", i), UID: types.UID(fmt.Sprint("policy-", i))},
		Spec: netv1.NetworkPolicySpec{
			PolicyTypes: []netv1.PolicyType{netv1.PolicyTypeIngress, netv1.PolicyTypeEgress},
			Ingress:     []netv1.NetworkPolicyIngressRule{{From: peers, Ports: ports}}, Egress: []netv1.NetworkPolicyEgressRule{{To: peers, Ports: ports}},
		},
	}
	if s.enforced == unselected {
		p.Spec.PodSelector.MatchLabels = teamLabels(teamOf(s.policies/2 + 1))
	}
	return p
}

// servedSite is an open site whose node has a kubeconfig, for an engine to enforce the policies.
func servedSite(t lab.T, l layout) *site {
	s := openSite(t, l)
	s.api, s.cluster = serve(t, s.node), bigcluster.New(bigcluster.Size{Pods: size(2000, 100), Namespaces: 10, Nodes: 50})
	put := func(object runtime.Object) { s.api.Write(object, false) }
	s.cluster.Objects(put)
	put(s.node.Object(nil))
	put(&corev1.Namespace{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"}, ObjectMeta: metav1.ObjectMeta{Name: "default"}})
	put(s.client.Object)
	put(s.server.Object)
	for team := range teams {
		member, addr := s.client.Object.DeepCopy(), memberOf(team).String()
		member.Name, member.UID, member.Labels, member.Spec.NodeName = fmt.Sprint("member-", team), types.UID(addr), teamLabels(team), "other"
		member.Status.HostIP, member.Status.PodIP, member.Status.PodIPs = "192.0.2.1", addr, []corev1.PodIP{{IP: addr}}
		put(member)
	}
	for i := range l.policies {
		put(s.policy(i, teamOf(i), portOf(i)))
	}
	return s
}

// latchSite's daemon adopts the pods.
func latchSite(t lab.T, l layout) *site {
	s := servedSite(t, l)
	s.node.Start(logDenials(s.node)...)
	must.Become(t, "the pods are adopted", func() bool { return int(s.node.Status().Endpoints) == len(s.enforcedPods()) })
	s.awaitEnforced(t)
	return s
}

func flowLog(n *lab.Node) string { return filepath.Join(n.Dir, "flows.jsonl") }

func logDenials(n *lab.Node) []string {
	return []string{"--flow-log", flowLog(n), "--flow-log-verdicts", "deny"}
}

// awaitEnforced keeps a site that filters nothing from posting a good figure. kube-router rejects what it denies.
func (s *site) awaitEnforced(t lab.T) {
	lab.Serve(t, s.server, lab.TCP(9))
	must.Within(t, 10*must.Patience(), func() error {
		got := lab.Probe{From: s.client, To: s.server.Addr(lab.IPv4), Port: lab.TCP(9), Wait: lab.Silence()}.Run()
		if (got.Outcome == lab.Allowed) != (s.enforced == unselected) {
			return fmt.Errorf("a connection to a port that no policy names is %s", got.Outcome)
		}
		return nil
	})
}
