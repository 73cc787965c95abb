//go:build e2e

package lifecycle

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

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

	step(t, "apply installs", func(t *testing.T) {
		// The lab's runtime may be one that reads drop-ins, and nothing here may depend on that.
		text := strings.ReplaceAll(string(must.Get(os.ReadFile("../../../"+manifest))), "--drop-in=true", "--drop-in=false")
		edited := filepath.Join(t.TempDir(), "latch.yaml")
		must.NoError(t, os.WriteFile(edited, []byte(text), 0o644))
		c.kubectl(t, "apply", "-f", "install/manifests/latch-crd.yaml", "-f", edited)
		// Only so that the test can hold the daemon off a node.
		c.kubectl(t, "patch", "daemonset", "latch", "--patch", `{"spec":{"template":{"spec":{"affinity":{"nodeAffinity":{
			"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"held","operator":"DoesNotExist"}]}]}}}}}}}`)
		c.awaitRollout(t)
	})

	step(t, "after a reboot, pods wait for Latch", c.rebootWithoutLatch)
	step(t, "no forbidden packet passes in a reboot", c.rebootsUnderTraffic)

	step(t, "the removal manifest restores the nodes", func(t *testing.T) {
		c.kubectl(t, "delete", "-f", manifest)
		c.kubectl(t, "apply", "-f", removeManifest)
		c.kubectl(t, "wait", "--for=condition=Complete", "job/latch-remove", "--timeout", clusterlab.Patience.String())
		c.kubectl(t, "delete", "--ignore-not-found", "-f", removeManifest)
		c.expectRemoved(t, before)
		c.kubectl(t, "get", "latchnetworkpolicies")
	})
}
