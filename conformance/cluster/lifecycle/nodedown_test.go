//go:build e2e

package lifecycle

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

const clusterPolicy = `
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: kept}
spec:
  tier: Admin
  priority: 1
  subject: {namespaces: {matchLabels: {team: none}}}
`

func TestUninstallWithANodeDown(t *testing.T) {
	c := connect(t)
	up, down := c.nodes[0], c.nodes[1]
	if out, err := exec.Command("make", "-C", "../../..", "chart").CombinedOutput(); err != nil {
		t.Fatalf("make chart: %v\n%s", err, out)
	}
	before := c.footprints(t)

	step(t, "the chart brings the CRD, and a bpffs to a node without", func(t *testing.T) {
		up.run(t, "umount", "/sys/fs/bpf")
		must.NoError(t, c.lab.InstallChart(firstTag, "--set", "clusterNetworkPolicy.installCRD=true,uninstall.timeout=1s"))
		up.links(t)
		_, err := c.Kubectl(clusterPolicy, "create", "-f", "-")
		must.NoError(t, err)
	})

	step(t, "uninstall fails, and bars a new install", func(t *testing.T) {
		must.NoError(t, down.Stop())
		// Helm's own limit ends the wait if the last hook lands on the dead node.
		_, err := c.lab.Helm("uninstall", clusterlab.Release, "--namespace", clusterlab.ReleaseNamespace, "--timeout", "10s")
		if err == nil {
			t.Error("uninstall reports success though a node is not clean")
		}
		if err := c.lab.InstallChart(firstTag); err == nil || !strings.Contains(err.Error(), "an uninstall is unfinished") {
			t.Errorf("install: got %v, want a refusal", err)
		}
		c.kubectl(t, "delete", "clusternetworkpolicy", "kept")
	})

	step(t, "the node is cleaned when it returns", func(t *testing.T) {
		must.NoError(t, down.Start())
		c.kubectl(t, "rollout", "status", "daemonset/latch-remove", "--timeout", clusterlab.Patience.String())
		c.kubectl(t, "delete", "--ignore-not-found", "-f", removeManifest)
		c.expectRemoved(t, before)
	})
}
