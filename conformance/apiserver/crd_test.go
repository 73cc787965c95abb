//go:build e2e

package apiserver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// installCRD installs the experimental ClusterNetworkPolicy CRD with one of its
// versions, whose definition edit may change, until uninstall or the test's end.
func installCRD(t *testing.T, version string, edit func(map[string]any)) (uninstall func()) {
	t.Helper()
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/network-policy-api").Output()
	must.NoError(t, err)
	text, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(dir)),
		"config/crd/experimental/policy.networking.k8s.io_clusternetworkpolicies.yaml"))
	must.NoError(t, err)
	crd := parse(t, "", string(text))
	spec := crd.Object["spec"].(map[string]any)
	versions := slices.DeleteFunc(spec["versions"].([]any), func(v any) bool { return v.(map[string]any)["name"] != version })
	spec["versions"], versions[0].(map[string]any)["storage"] = versions, true
	if edit != nil {
		edit(versions[0].(map[string]any))
	}
	return putCRD(t, crd)
}

func putCRD(t *testing.T, crd *unstructured.Unstructured) (uninstall func()) {
	put(t, crd)

	uninstall = func() {
		must.Eventually(t, func() error {
			// The test's own context has ended by the time of its cleanup.
			if err := resourceOf(crd).Delete(context.Background(), crd.GetName(), metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
				return errors.Join(errors.New("the CRD is still there"), err)
			}
			return nil
		})
	}
	t.Cleanup(uninstall)
	return uninstall
}

// denyIngress applies an Admin policy that keeps a peer from a namespace's port 81.
func denyIngress(t *testing.T, version, namespace, peer string) *unstructured.Unstructured {
	t.Helper()
	return apply(t, "", fmt.Sprintf(`{apiVersion: policy.networking.k8s.io/%s, kind: ClusterNetworkPolicy, metadata: {name: %s},
		spec: {tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: %[2]s}}},
		ingress: [{action: Deny, from: [{%s}],
		protocols: [{tcp: {destinationPort: {number: 81}}}, {udp: {destinationPort: {number: 81}}}]}]}}`, version, namespace, peer))
}

const allPods = `namespaces: {}`

func TestTheCRDComesAndGoesInEitherVersion(t *testing.T) {
	node, shop := startNode(t, lab.New(t)), newNamespace(t)
	db, web := startPod(t, node, shop, "db"), startPod(t, node, shop, "web")
	for _, version := range []string{"v1alpha2", "v1beta1"} {
		uninstall := installCRD(t, version, nil)
		denyIngress(t, version, shop, allPods)
		expectSoon(t, lab.Allow(web, db, http80), lab.Deny(web, db, http81))
		out := node.Ctl("explain", "--kubeconfig", kubeconfig, "--from", web.Name, "--to", db.Name, "--port", "81")
		if out.Code != 1 || !strings.Contains(out.Stdout, "ClusterNetworkPolicy") {
			t.Errorf("latchctl, reading %s itself, should blame the cluster's policy: %s", version, out)
		}
		uninstall()
		expectSoon(t, lab.Allow(web, db, http81))
		awaitHealthy(t, node)
	}
}

func TestAPeerOfANewerCRDDeniesAllAndGetsOneEvent(t *testing.T) {
	installCRD(t, "v1beta1", func(version map[string]any) {
		must.NoError(t, unstructured.SetNestedField(version, "string", strings.Fields(
			"schema openAPIV3Schema properties spec properties ingress items properties from items properties account type")...))
	})
	shop := newNamespace(t)
	policy := denyIngress(t, "v1beta1", shop, `account: admin`)
	l := lab.New(t)
	node := startNode(t, l)
	startNode(t, l)
	db, web := startPod(t, node, shop, "db"), startPod(t, node, shop, "web")
	lab.Expect(t, lab.Deny(web, db, http80, http81))

	const field = "spec.ingress[0].from[0]"
	if problems := node.Status().Source.Problems; len(problems) != 1 || !strings.Contains(problems[0], field) {
		t.Errorf("problems = %q, want one about %s", problems, field)
	}
	events := resourceOf(parse(t, "default", `{apiVersion: v1, kind: Event}`))
	must.Eventually(t, func() error {
		found, err := events.List(t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(policy.GetUID())})
		if err == nil && (len(found.Items) != 1 || !strings.Contains(fmt.Sprint(found.Items[0].Object["message"]), field)) {
			err = fmt.Errorf("events = %v, want one about %s", found.Items, field)
		}
		return err
	})
}

func TestAFieldOfANewerCRDCannotWidenAnAccept(t *testing.T) {
	installCRD(t, "v1beta1", func(version map[string]any) {
		must.NoError(t, unstructured.SetNestedField(version, "integer", strings.Fields(
			"schema openAPIV3Schema properties spec properties ingress items properties onlyPort type")...))
	})
	node, shop := newNode(t, lab.New(t)), newNamespace(t)
	node.Start("--check-interval=200ms")
	db, web := startPod(t, node, shop, "db"), startPod(t, node, shop, "web")
	accept := func(field string) {
		apply(t, "", fmt.Sprintf(`{apiVersion: policy.networking.k8s.io/v1beta1, kind: ClusterNetworkPolicy, metadata: {name: %s},
			spec: {tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}},
			ingress: [{action: Accept, from: [{namespaces: {}}], %s}, {action: Deny, from: [{namespaces: {}}]}]}}`, shop, field))
	}
	accept("onlyPort: 80")
	awaitCondition(t, db, corev1.ConditionTrue, "Degraded", "spec.ingress[0].onlyPort")
	lab.Expect(t, lab.Deny(web, db, http80, http81))
	// A list is decoded apart from a watch's events.
	node.Restart("--check-interval=200ms")
	lab.Expect(t, lab.Deny(web, db, http80, http81))
	if out := node.Ctl("explain", "--kubeconfig", kubeconfig, "--from", web.Name, "--to", db.Name, "--port", "81"); out.Code != 1 {
		t.Errorf("latchctl, reading the policy itself, should deny: %s", out)
	}

	accept("name: all")
	awaitCondition(t, db, corev1.ConditionTrue, "PolicyInForce", "")
	lab.Expect(t, lab.Allow(web, db, http80, http81))
}
