package manifest

import (
	"encoding/binary"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/model/modeltest"
	"github.com/latch-policy/latch/internal/must"
)

const (
	cleanPod = `apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: default
  labels:
    app: web
`
	cleanPolicy = `apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: web
  namespace: default
spec:
  podSelector:
    matchLabels:
      app: web
  ingress:
  - from:
    - ipBlock:
        cidr: 10.0.0.0/8
    ports:
    - port: 80
    - port: 443
`
	clean = cleanPod + "---\n" + cleanPolicy

	serviceWithLabelTwice = "apiVersion: v1\nkind: Service\nmetadata:\n  name: web\n  labels: {app: a, app: b}\n"

	podFields    = `"metadata": {"name": "web", "labels": {"app": "web"}, "annotations": {"a": "\ud83d\ude00 \/"}}`
	policyFields = `"metadata": {"name": "web"}, "spec": {"podSelector": {"matchLabels": {"app": "web"}},
	"ingress": [{"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}], "ports": [{"port": 80}, {"port": 443}]}]}`
	podJSON    = `{"apiVersion": "v1", "kind": "Pod", ` + podFields + `}`
	policyJSON = `{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", ` + policyFields + `}`
)

func loadText(text string, opts LoadOptions) (model.Update, error) {
	opts.Stdin = strings.NewReader(text)
	u, err := Load([]string{"-"}, opts)
	u.Origins = nil // Functions cannot be compared.
	return u, err
}

func inUTF16(text string, order binary.AppendByteOrder) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		out = order.AppendUint16(out, unit)
	}
	return string(out)
}

func asItem(text string) string { return "- " + strings.ReplaceAll(text, "\n", "\n  ") + "\n" }

func other(apiVersion, kind string) string {
	return fmt.Sprintf("---\n{apiVersion: %s, kind: %s, metadata: {name: web}, anything: 1}\n", apiVersion, kind)
}

var savedForms = map[string]string{
	"CRLF":                strings.ReplaceAll(clean, "\n", "\r\n"),
	"byte-order mark":     "\ufeff" + clean,
	"joined marked files": "\ufeff" + cleanPod + "---\n\ufeff" + cleanPolicy,
	"UTF-16LE":            inUTF16("\ufeff"+clean, binary.LittleEndian),
	"UTF-16BE":            inUTF16("\ufeff"+clean, binary.BigEndian),
	"UTF-16 JSON":         inUTF16("\ufeff"+podJSON+policyJSON, binary.LittleEndian),
	"Latin-1 comment":     "# caf\xe9\n" + clean,
	"no final newline":    strings.TrimSpace(clean),
	"Helm":                "---\n# Source: a.yaml\n---\n\n--- # b\n" + cleanPod + "...\n---\nnull\n---\n{}\n---\n" + cleanPolicy + "---\n",
	"no namespace":        strings.ReplaceAll(clean, "  namespace: default\n", ""),
	"old status":          clean + "status: {}\n",
	"server's fields":     strings.ReplaceAll(clean, "  name: web\n", "  name: web\n  creationTimestamp: null\n  annotations: {at: 2030-01-01}\n"),
	"List":                "apiVersion: v1\nkind: List\nmetadata: {resourceVersion: ''}\nitems:\n" + asItem(cleanPod) + asItem(cleanPolicy),
	"empty List":          clean + "---\n{apiVersion: v1, kind: List, items: null}",
	"JSON stream":         podJSON + "\n" + policyJSON,
	"80.0": strings.Replace(podJSON, `"metadata"`, `"spec": {"containers": [{"ports": [{"containerPort": 80.0}]}]}, "metadata"`, 1) +
		strings.Replace(policyJSON, "80", "80.0", 1),
	"JSON array":   "[" + podJSON + ",\n\t" + policyJSON + "]",
	"JSON as YAML": policyJSON + "\n---\n" + cleanPod,
	"typed lists": `{"apiVersion": "v1", "kind": "PodList", "items": [{` + podFields + `}]}
		{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicyList", "items": [{` + policyFields + `}]}`,
	"anchors": `apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Pod, metadata: &meta {name: web, labels: &labels {app: web}}}
- apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata: {<<: *meta}
  spec:
    podSelector: {matchLabels: *labels}
    ingress: [{from: [ipBlock: {cidr: 10.0.0.0/8}], ports: [&http {port: 80, protocol: TCP}, {<<: [*http], port: 443}]}]`,
	"a last line of 4096 bytes": strings.TrimSuffix(clean, "\n") + strings.Repeat(" ", 4096-len("    - port: 443")),
	"another version's fields": cleanPod + `  clusterName: old
spec:
  future: {hostNetwork: true}
  resourceClaims: [{name: gpu, source: {resourceClaimName: gpu}}]
  containers: [{name: web, future: 1, ports: [{containerPort: 80, future: 1}]}]
status: {future: 1, resize: Proposed, hostIP: 10.0.0.1, conditions: [{type: Ready, future: 1}]}
---
` + cleanPolicy,
	"mistakes in fields that are not read": cleanPod + `  annotations: {port: 80, a: b, a: c}
spec: {overhead: {cpu: '1e-999999999'}, priority: high, priority: low, containers: [{image: a, image: b}]}
---
` + cleanPolicy,
	"a label twice in a Service": clean + "---\n" + serviceWithLabelTwice,
	"the same in a List":         "apiVersion: v1\nkind: List\nitems:\n" + asItem(cleanPod) + asItem(serviceWithLabelTwice) + asItem(cleanPolicy),
	"the same in JSON":           podJSON + policyJSON + `{"apiVersion": "v1", "kind": "Service", "metadata": {"labels": {"a": "b", "a": "c"}}}`,
	"a large ConfigMap":          clean + "---\napiVersion: v1\nkind: ConfigMap\ndata:\n  a.json: |\n" + strings.Repeat("    [0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0],\n", 20000),
	"unrelated kinds": clean + other("v1", "Service") + other("v1", "ServiceList") + other("v1", "Template") + other("apps/v1", "Deployment") +
		other("networking.k8s.io/v1", "Ingress") + other("longhorn.io/v1beta2", "Node") + other("example.com/v1", "AllowList") +
		other("projectcalico.org/v3", "NetworkPolicy") + other("cilium.io/v2", "CiliumNetworkPolicy"),
}

func TestManifestsAsPeopleSaveThemReadLikeCleanOnes(t *testing.T) {
	want, err := loadText(clean, LoadOptions{})
	if err != nil || modeltest.Summary(want) != "pod default/web, policy default/web" {
		t.Fatalf("the clean manifest gives %s, %v", modeltest.Summary(want), err)
	}
	for name, text := range savedForms {
		if got, err := loadText(text, LoadOptions{}); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %s, %v, or objects that differ", name, modeltest.Summary(got), err)
		}
	}
}

const clusterPolicyText = `apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: admin}
spec:
  tier: Admin
  priority: 5
  subject: {namespaces: {}}
`

func TestAMistakeIsRefusedWithItsObjectAndField(t *testing.T) {
	edit := func(old, replacement string) string { return strings.Replace(cleanPolicy, old, replacement, 1) }
	const policy, pod, admin = "NetworkPolicy default/web: ", "Pod default/web: ", "ClusterNetworkPolicy admin: "
	list := func(items ...string) string { return "apiVersion: v1\nkind: List\nitems:\n" + strings.Join(items, "") }
	for _, c := range []struct{ text, want string }{
		// Fields of a policy.
		{edit("from:", "form:"), policy + `unknown field "spec.ingress[0].form"`},
		{edit("podSelector", "podselector"), policy + `unknown field "spec.podselector"`},
		{edit("namespace:", "namespaces:"), policy + `unknown field "metadata.namespaces"`},
		{strings.Replace(policyJSON, `"from"`, `"form"`, 1), policy + `unknown field "spec.ingress[0].form"`},
		{cleanPolicy + "  ingress: []\n", policy + `duplicate field "spec.ingress"`},
		{edit("app: web", "app: web\n      app: db"), policy + `duplicate field "spec.podSelector.matchLabels.app"`},
		{list(asItem(serviceWithLabelTwice), asItem(cleanPolicy+"    ports: []\n")), policy + `duplicate field "spec.ingress[0].ports"`},
		{asItem(cleanPolicy + "    ports: []\n"), policy + `duplicate field "spec.ingress[0].ports"`},
		{strings.Replace(policyJSON, `"from"`, `"ports": [], "from"`, 1), policy + `duplicate field "spec.ingress[0].ports"`},
		{edit("443", "70000"), policy + `spec.ingress[0].ports[1].port: Invalid value: 70000`},
		{edit("443", `"443"`), policy + `spec.ingress[0].ports[1].port: Invalid value: "443": a number in quotes`},
		{edit("443", "4.5"), policy + `spec.ingress.ports.port: must be a whole number in range, got number 4.5`},
		{edit("443", "[443]"), policy + `spec.ingress.ports.port: must be`},
		{edit("0/8", "0/33"), policy + `spec.ingress[0].from[0].ipBlock.cidr: Invalid value: "10.0.0.0/33"`},
		{edit("app: web", "app: 1"), policy + `spec.podSelector.matchLabels: must be a string`},
		{edit("app: web", "app: yes"), policy + `spec.podSelector.matchLabels: must be a string`},
		{edit("name: web", "name: 1"), `document at line 1: NetworkPolicy: metadata.name: must be a string`},
		{edit("app: web", "app: a b"), policy + `spec.podSelector.matchLabels: Invalid value: "a b"`},
		{edit("  - from", "    from"), policy + `spec.ingress: must be a list, got object`},
		{edit("app: web", "app: "+strings.Repeat("x", 1<<20)), `xx ... xx`},
		{edit("0/8", "0/16\n        except: [10.0.0.0/8]"), policy + `spec.ingress[0].from[0].ipBlock.except[0]: Invalid value`},
		{edit("0/8", "0/8\n        except: [10.0.0.0/8]"), `must lie within 10.0.0.0/8, and be smaller`},
		{edit("matchLabels:\n      app: web", "matchExpressions: [{key: a, operator: NotIn, values: ['x,y']}]"), `values[0]: Invalid value: "x,y"`},
		{cleanPod + "---\n" + edit("  name: web\n", ""), `document at line 9: NetworkPolicy: metadata.name: Required value`},
		{list(asItem(cleanPod), asItem(edit("  name: web\n", ""))), `document at line 1, items[1]: NetworkPolicy: metadata.name: Required value`},
		{edit("name: web", `name: "w\e[2J"`), `NetworkPolicy default/w\x1b[2J: metadata.name: Invalid value`},
		{edit("namespace: default", "namespace: Shop"), `NetworkPolicy Shop/web: metadata.namespace: Invalid value`},
		{strings.Replace(clusterPolicyText, "namespaces: {}", "pods: {}", 1), admin + `spec.subject.pods.podSelector: Required`},
		{clusterPolicyText + "  egress: [{action: Accept, to: [nodes: {}, pods: {podSelector: null}]}]", `spec.egress[0].to[1].pods.podSelector: Required`},
		{clusterPolicyText + "  ingress: [{action: Accept, from: [pods: {}]}]", `spec.ingress[0].from[0].pods.podSelector: Required`},
		{clusterPolicyText + "  egress: [{action: Deny, to: [namespaces: {}], protocols: [destinationNamedPort: '22']}]", `a number in quotes`},
		{strings.Replace(clusterPolicyText, "  priority: 5\n", "", 1), admin + `spec.priority: Required value`},
		{strings.Replace(clusterPolicyText, ": 5", ": 1001", 1), admin + `spec.priority: Invalid value`},
		{clusterPolicyText + "  ingress: [{action: Deny, from: [nodes: {}]}]", admin + `unknown field "spec.ingress[0].from[0].nodes"`},

		// Fields of other objects.
		{strings.Replace(cleanPod, "labels", "lables", 1), pod + `unknown field "metadata.lables"`},
		{strings.Replace(cleanPod, "    app", "  app", 1), pod + `unknown field "metadata.app"`},
		{strings.Replace(cleanPod, "  labels", "labels", 1), pod + `unknown field "labels"`},
		{cleanPod + "    app: db\n", pod + `duplicate field "metadata.labels.app"`},
		{cleanPod + "    version: 1\n", pod + `metadata.labels: must be a string`},
		{cleanPod + "spec: {hostnetwork: true}", pod + `unknown field "spec.hostnetwork"`},
		{cleanPod + "spec: {hostNetwrok: true}", pod + `unknown field "spec.hostNetwrok"`},
		{cleanPod + "spec: {hostNetwork: 'true'}", pod + `spec.hostNetwork: must be true or false`},
		{cleanPod + "spec: {containers: [port: []]}", pod + `unknown field "spec.containers[0].port"`},
		{cleanPod + "spec: {containers: [ports: [{containerPort: 80, protocol: tcp}]]}", `spec.containers[0].ports[0].protocol: Unsupported value`},
		{cleanPod + "spec: {containers: [ports: [containerPort: 4.5]]}", pod + `spec.containers.ports.containerPort: must be a whole number`},
		{cleanPod + "status: {podIPs: [ip: 10.0.0.256]}", pod + `status.podIPs[0].ip: Invalid value`},
		{cleanPod + "status: {podIP: 10.0.0.1, podIP: 10.0.0.2}", pod + `duplicate field "status.podIP"`},
		{cleanPod + "status: {phase: Completed}", pod + `status.phase: Unsupported value`},
		{cleanPod + "status: {startTime: today}", pod + `status.startTime: must be a time`},
		{"{apiVersion: v1, kind: Node, metadata: {name: n1}, status: {addresses: [{type: InternalIp}]}}", `Node n1: status.addresses[0].type`},
		{"{apiVersion: v1, kind: Namespace, metadata: {name: shop, label: {}}}", `Namespace shop: unknown field "metadata.label"`},
		{clean + "---\n" + cleanPod, pod + `also defined in this file`},

		// Types.
		{edit("kind: NetworkPolicy\n", ""), `object default/web: kind: Required value`},
		{edit("apiVersion", "apiversion"), policy + `apiVersion: Required value`},
		{"kind: NetworkPolicy", `document at line 1: NetworkPolicy: apiVersion: Required value`},
		{"apiVersion: networking.k8s.io/v1", `kind: Required value`},
		{"spec: {podSelector: {}}", `kind: Required value`},
		{"metadata: {name: web}", `kind: Required value`},
		{"apiVersion: v1\nitems:\n" + asItem(cleanPolicy), `kind: Required value`},
		{"items:\n" + asItem(cleanPolicy), `kind: Required value`},
		{edit("NetworkPolicy", "NetworkPolicies"), `there is no kind "NetworkPolicies" in "networking.k8s.io/v1"`},
		{edit("NetworkPolicy", "Networkpolicy"), `there is no kind "Networkpolicy"`},
		{edit("networking.k8s.io/v1\nkind: NetworkPolicy", "v1\nkind: NetPol"), `there is no kind "NetPol"`},
		{edit("networking.k8s.io/v1", "v1"), policy + `apiVersion: a NetworkPolicy needs networking.k8s.io/v1, not "v1"`},
		{edit("networking.k8s.io/v1", "network.k8s.io/v1"), `a NetworkPolicy needs networking.k8s.io/v1`},
		{edit("networking.k8s.io/v1", "extensions/v1beta1"), `a NetworkPolicy needs networking.k8s.io/v1`},
		{other("v1", "Namepsace"), `there is no kind "Namepsace" in "v1"`},
		{other("v1", "list"), `there is no kind "list" in "v1"`},
		{other("v1", "Status"), `an API server's error`},
		{other("apps/v1", "Pod"), `a Pod needs v1`},
		{other("policy.networking.k8s.io/v1alpha1", "TenancyPolicy"), `Latch enforces only ClusterNetworkPolicy`},
		{other("networking.k8s.io/v1", "LatchNetworkPolicy"), `needs latch-policy.github.io/v1alpha1`},
		{other("latch-policy.github.io/v1alpha1", "NetworkPolicy"), `needs networking.k8s.io/v1`},
		{other("latch-policy.github.io/v1alpha1", "LatchNetworkPolcy"), `there is no kind`},
		{"apiVersion: v1\nkind: List\nitem: []", `List: unknown field "item"`},
		{list(asItem(cleanPolicy)) + "items: []", `List: duplicate field "items"`},
		{"apiVersion: v1\nkind: List\nitems: {}", `items: must be a list`},

		// Text that a lenient parser would lose.
		{cleanPolicy + serviceWithLabelTwice, `document at line 1: duplicate field "apiVersion": is a line of --- missing`},
		{list(asItem(cleanPolicy + serviceWithLabelTwice)), `items[0]: duplicate field "apiVersion"`},
		{`{"kind": "NetworkPolicy", "kind": "Service"}`, `duplicate field "kind"`},
		{"{apiVersion: v1, kind: Service}\n" + cleanPolicy, `is a line of --- missing`},
		{"# A comment.\n" + policyJSON + "\n" + policyJSON, `is a line of --- missing`},
		{cleanPod + "...\n" + cleanPolicy, `is a line of --- missing`},
		{"  apiVersion: v1\n  kind: Service\n" + cleanPolicy, `is a line of --- missing`},
		{strings.ReplaceAll(clean, "\n", "\r"), `two documents run together`},
		{edit("  ingress:", "---\n  ingress:"), `document at line 11: not a Kubernetes object`},
		{strings.ReplaceAll(cleanPolicy, ": ", ":\u00a0"), `line 3`},
		{"apiVersion:networking.k8s.io/v1\nkind:NetworkPolicy", `this is one string`},

		// Syntax.
		{edit("app: web", "app: {{ .Values.app }}"), `invalid map key`},
		{clean + "---\n" + edit("      app", "\tapp"), `line 34: found character that cannot start any token`},
		{edit("app: web", "app: *web"), `document at line 1: yaml: unknown anchor 'web'`},
		{inUTF16(clean, binary.LittleEndian), `control characters are not allowed`},
		{strings.Repeat("\x00", 4096), `control characters are not allowed`},
		{podJSON + "\n" + strings.Replace(policyJSON, `80},`, `80}`, 1), `json: line 3: invalid character '{' after array element`},
		{policyJSON[:len(policyJSON)-1], `json: line 2: unexpected EOF`},
		{strings.Repeat("[", 200) + strings.Repeat("]", 200), `lists are nested more than 10 deep`},
	} {
		_, err := loadText(c.text, LoadOptions{})
		if err == nil || !strings.HasPrefix(err.Error(), "standard input: ") || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got  %v\nwant %s", err, c.want)
		}
	}
}

func TestClusterPoliciesAreReadInBothVersions(t *testing.T) {
	for _, version := range model.ClusterPolicyVersions {
		u, err := loadText(strings.Replace(clusterPolicyText, "v1beta1", version, 1), LoadOptions{})
		if p := u.Policies[model.ObjectID{Kind: model.KindClusterPolicy, Key: model.Key{Name: "admin"}}]; err != nil || p == nil || p.Priority != 5 {
			t.Errorf("%s: got %s, %v", version, modeltest.Summary(u), err)
		}
	}
}

// otherFiles are found beside manifests.
var otherFiles = map[string]string{
	"kustomization.yaml":   "resources: [a.yaml]\nnamespace: shop\n",
	"b/kustomization.yaml": "apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\nresources: [a.yaml]\n",
	"c/kustomization.yaml": "kind: Kustomization\nmetadata: {name: shop}\n",
	"values.yaml":          "kind: DaemonSet\ningress: {enabled: true}\nreplicas: 1\nreplicas: 2\nextraObjects:\n" + asItem(cleanPolicy),
	"Chart.yaml":           "apiVersion: v1\nname: shop\nversion: 1.0.0\n",
	"package.json":         `{"name": "shop", "kind": {"a": 1}, "metadata": "none", "items": [1, 2]}`,
	"patch.yaml":           "- {op: add, path: /spec/replicas, value: 2}\n- text\n- [1]\n",
	"scalar.yaml":          "just some words\n",
	"number.json":          "7",
}

func TestFilesThatAreNoManifestsAreSkipped(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/a.yaml", clean)
	write(t, dir+"/empty.yaml", "")
	for name, text := range otherFiles {
		write(t, filepath.Join(dir, name), text)
	}
	var warnings []string
	u, err := Load([]string{dir + "/Chart.yaml", dir}, LoadOptions{Workloads: true, Warn: func(message string) { warnings = append(warnings, message) }})
	if err != nil || modeltest.Summary(u) != "pod default/web, policy default/web" {
		t.Errorf("got %s, %v", modeltest.Summary(u), err)
	}
	want := []string{dir + "/Chart.yaml holds no Kubernetes object", dir + "/empty.yaml is empty, which latchd --manifests would refuse"}
	if !reflect.DeepEqual(warnings, want) {
		t.Errorf("warnings = %q, want %q", warnings, want)
	}
}

func namespaceWith(labels string) string {
	return "---\n{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {" + labels + "}}}\n"
}

func TestANamespacesLabelsAreMerged(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/a.yaml", namespaceWith("team: a")+namespaceWith("tier: web"))
	write(t, dir+"/b.yaml", namespaceWith("team: a, env: prod"))
	u, err := Load([]string{dir}, LoadOptions{})
	must.NoError(t, err)
	if got, want := u.Namespaces["shop"].Labels.String(), "env=prod,kubernetes.io/metadata.name=shop,team=a,tier=web"; got != want {
		t.Errorf("labels = %s, want %s", got, want)
	}
	write(t, dir+"/b.yaml", namespaceWith("team: b"))
	want := dir + `/b.yaml: Namespace shop: the label "team" has another value in ` + dir + "/a.yaml"
	if _, err := Load([]string{dir}, LoadOptions{}); err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestPodsWithGenerateNameGoByThatName(t *testing.T) {
	generated := "---\n" + strings.Replace(cleanPod, "name: web", "generateName: test-", 1)
	u, err := loadText(cleanPod+generated+generated, LoadOptions{})
	if want := "pod default/test, pod default/test.pod, pod default/web"; err != nil || modeltest.Summary(u) != want {
		t.Errorf("got %s, %v, want %s", modeltest.Summary(u), err, want)
	}
}

func TestLoadReadsFilesAndDirectoriesOnceEach(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{"a/pod.YML": cleanPod, "a/b/policy.json": policyJSON, "notes.txt": clusterPolicyText} {
		write(t, filepath.Join(dir, name), text)
	}
	u, err := Load([]string{dir, dir + "/a", dir + "/a/./pod.YML", dir + "/notes.txt"}, LoadOptions{Namespace: "shop"})
	if want := "pod default/web, policy admin, policy shop/web"; err != nil || modeltest.Summary(u) != want {
		t.Errorf("got %s, %v, want %s", modeltest.Summary(u), err, want)
	}

	write(t, dir+"/copy.yaml", cleanPod)
	_, err = Load([]string{dir, dir + "/absent.yaml"}, LoadOptions{})
	for _, want := range []string{"copy.yaml: Pod default/web: also defined in " + dir + "/a/pod.YML", "absent.yaml: no such file"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestWorkloadsCountAsTheirTemplates(t *testing.T) {
	const template = `template: {metadata: {labels: {app: x}}, spec: {containers: [ports: [{name: http, containerPort: 80}]]}}`
	text := strings.ReplaceAll(`
- {apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {TEMPLATE}}
- {apiVersion: apps/v1, kind: ReplicaSet, spec: {TEMPLATE},
   metadata: {name: web-1, ownerReferences: [{kind: Deployment, name: web, controller: true}]}}
- {apiVersion: apps/v1, kind: DaemonSet, metadata: {name: logs}, spec: {TEMPLATE}}
- {apiVersion: batch/v1, kind: Job, metadata: {name: web}, spec: {TEMPLATE}}
- {apiVersion: batch/v1, kind: CronJob, metadata: {name: backup}, spec: {jobTemplate: {spec: {TEMPLATE}}}}
- {apiVersion: v1, kind: ReplicationController, metadata: {name: old}, spec: {TEMPLATE}}
- {apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {TEMPLATE}}
- {apiVersion: v1, kind: Pod, metadata: {name: db-0, ownerReferences: [{kind: StatefulSet, name: db, controller: true}]}}`,
		"TEMPLATE", template)
	u, err := loadText(text, LoadOptions{Workloads: true})
	if err != nil {
		t.Fatal(err)
	}
	got := map[string]string{}
	for _, pod := range u.Pods {
		got[pod.Name] = fmt.Sprint(pod.Workload, " ", pod.Labels, " ", pod.Ports)
	}
	want := map[string]string{
		"web":     "Deployment/web app=x [{http TCP 80}]",
		"web.job": "Job/web app=x,batch.kubernetes.io/job-name=web,job-name=web [{http TCP 80}]",
		"logs":    "DaemonSet/logs app=x [{http TCP 80}]",
		"backup":  "CronJob/backup app=x [{http TCP 80}]",
		"old":     "ReplicationController/old app=x [{http TCP 80}]",
		"db-0":    "StatefulSet/db  []",
	}
	if !maps.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
	if u, err := loadText(text, LoadOptions{}); err != nil || modeltest.Summary(u) != "pod default/db-0" {
		t.Errorf("without the option: got %s, %v", modeltest.Summary(u), err)
	}
}
