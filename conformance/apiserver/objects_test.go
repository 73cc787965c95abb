//go:build e2e

package apiserver

import (
	"context"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func resourceOf(object *unstructured.Unstructured) dynamic.ResourceInterface {
	plural, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
	return admin.Resource(plural).Namespace(object.GetNamespace())
}

func parse(t lab.T, namespace, text string) *unstructured.Unstructured {
	t.Helper()
	object := &unstructured.Unstructured{}
	must.NoError(t, yaml.Unmarshal([]byte(text), object))
	object.SetNamespace(namespace)
	return object
}

// put creates or replaces an object. It tries again, since a new CRD's kind is not served at once.
func put(t lab.T, object *unstructured.Unstructured) (stored *unstructured.Unstructured) {
	t.Helper()
	must.Eventually(t, func() (err error) {
		stored, err = resourceOf(object).Apply(context.Background(), object.GetName(), object, metav1.ApplyOptions{FieldManager: "test", Force: true})
		return err
	})
	return stored
}

// apply puts the objects of a manifest, and returns the last.
func apply(t lab.T, namespace, text string) (last *unstructured.Unstructured) {
	t.Helper()
	for document := range strings.SplitSeq(text, "\n---\n") {
		last = put(t, parse(t, namespace, document))
	}
	return last
}

func remove(t lab.T, object *unstructured.Unstructured) {
	t.Helper()
	must.NoError(t, resourceOf(object).Delete(context.Background(), object.GetName(), *metav1.NewDeleteOptions(0)))
}

// newNamespace returns a namespace that no other test has.
func newNamespace(t *testing.T) string {
	t.Helper()
	object := parse(t, "", `{apiVersion: v1, kind: Namespace, metadata: {generateName: test-}}`)
	stored, err := resourceOf(object).Create(t.Context(), object, metav1.CreateOptions{})
	must.NoError(t, err)
	return stored.GetName()
}

func labelNamespace(t *testing.T, name, labels string) {
	t.Helper()
	apply(t, "", fmt.Sprintf(`{apiVersion: v1, kind: Namespace, metadata: {name: %s, labels: {%s}}}`, name, labels))
}

// admitToDB isolates the pods labelled app=db, except to one peer on port 80.
func admitToDB(t *testing.T, namespace, peer string) *unstructured.Unstructured {
	t.Helper()
	return apply(t, namespace, `{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: db},
		spec: {podSelector: {matchLabels: {app: db}}, ingress: [{from: [{`+peer+`}], ports: [{port: 80}, {port: 80, protocol: UDP}]}]}}`)
}

const fromWeb = `podSelector: {matchLabels: {app: web}}`

// pod is a sandbox whose object is in the API server.
type pod struct {
	*lab.Pod
	t *testing.T
}

// newPod makes a sandbox for a pod labelled app=NAME, and no object.
func newPod(t *testing.T, node *lab.Node, namespace, name string) pod {
	t.Helper()
	sandbox, err := node.NewSandbox(lab.PodSpec{Namespace: namespace, Name: name, Labels: lab.Labels{"app": name}})
	must.NoError(t, err)
	sandbox.Object.UID = ""
	return pod{sandbox, t}
}

// startPod creates a pod and runs ADD. It writes no status.
func startPod(t *testing.T, node *lab.Node, namespace, name string) pod {
	t.Helper()
	p := newPod(t, node, namespace, name)
	p.create()
	must.NoError(t, p.Add())
	return p
}

func (p pod) unstructured() *unstructured.Unstructured {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(p.Object)
	must.NoError(p.t, err)
	return &unstructured.Unstructured{Object: fields}
}

// create stores the object, and has the runtime pass its UID.
func (p pod) create() {
	p.t.Helper()
	p.passUID(string(put(p.t, p.unstructured()).GetUID()))
}

func (p pod) passUID(uid string) {
	for i, arg := range p.Runtime.Args {
		if arg[0] == "K8S_POD_UID" {
			p.Runtime.Args[i][1] = uid
		}
	}
}

func (p pod) deleteObject() { remove(p.t, p.unstructured()) }

func (p pod) patch(text string, subresource ...string) {
	p.t.Helper()
	body, err := yaml.YAMLToJSON([]byte(text))
	must.NoError(p.t, err)
	_, err = resourceOf(p.unstructured()).Patch(p.t.Context(), p.Object.Name, types.StrategicMergePatchType, body, metav1.PatchOptions{}, subresource...)
	must.NoError(p.t, err)
}

func (p pod) stored() *corev1.Pod {
	p.t.Helper()
	object, err := resourceOf(p.unstructured()).Get(p.t.Context(), p.Object.Name, metav1.GetOptions{})
	must.NoError(p.t, err)
	var typed corev1.Pod
	must.NoError(p.t, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &typed))
	return &typed
}
