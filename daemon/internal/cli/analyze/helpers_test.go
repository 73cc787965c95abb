package analyze

import (
	"fmt"
	"strings"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/manifest"
	"github.com/latch-policy/latch/daemon/internal/model"
)

func objects(t testing.TB, documents ...string) model.Update {
	t.Helper()
	u, err := manifest.Load([]string{"-"}, manifest.LoadOptions{Stdin: strings.NewReader(strings.Join(documents, "\n---\n")), Workloads: true})
	if err != nil {
		t.Fatal(err)
	}
	return u
}

func stateOf(t testing.TB, documents ...string) *model.State {
	t.Helper()
	s := model.NewState()
	s.Apply(objects(t, documents...))
	return s
}

func metadata(key, more string) string {
	namespace, name, _ := strings.Cut(key, "/")
	return fmt.Sprintf("metadata: {namespace: %s, name: %s, %s}", namespace, name, more)
}

const container = "containers: [{name: main, image: main, ports: [{name: http, containerPort: 8080}]}]"

func deployment(key, labels string) string {
	return fmt.Sprintf("{apiVersion: apps/v1, kind: Deployment, %s, spec: {template: {metadata: {labels: {%s}}, spec: {%s}}}}", metadata(key, ""), labels, container)
}

// replica is a running pod of owner, which is KIND/NAME.
func replica(key, owner, labels, addr string) string {
	more := fmt.Sprintf("uid: %s, labels: {%s}", strings.ReplaceAll(key, "/", "-"), labels)
	if kind, name, owned := strings.Cut(owner, "/"); owned {
		more += fmt.Sprintf(", ownerReferences: [{apiVersion: apps/v1, kind: %s, name: %s, uid: u, controller: true}]", kind, name)
	}
	return fmt.Sprintf("{apiVersion: v1, kind: Pod, %s, spec: {nodeName: node, %s}, status: {podIPs: [{ip: %q}]}}", metadata(key, more), container, addr)
}

func service(key, spec string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: Service, %s, spec: {%s}}", metadata(key, ""), spec)
}

func networkPolicy(key, spec string) string {
	return fmt.Sprintf("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, %s, spec: {%s}}", metadata(key, ""), spec)
}

func clusterPolicy(name, tier, rules string) string {
	return fmt.Sprintf("{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy, metadata: {name: %s}, "+
		"spec: {tier: %s, priority: 1, subject: {namespaces: {}}, %s}}", name, tier, rules)
}

func auditedNamespace(name string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: Namespace, metadata: {name: %s, labels: {latch-mode: audit}}}", name)
}

func app(name string) string { return "podSelector: {matchLabels: {app: " + name + "}}" }

func inNamespace(name string) string {
	return "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: " + name + "}}"
}

func wantLines(t *testing.T, got []string, want ...string) {
	t.Helper()
	if strings.Join(got, "\n") != strings.Join(want, "\n") {
		t.Errorf("got:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}
