//go:build e2e

package lifecycle

import (
	"fmt"
	"strings"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// Allowed and forbidden traffic run from the first release's install to the rollback.
func TestUpgradeFromTheFirstReleaseAndBack(t *testing.T) {
	r, allowed := newRelease(t)
	before := r.footprints(t)
	chart, err := r.lab.LoadCommit(lab.FirstRelease)
	must.NoError(t, err)
	r.helm(t, "install", clusterlab.Release, chart, "--set", "image.repository="+clusterlab.ImageRepository, "--set-string", "image.tag="+lab.FirstRelease)
	r.awaitRollout(t)
	r.awaitEnforced(t)
	forbidden := r.forbidden(t)
	underTraffic := func(name string, f func(*testing.T)) {
		step(t, name, func(t *testing.T) {
			f(t)
			allowed.Flow(t)
			forbidden.Flow(t)
		})
	}

	underTraffic("the upgrade brings the hub", func(t *testing.T) {
		must.NoError(t, r.lab.InstallChart(firstTag, "--set", "startupTaint.after=10s,startupTaint.maxPercent=50"))
		r.awaitState(t, "servers", "Enforced", "")
		r.awaitTainted(t)
	})
	underTraffic("a bad image stops at one node, which is tainted and named", func(t *testing.T) {
		r.helm(t, "upgrade", clusterlab.Release, "install/chart", "--reuse-values", "--set-string", "image.tag=absent")
		var broken []string
		must.Within(t, clusterlab.Patience, func() error {
			if broken = r.tainted(t); len(broken) == 0 {
				return fmt.Errorf("no node is tainted")
			}
			return nil
		})
		r.ns.Policy("later", `podSelector: {matchLabels: {app: none}}`)
		r.awaitState(t, "later", "Pending", broken[0])
		for _, n := range r.nodes {
			if bad := strings.HasSuffix(r.daemonPod(t, n).Spec.Containers[0].Image, ":absent"); bad != (n.Name == broken[0]) {
				t.Errorf("%s has the bad image: %t; tainted: %v", n.Name, bad, broken)
			}
		}
	})
	underTraffic("the rollback leaves no taint", func(t *testing.T) {
		r.helm(t, "rollback", clusterlab.Release, "1")
		r.awaitRollout(t)
		r.awaitTainted(t)
		r.awaitEnforced(t)
	})
	underTraffic("a second upgrade finds what the rollback kept", func(t *testing.T) {
		must.NoError(t, r.lab.InstallChart(firstTag))
		r.awaitState(t, "later", "Enforced", "")
	})
	forbidden.Stop(t)

	step(t, "uninstall keeps users' policies, and nothing else", func(t *testing.T) {
		_, err := r.Kubectl(`---
{apiVersion: latch-policy.github.io/v1alpha1, kind: LatchNetworkPolicy, metadata: {name: kept}, spec: {podSelector: {matchLabels: {app: none}}}}`,
			"create", "--namespace", r.ns.Name, "-f", "-")
		must.NoError(t, err)
		r.kubectl(t, "get", "trafficreport/traffic", "--namespace", r.ns.Name)
		r.helm(t, "uninstall", clusterlab.Release)
		r.expectRemoved(t, before)
		r.kubectl(t, "delete", "latchnetworkpolicy/kept", "--namespace", r.ns.Name)
	})
}

// awaitState waits until the PolicyStatus gives a policy the state, and blames those nodes.
func (c *cluster) awaitState(t *testing.T, policy, state, nodes string) {
	t.Helper()
	entry := fmt.Sprintf(`.status.policies[?(@.name==%q)]`, policy)
	must.Within(t, clusterlab.Patience, func() error {
		got, err := c.lab.Kubectl("get", "policystatus/latch", "--namespace", c.ns.Name, "-o", "jsonpath={"+entry+".state} {"+entry+".nodes[*].name}")
		if err == nil && got != state+" "+nodes {
			err = fmt.Errorf("policy %s is %q, want %s %s", policy, got, state, nodes)
		}
		return err
	})
}
