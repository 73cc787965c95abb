//go:build e2e

package lifecycle

import (
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

// tainted names the nodes that have Latch's taint.
func (c *cluster) tainted(t *testing.T) (names []string) {
	t.Helper()
	nodes, err := c.Client.CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
	must.NoError(t, err)
	for _, node := range nodes.Items {
		if slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return strings.Contains(taint.Key, "latch") }) {
			names = append(names, node.Name)
		}
	}
	return names
}

func (c *cluster) awaitTainted(t *testing.T, want ...string) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() error {
		if got := c.tainted(t); !slices.Equal(got, want) {
			return fmt.Errorf("the tainted nodes are %v, want %v", got, want)
		}
		return nil
	})
}

// awaitUnreachable waits for the row of `kubectl latch status` that only the hub can give.
func (c *cluster) awaitUnreachable(t *testing.T, node string) {
	t.Helper()
	plugin := clusterlab.BuildPlugin(t)
	row := regexp.MustCompile(`(?m)^` + node + ` +- +Unreachable +no daemon there reports to the hub`)
	must.Within(t, clusterlab.Patience, func() error {
		cmd := exec.Command(plugin, "status", "--kubeconfig", c.lab.Kubeconfig())
		if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 1 || !row.Match(out) {
			return fmt.Errorf("status exits %d:\n%s", cmd.ProcessState.ExitCode(), out)
		}
		return nil
	})
}

func TestANodeThatJoinsGetsNoPodBeforeLatch(t *testing.T) {
	for name, values := range map[string]string{
		"tainted by admission": "hub.extraArgs={--taint-after=1h}",
		"tainted by the hub":   "admissionPolicy.newNodes=false",
	} {
		t.Run(name, func(t *testing.T) { join(t, values) })
	}
}

func join(t *testing.T, values string) {
	c := connect(t)
	old, joining := c.nodes[0], c.nodes[1]
	before := c.footprints(t)
	// Without its image, Latch's pod does not start there until the test lets it.
	const image = clusterlab.ImageRepository + ":"
	must.Get(joining.ctr("images", "remove", image+secondTag))
	ranges := c.kubectl(t, "get", "node", joining.Name, "-o", "jsonpath={.spec.podCIDRs}")
	must.NoError(t, joining.Stop())
	c.kubectl(t, "delete", "node", joining.Name)
	must.NoError(t, c.lab.InstallChart(secondTag, "--set", values))
	c.awaitState(t, "servers", "Enforced", "")

	pods := c.ns.Pods(clusterlab.PodSpec{Name: "client", Node: old.Name}, clusterlab.PodSpec{Name: "untrusted", Node: old.Name})
	servers := []string{"server-0", "server-1", "server-2"}
	for _, name := range servers {
		c.create(t, clusterlab.PodSpec{Name: name, App: "server", Args: echo}, func(pod *corev1.PodSpec) {
			pod.NodeSelector = map[string]string{corev1.LabelHostname: joining.Name}
		})
	}
	// The lab's routes are fixed, so the node must come back with its pod ranges.
	created, err := c.Kubectl(fmt.Sprintf(`---
{apiVersion: v1, kind: Node, metadata: {name: %[1]s, labels: {kubernetes.io/os: linux, kubernetes.io/hostname: %[1]s}}, spec: {podCIDRs: %s}}`, joining.Name, ranges),
		"create", "-f", "-", "-o", "jsonpath={.spec.taints[*].key}")
	must.NoError(t, err)
	if byAdmission := !strings.Contains(values, "newNodes=false"); strings.Contains(created, "latch") != byAdmission {
		t.Errorf("the node registered with the taints %q", created)
	}
	must.NoError(t, joining.Start())
	c.kubectl(t, "wait", "--for=condition=Ready", "node/"+joining.Name, "--timeout", clusterlab.Patience.String())
	must.Within(t, clusterlab.Patience, func() error {
		if taints := c.kubectl(t, "get", "node", joining.Name, "-o", "jsonpath={.spec.taints[*].key}"); strings.Contains(taints, "node.kubernetes.io") {
			return fmt.Errorf("the node is still starting: %s", taints)
		}
		return nil
	})
	time.Sleep(3 * time.Second) // the scheduler's chance
	if placed := c.kubectl(t, "get", "pods", "--namespace", c.ns.Name, "--field-selector", "spec.nodeName="+joining.Name, "-o", "name"); placed != "" {
		t.Fatalf("scheduled before Latch: %s", placed)
	}
	c.awaitUnreachable(t, joining.Name)

	must.Get(joining.ctr("images", "tag", image+firstTag, image+secondTag))
	for _, name := range servers {
		server := c.ns.WaitForPod(name)
		if joining.adopted(t, server) {
			t.Errorf("%s started without the plugin", name)
		}
		awaitEnforced(t, server, pods[0], pods[1])
	}
	c.helm(t, "uninstall", clusterlab.Release)
	c.expectRemoved(t, before)
}
