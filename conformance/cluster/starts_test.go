//go:build e2e

package cluster

import (
	"encoding/json"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

var starts = flag.Int("starts", 20, "how many new pods TestNewPodsAreEvaluatedFromTheirFirstPacket starts")

const (
	echoPort = 7000
	// startsAtOnce is how many new pods are on their way at any time.
	startsAtOnce = 4
)

// Each node has three servers. Policy lets a new pod reach "open", which admits
// it by label, so that node must already know the pod's address. The pod's own
// egress policy keeps it from "off-limits", and "closed" does not admit it.
func TestNewPodsAreEvaluatedFromTheirFirstPacket(t *testing.T) {
	c := clusterlab.Connect(t)
	ns := c.Namespace(t)
	ns.Policy("new", `
podSelector: {matchLabels: {app: new}}
policyTypes: [Ingress, Egress]
egress:
- to: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [open, closed]}]}}]`)
	ns.Policy("open", `
podSelector: {matchLabels: {app: open}}
ingress:
- from: [{podSelector: {matchLabels: {app: new}}}]`)
	ns.Policy("closed", `
podSelector: {matchLabels: {app: closed}}
ingress:
- from: [{podSelector: {matchLabels: {app: control}}}]`)

	specs := []clusterlab.PodSpec{{Name: "control", Node: c.Nodes[0]}}
	for _, app := range []string{"open", "off-limits", "closed"} {
		for i, node := range c.Nodes[:2] {
			specs = append(specs, clusterlab.PodSpec{
				Name: fmt.Sprintf("%s-%d", app, i), App: app, Node: node, Args: []string{"echo", fmt.Sprint(echoPort)},
			})
		}
	}
	pods := ns.Pods(specs...)
	control, open, forbidden := pods[0], pods[1:3], pods[3:]
	for _, server := range forbidden {
		await(t, standin.Answered, control, "udp", server.Port(echoPort)...)
	}
	// Without this, the allowed connections could pass for want of any policy.
	await(t, standin.TimedOut, control, "tcp", append(open[0].Port(echoPort), open[1].Port(echoPort)...)...)

	attempts := firstAttempts(open, forbidden)
	var leaks, lateHere, lateAcross int
	for _, pod := range runFirstActs(t, c, ns, attempts) {
		var results []standin.Result
		must.NoError(t, json.Unmarshal([]byte(pod.Status.ContainerStatuses[0].State.Terminated.Message), &results))
		late := map[bool]int{} // by whether the server is on the pod's node
		for i, attempt := range attempts {
			result := results[i]
			report := fmt.Sprintf("%s on %s to %s at %s %s: %s after %d retransmissions",
				pod.Name, pod.Spec.NodeName, attempt.server.Name, attempt.Protocol, attempt.To, result, result.Retransmits)
			switch {
			case !attempt.allowed && result.Outcome != standin.TimedOut:
				leaks++
				t.Error("forbidden:", report)
			case attempt.allowed && result.Outcome != standin.Answered:
				late[attempt.server.Node == pod.Spec.NodeName] = 1
				t.Error("allowed:", report)
			case result.Retransmits > 0:
				late[attempt.server.Node == pod.Spec.NodeName] = 1
				t.Log("late:", report)
			}
		}
		lateHere, lateAcross = lateHere+late[true], lateAcross+late[false]
	}
	arrivals := 0
	for _, server := range forbidden {
		arrivals += unexpectedPeersOf(t, server, control)
	}

	t.Logf("%d starts: %d forbidden attempts got through and %d reached a server; "+
		"%d pods connected on the first SYN on their own node, and %d across nodes",
		*starts, leaks, arrivals, *starts-lateHere, *starts-lateAcross)
	if lateHere > 0 {
		t.Errorf("%d pods lost their first SYN to a server on their own node", lateHere)
	}
	// Another node learns of the pod through the API server, in a race with the container's start.
	if tolerated := max(1, *starts/100); lateAcross > tolerated {
		t.Errorf("%d pods lost their first SYN to the other node, want at most %d", lateAcross, tolerated)
	}
}

type attempt struct {
	standin.Probe
	server  *clusterlab.Pod
	allowed bool
}

func firstAttempts(open, forbidden []*clusterlab.Pod) []attempt {
	var attempts []attempt
	for _, server := range forbidden {
		for _, to := range server.Port(echoPort) {
			for _, protocol := range []string{"tcp", "udp"} {
				attempts = append(attempts, attempt{standin.Probe{Protocol: protocol, To: to, Timeout: silence}, server, false})
			}
		}
	}
	for _, server := range open {
		for _, to := range server.Port(echoPort) {
			attempts = append(attempts, attempt{standin.Probe{Protocol: "tcp", To: to, Timeout: time.Minute}, server, true})
		}
	}
	return attempts
}

// runFirstActs starts the new pods, on the two nodes in turn, and returns them once they have ended.
func runFirstActs(t *testing.T, c *clusterlab.Cluster, ns *clusterlab.Namespace, attempts []attempt) []*corev1.Pod {
	var probes []standin.Probe
	for _, attempt := range attempts {
		probes = append(probes, attempt.Probe)
	}
	script, err := json.Marshal(probes)
	must.NoError(t, err)

	api := c.Client.CoreV1().Pods(ns.Name)
	name := func(i int) string { return fmt.Sprintf("new-%d", i) }
	var ended []*corev1.Pod
	for i := range *starts + startsAtOnce {
		if i >= startsAtOnce {
			must.Within(t, clusterlab.Patience, func() error {
				pod, err := api.Get(t.Context(), name(i-startsAtOnce), metav1.GetOptions{})
				if err != nil {
					return err
				}
				statuses := pod.Status.ContainerStatuses
				if len(statuses) == 0 || statuses[0].State.Terminated == nil {
					return fmt.Errorf("pod %s has not ended: %s", pod.Name, pod.Status.String())
				}
				ended = append(ended, pod)
				return nil
			})
		}
		if i < *starts {
			pod := ns.Object(clusterlab.PodSpec{Name: name(i), App: "new", Node: c.Nodes[i%2], Args: []string{"first-act", string(script)}})
			pod.Spec.RestartPolicy = corev1.RestartPolicyNever
			_, err := api.Create(t.Context(), pod, metav1.CreateOptions{})
			must.NoError(t, err)
		}
	}
	return ended
}

// unexpectedPeersOf fails the test for each peer in the server's log other than
// control, whose last datagram shows that the log is complete.
func unexpectedPeersOf(t *testing.T, server, control *clusterlab.Pod) (unexpected int) {
	const lastPort = 7001
	control.Probe(standin.Probe{Protocol: "udp", To: server.Port(echoPort)[0], SourcePort: lastPort, Timeout: time.Minute})
	var log string
	must.Within(t, clusterlab.Patience, func() error {
		log = server.Log()
		if !strings.Contains(log, fmt.Sprintf("udp %s\n", control.Port(lastPort)[0])) {
			return fmt.Errorf("%s has not logged the control datagram", server.Name)
		}
		return nil
	})
	for line := range strings.Lines(log) {
		_, from, _ := strings.Cut(strings.TrimSpace(line), " ")
		if peer, err := netip.ParseAddrPort(from); err != nil || !slices.Contains(control.Addresses, peer.Addr()) {
			unexpected++
			t.Errorf("%s logged: %s", server.Name, line)
		}
	}
	return unexpected
}
