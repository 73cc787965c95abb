//go:build e2e

package apiserver

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func expectOutput(t *testing.T, out lab.Output, code int, words ...string) {
	t.Helper()
	for _, word := range words {
		if out.Code != code || !strings.Contains(out.Stdout+out.Stderr, word) {
			t.Fatalf("want exit code %d and %q: %s", code, word, out)
		}
	}
}

// removeOtherNodes deletes the Nodes of earlier tests, for which wait would wait.
func removeOtherNodes(t *testing.T) {
	must.NoError(t, resourceOf(parse(t, "", `{apiVersion: v1, kind: Node}`)).DeleteCollection(context.Background(), metav1.DeleteOptions{}, metav1.ListOptions{}))
}

func awaitEnforcedCondition(t *testing.T, policy *unstructured.Unstructured, want string) {
	t.Helper()
	must.Eventually(t, func() error {
		stored, err := resourceOf(policy).Get(t.Context(), policy.GetName(), metav1.GetOptions{})
		must.NoError(t, err)
		conditions, _, _ := unstructured.NestedSlice(stored.Object, "status", "conditions")
		for _, c := range conditions {
			c := c.(map[string]any)
			if fmt.Sprint(c["type"], "=", c["status"], " ", c["reason"]) == want && c["observedGeneration"] == stored.GetGeneration() {
				return nil
			}
		}
		return fmt.Errorf("%s has the conditions %v, want %s", policy.GetName(), conditions, want)
	})
}

func TestWaitReturnsOnlyOnceEveryKernelHasThePolicy(t *testing.T) {
	removeOtherNodes(t)
	l, shop := lab.New(t), newNamespace(t)
	hubs := []*replica{startReplica(t, l, 0), startReplica(t, l, 1)}
	here, there := startMember(t, l), startMember(t, l)
	db, web := startPod(t, here, shop, "db"), startPod(t, there, shop, "web")
	tenant := viewer(t, shop)
	wait := func(args ...string) lab.Output {
		return ctlAs(t, tenant, append([]string{"wait", "-n", shop}, args...)...)
	}

	for range 3 {
		policy := applyPolicy(t, shop, "", denyAll)
		expectOutput(t, wait("networkpolicy/default"), 0, "is enforced on every node")
		lab.Expect(t, lab.Deny(web, db, http80))
		labelNamespace(t, shop, "latch-mode: audit")
		expectOutput(t, wait("netpol", "default"), 0, "in audit mode")
		lab.Expect(t, lab.Allow(web, db, http80).FirstTime())
		labelNamespace(t, shop, "")
		remove(t, policy)
		expectOutput(t, wait("networkpolicies.networking.k8s.io/default"), 0, "is gone from every node")
		lab.Expect(t, lab.Allow(web, db, http80).FirstTime())
	}
	expectOutput(t, wait("networkpolicy/misspelt"), 2, "does not exist")
	expectOutput(t, wait("pod/db"), 2, "kind of policy")

	// What is in force stays so while a daemon and the leader are away. A change does not.
	applyPolicy(t, shop, "", allowAll)
	expectOutput(t, wait("networkpolicy/default"), 0, "is enforced")
	here.Stop()
	hubs[0].stop(syscall.SIGTERM)
	must.Become(t, "the other replica leads", func() bool { return hubs[1].metric("latch_hub_leader") == 1 })
	expectOutput(t, wait("networkpolicy/default"), 0, "is enforced")
	applyPolicy(t, shop, "", denyAll)
	must.Eventually(t, func() error {
		if out := wait("networkpolicy/default", "--timeout=2s"); out.Code != 1 || !strings.Contains(out.Stdout, here.Name+" ") || strings.Contains(out.Stdout, there.Name+" ") {
			return fmt.Errorf("wait should name only %s: %s", here.Name, out)
		}
		return nil
	})
	here.Start(hubService)
	expectOutput(t, wait("networkpolicy/default"), 0, "is enforced")
	lab.Expect(t, lab.Deny(web, db, http80))
}

func TestAPolicyThatFailsClosedNeverCountsAsEnforced(t *testing.T) {
	removeOtherNodes(t)
	installCRD(t, "v1beta1", nil)
	l, shop := lab.New(t), newNamespace(t)
	startReplica(t, l, 0)
	node, root := startMember(t, l), must.Get(plane.Kubeconfig("admin", controlplane.Masters))
	db, web := startPod(t, node, shop, "db"), startPod(t, node, shop, "web")
	admit := func(field string) *unstructured.Unstructured {
		return apply(t, shop, `{apiVersion: latch-policy.github.io/v1alpha1, kind: LatchNetworkPolicy, metadata: {name: db},
			spec: {podSelector: {matchLabels: {app: db}}, ingress: [{`+field+`: [{`+fromWeb+`}]}]}}`)
	}
	awaitEnforcedCondition(t, admit("form"), "Enforced=False Degraded")
	expectOutput(t, ctlAs(t, root, "wait", "-n", shop, "lnp/db", "--timeout=1s"), 1, node.Name, "PolicyNotUnderstood", "spec.ingress[0].form")
	lab.Expect(t, lab.Deny(web, db, http80))
	policy := admit("from")
	awaitEnforcedCondition(t, policy, "Enforced=True Enforced")
	lab.Expect(t, lab.Allow(web, db, http80, http81).FirstTime())

	cluster := denyIngress(t, "v1beta1", shop, allPods)
	expectOutput(t, ctlAs(t, root, "wait", "clusternetworkpolicy/"+shop), 0, "is enforced")
	lab.Expect(t, lab.Deny(web, db, http81))
	awaitEnforcedCondition(t, cluster, "Enforced=True Enforced")

	expectOutput(t, node.Subcommand("disable"), 0, "off")
	awaitEnforcedCondition(t, policy, "Enforced=False Degraded")
	expectOutput(t, node.Subcommand("enable"), 0, "on")
	awaitEnforcedCondition(t, policy, "Enforced=True Enforced")
}
