//go:build e2e

package apiserver

import (
	"fmt"
	"os"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const networksKey, defaultNetworkKey = "k8s.v1.cni.cncf.io/networks", "v1.multus-cni.io/default-network"

func TestAdmissionRefusesWhatMultusWouldKeepFromLatch(t *testing.T) {
	for document := range strings.SplitSeq(string(must.Get(os.ReadFile("../../install/manifests/latch.yaml"))), "\n---\n") {
		if strings.Contains(document, "\n  name: latch-pod-networks\n") {
			object := apply(t, "", strings.Replace(document, " in []", ` in ["kube-system/fast"]`, 1))
			t.Cleanup(func() { remove(t, object) })
		}
	}
	shop := newNamespace(t)
	podWith := func(annotation, spec string) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: web, annotations: {%s}}, spec: {containers: [{name: main, image: none}], %s}}`, annotation, spec)
	}
	expect := func(what string, err error, refusal string) error {
		if (err == nil) != (refusal == "") || err != nil && !strings.Contains(err.Error(), refusal) {
			return fmt.Errorf("%s: want the refusal %q, got %w", what, refusal, err)
		}
		return nil
	}
	// The first case waits for the policy to take effect.
	for _, c := range [][3]string{
		{defaultNetworkKey + ": slow", "", "another default network"},
		{defaultNetworkKey + ": shop/fast", "", "another default network"},
		{defaultNetworkKey + `: '[{"name": "slow"}]'`, "", "another default network"},
		{defaultNetworkKey + ": fast", "", ""},
		{defaultNetworkKey + ": kube-system/fast", "", ""},
		{defaultNetworkKey + ": fast, " + networksKey + ": lan", "", "further networks"},
		{defaultNetworkKey + ": slow", "hostNetwork: true", ""},
		{networksKey + ": slow", "", ""},
		{"", "", ""},
	} {
		object := parse(t, shop, podWith(c[0], c[1]))
		must.Eventually(t, func() error {
			_, err := resourceOf(object).Create(t.Context(), object, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
			return expect(c[0], err, c[2])
		})
	}

	web := apply(t, shop, podWith(networksKey+": storage", ""))
	for annotation, refusal := range map[string]string{
		`"note": "a"`:                         "",
		`"` + networksKey + `": null`:         "change the networks",
		`"` + networksKey + `": "lan"`:        "change the networks",
		`"` + defaultNetworkKey + `": "fast"`: "change the networks",
	} {
		_, err := resourceOf(web).Patch(t.Context(), "web", types.MergePatchType, []byte(`{"metadata": {"annotations": {`+annotation+`}}}`), metav1.PatchOptions{})
		must.NoError(t, expect(annotation, err, refusal))
	}
}

func TestADDRefusesAnIsolatedPodThatAsksForAnotherNetwork(t *testing.T) {
	node, shop := startNode(t, lab.New(t)), newNamespace(t)
	admitToDB(t, shop, fromWeb)
	for name, refused := range map[string]bool{"db": true, "web": false} {
		p := newPod(t, node, shop, name)
		p.Object.Annotations = map[string]string{networksKey: "storage"}
		p.create()
		if err := p.Add(); (err != nil) != refused || refused && !strings.Contains(err.Error(), shop+"/storage on net1") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
