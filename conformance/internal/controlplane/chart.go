package controlplane

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// tokenRights let a daemon that no kubelet runs ask for its token.
const tokenRights = `
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: tokens, namespace: kube-system},
 rules: [{apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [latch], verbs: [create]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: tokens, namespace: kube-system},
 roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tokens}, subjects: [{kind: ServiceAccount, name: latch, namespace: kube-system}]}`

// InstallChartObjects creates the chart's accounts, rights and CRDs, for programs that run without a kubelet.
func (c *ControlPlane) InstallChartObjects() error {
	root, err := lab.ModuleRoot()
	if err != nil {
		return err
	}
	manifest, manifestErr := os.ReadFile(filepath.Join(root, "install/manifests/latch.yaml"))
	crd, crdErr := os.ReadFile(filepath.Join(root, "install/manifests/latch-crd.yaml"))
	if err := errors.Join(manifestErr, crdErr); err != nil {
		return err
	}
	config, err := c.Config("admin", Masters)
	if err != nil {
		return err
	}
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return err
	}
	for document := range strings.SplitSeq(string(manifest)+string(crd)+tokenRights, "\n---\n") {
		object := &unstructured.Unstructured{}
		if err := yaml.Unmarshal([]byte(document), &object.Object); err != nil {
			return err
		}
		kind := object.GetKind()
		if kind != "ServiceAccount" && kind != "CustomResourceDefinition" && !strings.Contains(kind, "Role") {
			continue
		}
		plural, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
		err := must.Poll(time.Minute, func() error { // the API server is still making its namespaces
			_, err := client.Resource(plural).Namespace(object.GetNamespace()).Apply(context.Background(), object.GetName(), object, metav1.ApplyOptions{FieldManager: "chart"})
			return err
		})
		if err != nil {
			return fmt.Errorf("create %s %s: %w", kind, object.GetName(), err)
		}
	}
	return nil
}
