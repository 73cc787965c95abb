//go:build e2e

package lifecycle

import (
	"errors"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

const (
	manifest       = "install/manifests/latch.yaml"
	removeManifest = "install/manifests/latch-remove.yaml"
)

func TestRenderedManifest(t *testing.T) {
	c := connect(t)
	before := c.footprints(t)
	late, prompt := c.nodes[0], c.nodes[1]

	step(t, "apply installs", func(t *testing.T) {
		c.kubectl(t, "apply", "-f", manifest)
		// Only so that the test can hold the daemon off a node.
		c.kubectl(t, "patch", "daemonset", "latch", "--patch", `{"spec":{"template":{"spec":{"affinity":{"nodeAffinity":{
			"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"held","operator":"DoesNotExist"}]}]}}}}}}}`)
		c.awaitRollout(t)
	})

	step(t, "pods that start before Latch after a reboot are adopted", func(t *testing.T) {
		chained := late.conflist(t)
		c.kubectl(t, "label", "node", late.Name, "held=1")
		c.kubectl(t, "wait", "--for=delete", "pod", "--selector=app.kubernetes.io/name=latch",
			"--field-selector=spec.nodeName="+late.Name, "--timeout", clusterlab.Patience.String())
		if now := late.conflist(t); now != chained || !strings.Contains(now, "latch") {
			t.Fatalf("without its pod, the node has the conflist %s", now)
		}
		// A runtime that reads drop-ins would start no pod before Latch.
		must.NoError(t, os.RemoveAll(late.path(t, "/etc/cni/net.d/lab")))
		must.NoError(t, errors.Join(late.Reboot(), prompt.Reboot()))

		pods := c.ns.Pods(
			clusterlab.PodSpec{Name: "client", Node: late.Name}, clusterlab.PodSpec{Name: "untrusted", Node: late.Name},
			clusterlab.PodSpec{Name: "server", Node: late.Name, Args: echo},
			clusterlab.PodSpec{Name: "far-server", App: "server", Node: prompt.Name, Args: echo})
		client, untrusted, server, far := pods[0], pods[1], pods[2], pods[3]
		awaitOpen(t, untrusted, server)
		awaitEnforced(t, far, client, untrusted)
		allowed := newTraffic(t)
		allowed.allowed(t, client, append(server.Port(echoPort), far.Port(echoPort)...)...)

		// With the chain back and the run directory empty, a pod waits, and Latch's own does not.
		must.NoError(t, os.WriteFile(late.path(t, clusterlab.ConflistPath), []byte(chained), 0o644))
		c.create(t, clusterlab.PodSpec{Name: "patient", Node: late.Name}, func(*corev1.PodSpec) {})
		c.kubectl(t, "label", "node", late.Name, "held-")
		if late.adopted(t, c.ns.WaitForPod("patient")) {
			t.Error("a pod started through a chain that had no daemon")
		}
		awaitEnforced(t, server, client, untrusted)
		late.awaitStatus(t, "three adopted pods", func(s *adminv1.StatusResponse) bool { return s.GetAdopted() == 3 })
		allowed.Flow(t)
		c.awaitRollout(t)
	})

	step(t, "the removal manifest restores the nodes", func(t *testing.T) {
		c.kubectl(t, "delete", "-f", manifest)
		c.kubectl(t, "apply", "-f", removeManifest)
		c.kubectl(t, "wait", "--for=condition=Complete", "job/latch-remove", "--timeout", clusterlab.Patience.String())
		c.kubectl(t, "delete", "--ignore-not-found", "-f", removeManifest)
		c.expectRemoved(t, before)
	})
}
