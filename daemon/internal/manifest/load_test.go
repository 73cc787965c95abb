package manifest

import (
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/model/modeltest"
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

	podFields    = `"metadata": {"name": "web", "labels": {"app": "web"}, "annotations": {"a": "\ud83d\ude00 \/"}}`
	policyFields = `"metadata": {"name": "web"}, "spec": {"podSelector": {"matchLabels": {"app": "web"}},
	"ingress": [{"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}], "ports": [{"port": 80}, {"port": 443}]}]}`
	podJSON    = `{"apiVersion": "v1", "kind": "Pod", ` + podFields + `}`
	policyJSON = `{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", ` + policyFields + `}`
)

func loadText(text string, opts LoadOptions) (model.Update, error) {
	opts.Stdin = strings.NewReader(text)
	return Load([]string{"-"}, opts)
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
	"CRLF":                  strings.ReplaceAll(clean, "\n", "\r\n"),
	"byte-order mark":       "\ufeff" + clean,
	"joined marked files":   "\ufeff" + cleanPod + "---\n\ufeff" + cleanPolicy,
	"UTF-16LE":              inUTF16("\ufeff"+clean, binary.LittleEndian),
	"UTF-16BE":              inUTF16("\ufeff"+clean, binary.BigEndian),
	"UTF-16 without a mark": inUTF16(clean, binary.LittleEndian),
	"UTF-16 JSON":           inUTF16("\ufeff"+podJSON+policyJSON, binary.LittleEndian),
	"Latin-1 comment":       "# caf\xe9\n" + clean,
	"no final newline":      strings.TrimSpace(clean),
	"Helm":                  "---\n# Source: a.yaml\n---\n\n--- # b\n" + cleanPod + "...\n---\nnull\n---\n{}\n---\n" + cleanPolicy + "---\n",
	"directives":            "%YAML 1.1\n---\n" + cleanPod + "...\n%YAML 1.1\n# A comment.\n---\n" + cleanPolicy,
	"like a vast quantity":  strings.Replace(clean, "  labels:", "  annotations: {commit: '12e45678'}\n  labels:", 1),
	"no namespace":          strings.ReplaceAll(clean, "  namespace: default\n", ""),
	"old status":            clean + "status: {}\n",
	"server's fields":       strings.ReplaceAll(clean, "  name: web\n", "  name: web\n  creationTimestamp: null\n  annotations: {at: 2030-01-01}\n"),
	"List":                  "apiVersion: v1\nkind: List\nmetadata: {resourceVersion: ''}\nitems:\n" + asItem(cleanPod) + asItem(cleanPolicy),
	"empty List":            clean + "---\n{apiVersion: v1, kind: List, items: null}",
	"JSON stream":           podJSON + "\n" + policyJSON,
	"80.0":                  podJSON + strings.Replace(policyJSON, "80", "80.0", 1),
	"JSON array":            "[" + podJSON + ",\n\t" + policyJSON + "]",
	"JSON as YAML":          policyJSON + "\n---\n" + cleanPod,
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
    ingress: [{from: [ipBlock: {cidr: 10.0.0.0/8}], ports: [&http {port: 80, protocol: TCP}, {port: 443, <<: [*http]}]}]`,
	"unrelated kinds": clean + other("v1", "Service") + other("v1", "ServiceList") + other("apps/v1", "Deployment") +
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
metadata: {name: guard}
spec:
  tier: Admin
  priority: 5
  subject: {namespaces: {}}
`

func TestAFaultIsRefusedWithItsPlaceAndCause(t *testing.T) {
	edit := func(old, replacement string) string { return strings.Replace(cleanPolicy, old, replacement, 1) }
	const policy, pod = "NetworkPolicy default/web: ", "Pod default/web: "
	for _, c := range []struct{ text, want string }{
		{edit("from:", "form:"), `line 11: ` + policy + `unknown field "spec.ingress[0].form"`},
		{edit("podSelector", "podselector"), `line 7: ` + policy + `unknown field "spec.podselector"`},
		{cleanPod + "---\n" + edit("port: 443", "prot: 443"), `line 24: ` + policy + `unknown field "spec.ingress[0].ports[1].prot"`},
		{strings.Replace(policyJSON, `"from"`, `"form"`, 1), `line 2: ` + policy + `unknown field "spec.ingress[0].form"`},
		{cleanPolicy + "  ingress: []\n", `line 17: duplicate key "ingress", first at line 10`},
		{cleanPod + cleanPolicy, `line 8: duplicate key "apiVersion", first at line 1`},
		{"{\"kind\": \"Pod\",\n\"kind\": \"Pod\"}", `line 2: duplicate key "kind"`},
		{edit("443", "70000"), `line 16: ` + policy + `spec.ingress[0].ports[1].port: Invalid value: 70000`},
		{edit("443", `"443"`), `line 16: ` + policy + `spec.ingress[0].ports[1].port: Invalid value: "443": a number in quotes`},
		{edit("443", "4.5"), `line 16: ` + policy + `spec.ingress[0].ports[1].port: must be a whole number in range, not 4.5`},
		{edit("443", "[443]"), `line 16: ` + policy + `spec.ingress[0].ports[1].port: must be`},
		{edit("0/8", "0/33"), `line 13: ` + policy + `spec.ingress[0].from[0].ipBlock.cidr: Invalid value: "10.0.0.0/33"`},
		{edit("app: web", "app: 1"), `line 9: ` + policy + `spec.podSelector.matchLabels.app: must be text`},
		{edit("app: web", "app: a b"), `line 8: ` + policy + `spec.podSelector.matchLabels: Invalid value: "a b"`},
		{edit("  - from", "    from"), `line 10: ` + policy + `spec.ingress: must be a list, not a mapping`},
		{edit("app: web", "app: {{ .Values.app }}"), `line 9: a key must be plain text`},
		{edit("app: web", "app: !secret web"), `line 9: unknown tag "!secret"`},
		{edit("      app", "\tapp"), `line 9: found character that cannot start any token (line 9 is indented with a tab`},
		{edit("kind: ", "kind:\u00a0"), `(line 2 has a no-break space`},
		{"```yaml\n" + cleanPolicy + "```\n", `(line 1 is a Markdown fence`},
		{"// Exported.\n{\n  \"kind\": \"Pod\"\n}", `(line 1 is a comment`},
		{"a: b: c", `line 1: mapping values are not allowed`},
		{"\tkind: Pod", `line 1: found character that cannot start any token`},
		{edit("    ports:", "   ports:"), `line 14: did not find expected`},
		{clean + "---\n" + edit("    - port: 443", "   - port: 443") + "# More.\n\n---\n" + cleanPod, `line 41: did not find expected`},
		{edit("app: web", "app: *web"), `line 9: unknown anchor 'web'`},
		{edit("app: web", "app: 'web"), `line 9: found unexpected end of stream`},
		{edit("app: web", "app: [web"), `line 9: did not find expected ',' or ']'`},
		{cleanPolicy + "\x1a", `line 17: control characters are not allowed`},
		{cleanPolicy + "<<<<<<< HEAD\n" + cleanPod, `line 17: could not find expected ':'`},
		{"# A long one.\na: 1\nb:\n" + strings.Repeat("  - x\n", maxSearch/5) + " c", `line 1: here or below: did not find expected key`},
		{"{apiVersion: v1,\n kind: Pod, kind: Pod}", `line 2: duplicate key "kind"`},
		{policyJSON + "\n---\n" + cleanPod + " x: 1", `line 11: did not find expected key`},
		{podJSON + "\n" + strings.Replace(policyJSON, `80},`, `80}`, 1), `line 3: invalid character '{' after array element`},
		{edit("app: web", "app: "+strings.Repeat("x", 1<<20)), `xx ... xx`},
		{edit("0/8", "0/16\n        except: [10.0.0.0/8]"), `line 14: ` + policy + `spec.ingress[0].from[0].ipBlock.except[0]: Invalid value`},
		{edit("0/8", "0/8\n        except: [10.0.0.0/8]"), `must lie within 10.0.0.0/8, and be smaller`},
		{edit("matchLabels:\n      app: web", "matchExpressions: [{key: a, operator: NotIn, values: ['x,y']}]"), `values[0]: Invalid value: "x,y"`},
		{cleanPod + "  resourceVersion: '7'\nspec: {future: 1}", `line 9: ` + pod + `unknown field "spec.future": mend it or, if a cluster`},
		{strings.Replace(clusterPolicyText, "namespaces: {}", "pods: {}", 1), `line 7: ClusterNetworkPolicy guard: spec.subject.pods.podSelector: Required`},
		{clusterPolicyText + "  egress: [{action: Accept, to: [nodes: {}, pods: {podSelector: null}]}]", `spec.egress[0].to[1].pods.podSelector: Required`},
		{clusterPolicyText + "  egress: [{action: Deny, to: [namespaces: {}], protocols: [destinationNamedPort: '22']}]", `a number in quotes`},
		{policyJSON[:len(policyJSON)-1], `line 2: unexpected end of JSON input`},
		{edit("  name: web\n", ""), `line 3: NetworkPolicy default/: metadata.name: Required value`},
		{edit("name: web", `name: "w\e[2J"`), `line 4: NetworkPolicy default/w\x1b[2J: metadata.name: Invalid value`},
		{edit("namespace: default", "namespace: Shop"), `line 5: NetworkPolicy Shop/web: metadata.namespace: Invalid value`},
		{edit("kind: NetworkPolicy\n", ""), `line 1: kind: Required value`},
		{edit("apiVersion", "apiversion"), `line 1: NetworkPolicy: apiVersion: Required value`},
		{edit("NetworkPolicy", "NetworkPolicies"), `there is no kind "NetworkPolicies" in "networking.k8s.io/v1"`},
		{edit("NetworkPolicy", "Networkpolicy"), `there is no kind "Networkpolicy"`},
		{edit("networking.k8s.io/v1", "v1"), policy + `apiVersion: a NetworkPolicy needs networking.k8s.io/v1, not "v1"`},
		{edit("networking.k8s.io/v1", "network.k8s.io/v1"), `a NetworkPolicy needs networking.k8s.io/v1`},
		{edit("networking.k8s.io/v1", "extensions/v1beta1"), `a NetworkPolicy needs networking.k8s.io/v1`},
		{other("v1", "Namepsace"), `there is no kind "Namepsace" in "v1"`},
		{other("apps/v1", "Pod"), `a Pod needs v1`},
		{other("policy.networking.k8s.io/v1alpha1", "AdminNetworkPolicy"), `Latch enforces only ClusterNetworkPolicy`},
		{"apiVersion: v1\nkind: List\nitem: []", `line 3: List: unknown field "item"`},
		{cleanPod + "spec: {overhead: {cpu: '1e-999999999'}}", `line 8: ` + pod + `spec.overhead.cpu: cannot be "out of range"`},
		{cleanPod + "spec: {overhead: {cpu: '" + strings.Repeat("1", 101) + "'}}", `spec.overhead.cpu: cannot be "out of range"`},
		{"a: &a 1\nkind: Secret\napiVersion: v1\n---\nb: *a", `line 5: unknown anchor 'a'`},
		{"just some words", `line 1: expected a Kubernetes object`},
		{clean + "---\n" + cleanPod, `line 26: ` + pod + `already defined at line 1`},
		{cleanPod + "status: {podIPs: [ip: 10.0.0.256]}", `line 8: ` + pod + `status.podIPs[0].ip: Invalid value`},
		{cleanPod + "status: {phase: Completed}", `line 8: ` + pod + `status.phase: Unsupported value`},
		{cleanPod + "status: {startTime: today}", `line 8: ` + pod + `status.startTime: cannot be "today"`},
		{cleanPod + "spec: {containers: [ports: [{containerPort: 80, protocol: tcp}]]}", `spec.containers[0].ports[0].protocol: Unsupported value`},
		{"{apiVersion: v1, kind: Node, metadata: {name: n1}, status: {addresses: [{type: InternalIp}]}}", `Node n1: status.addresses[0].type`},
		{strings.Replace(clusterPolicyText, "  priority: 5\n", "", 1), `line 4: ClusterNetworkPolicy guard: spec.priority: Required value`},
		{strings.Replace(clusterPolicyText, ": 5", ": 1001", 1), `line 6: ClusterNetworkPolicy guard: spec.priority: Invalid value`},
		{clusterPolicyText + "  ingress: [{action: Deny, from: [nodes: {}]}]", `line 8: ClusterNetworkPolicy guard: unknown field "spec.ingress[0].from[0].nodes"`},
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
		if p := u.Policies[model.Key{Name: "guard"}]; err != nil || p == nil || p.Priority != 5 {
			t.Errorf("%s: got %s, %v", version, modeltest.Summary(u), err)
		}
	}
}

func TestInputPastALimitIsRefusedCheaply(t *testing.T) {
	laughs := "a0: &a0 [x, x, x, x, x, x, x, x]\n"
	for i := range 20 {
		laughs += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 8))
	}
	huge := filepath.Join(t.TempDir(), "huge.yaml")
	if err := os.WriteFile(huge, nil, 0o644); err != nil {
		t.Fatal(err)
	}
	if err := os.Truncate(huge, 1<<40); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ path, text, want string }{
		{"-", laughs, "aliases expand to more than 16 MiB"},
		{"-", "a: &a " + strings.Repeat("x", 1<<20) + "\nb: [" + strings.Repeat("*a, ", 1000) + "]", "aliases expand"},
		{"-", "a: &a " + strings.Repeat("x", 1<<20) + "\nb: [" + strings.Repeat("{*a : 1}, ", 1000) + "]", "aliases expand"},
		{"-", "a: &a [*a]", "nested more than 100 deep"},
		{"-", "a: " + strings.Repeat("[", 200) + strings.Repeat("]", 200), "nested more than 100 deep"},
		{"-", strings.Repeat("[", 200) + strings.Repeat("]", 200), "nested more than 100 deep"},
		{"-", strings.Repeat("[", 1<<20), "exceeded max depth"},
		{"-", "a: [" + strings.Repeat("0,", maxValues) + "]", "more than 8 million values"},
		{"-", strings.Repeat("-\n", maxValues+1), "more than 8 million values"},
		{"-", "a: [" + strings.Repeat("0, #\n", maxObjectValues/2) + "]", "line 1: more than 200000 values in one object"},
		{"-", "---\n---\na: " + strings.Repeat("x", maxObjectSize), "line 2: more than 8 MiB in one object"},
		{"-", "[{},\n[" + strings.Repeat("0,", maxObjectValues) + "0]]", "line 2: more than 200000 values in one object"},
		{"-", "# Hello.\r%TAG ! " + strings.Repeat("x", 1<<20) + "\n---\n" + strings.Repeat("- !a\n", 1000), "%TAG has no use"},
		{huge, "", "larger than 128 MiB"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Load([]string{c.path}, LoadOptions{Stdin: strings.NewReader(c.text)})
		runtime.ReadMemStats(&after)
		if spent := (after.TotalAlloc - before.TotalAlloc) >> 20; err == nil || !strings.Contains(err.Error(), c.want) || spent > 256 {
			t.Errorf("%.20q: got %v after allocating %d MiB, want %s", c.text, err, spent, c.want)
		}
	}
}

func TestLoadReadsFilesAndFoldersOnceEach(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{"a/pod.YML": cleanPod, "a/b/policy.json": policyJSON, "notes.txt": clusterPolicyText} {
		write(t, filepath.Join(dir, name), text)
	}
	u, err := Load([]string{dir, dir + "/a", dir + "/a/./pod.YML", dir + "/notes.txt"}, LoadOptions{Namespace: "shop"})
	if want := "pod default/web, policy guard, policy shop/web"; err != nil || modeltest.Summary(u) != want {
		t.Errorf("got %s, %v, want %s", modeltest.Summary(u), err, want)
	}

	write(t, dir+"/copy.yaml", cleanPod)
	_, err = Load([]string{dir, dir + "/absent.yaml"}, LoadOptions{})
	for _, want := range []string{"copy.yaml: line 1: Pod default/web: also defined in " + dir + "/a/pod.YML", "absent.yaml: no such file"} {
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
