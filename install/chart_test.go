//go:build e2e

// Package install_test checks what the chart renders. conformance/cluster runs it.
package install_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/internal/must"
	"github.com/latch-policy/latch/internal/taints"
)

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %v: %v\n%s", program, args, err, out)
	}
	return string(out)
}

// template returns the command that renders a chart with the given values.
func template(t *testing.T, chart, values string, args ...string) *exec.Cmd {
	t.Helper()
	helm, err := exec.LookPath("helm")
	if err != nil {
		helm, err = exec.LookPath("../.cache/tools/bin/helm")
	}
	if err != nil {
		t.Fatal("helm is missing: run make tools")
	}
	cmd := exec.Command(helm, append([]string{"template", "latch", chart, "--kube-version=1.31.0", "--values=-"}, args...)...)
	cmd.Stdin = strings.NewReader(values)
	return cmd
}

func render(t *testing.T, chart, file, values string) []string {
	t.Helper()
	cmd := template(t, chart, values, "--show-only=templates/"+file)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("render %s: %v\n%s", file, err, &stderr)
	}
	return strings.Split(string(out), "\n---\n")
}

func podOf(t *testing.T, file, values string) corev1.PodSpec {
	t.Helper()
	for _, document := range render(t, "chart", file, values) {
		if strings.Contains(document, "\nkind: DaemonSet\n") {
			var set appsv1.DaemonSet
			must.NoError(t, yaml.UnmarshalStrict([]byte(document), &set))
			return set.Spec.Template.Spec
		}
	}
	t.Fatalf("%s has no DaemonSet", file)
	return corev1.PodSpec{}
}

func TestManifestsAreCurrent(t *testing.T) {
	dir := t.TempDir()
	run(t, "make", "-C", "..", "manifests", "MANIFESTS="+dir)
	// Versions of Helm differ in the blank lines between documents.
	if out, err := exec.Command("diff", "-ruB", "manifests", dir).CombinedOutput(); err != nil {
		t.Errorf("run make manifests: %v\n%s", err, out)
	}
}

// /healthz fails while the pins are lost, when a restart would open every pod.
func TestTheKubeletRestartsLatchdOnlyForLivez(t *testing.T) {
	latchd := podOf(t, "daemonset.yaml", "").Containers[0]
	if start, live := latchd.StartupProbe.HTTPGet.Path, latchd.LivenessProbe.HTTPGet.Path; start != "/livez" || live != "/livez" {
		t.Errorf("the startup probe asks %s, and the liveness probe %s", start, live)
	}
}

func TestValuesBecomeFlags(t *testing.T) {
	pod := podOf(t, "daemonset.yaml", `
image: {repository: registry.example/latch, tag: "2", digest: "sha256:`+strings.Repeat("a", 64)+`"}
paths: {run: /run/other, bpffs: /run/bpf/, netns: [/run/netns, /run/containerd/netns]}
apiServer: {host: "fd00::1", port: 443}
metrics: {port: 9000, expose: true}
dns: {trustedResolvers: [10.96.0.10, "fd00:96::/112"]}
latchd:
  logLevel: debug
  audit: true
  routingNamespaces: [vpn, edge]
  networksOutsidePolicy: [infra/storage, infra/lan]
  tcHook: clsact
  verdictHook: xt_bpf
  packetMark: 0x40000000
  maxFlows: 4000000
  maxFlowsPerPod: 2
  maxPendingFlows: 3
  maxAddresses: 4
  maxRows: 5
  eventRate: 6
  checkInterval: 1s
  sweepInterval: 1m30s
  timeouts: {halfClosed: 2h, other: 5m}
  extraArgs: ["--text=a: b"]
`)
	latchd := pod.Containers[0]
	want := strings.Fields(`--hub=latch-hub.default.svc:9848 --hub-token-file=/var/secrets/latch-hub/token
		--node-name=$(NODE_NAME) --audit=true --bpf-dir=/run/bpf/latch --check-interval=1s --event-rate=6
		--log-level=debug --max-addresses=4 --max-flows=4000000 --max-flows-per-pod=2 --max-pending-flows=3 --max-rows=5
		--metrics-address=:9000 --netns-dirs=/run/netns,/run/containerd/netns
		--networks-outside-policy=infra/storage,infra/lan --no-mount=true --packet-mark=0x40000000 --report-peers=workload --routing-namespaces=vpn,edge
		--run-dir=/run/other --sweep-interval=1m30s --tc-hook=clsact --timeout-half-closed=2h --timeout-other=5m
		--trusted-resolvers=10.96.0.10,fd00:96::/112 --verdict-hook=xt_bpf`)
	if !slices.Equal(latchd.Args, append(want, "--text=a: b")) {
		t.Errorf("args = %q", latchd.Args)
	}
	if args := pod.InitContainers[0].Args; !slices.Equal(args[slices.Index(args, "--")+1:], latchd.Args[2:]) {
		t.Errorf("the preflight's args = %q", args)
	}
	help := run(t, "go", "run", "../daemon/cmd/latchd", "--help")
	for _, arg := range want {
		if flag, _, _ := strings.Cut(arg, "="); !strings.Contains(help, flag+" ") {
			t.Errorf("latchd has no %s", flag)
		}
	}
	for _, c := range pod.Containers {
		if c.Image != "registry.example/latch:2@sha256:"+strings.Repeat("a", 64) {
			t.Errorf("%s: image = %s", c.Name, c.Image)
		}
		if !slices.Contains(c.Args, "--run-dir=/run/other") ||
			!slices.Contains(c.Env, corev1.EnvVar{Name: "KUBERNETES_SERVICE_HOST", Value: "fd00::1"}) ||
			!slices.Contains(c.Env, corev1.EnvVar{Name: "KUBERNETES_SERVICE_PORT", Value: "443"}) {
			t.Errorf("%s: args %q, env %v", c.Name, c.Args, c.Env)
		}
	}
}

func TestPresetsReachInstallAndRemoval(t *testing.T) {
	for values, want := range map[string][2]string{
		"preset: kind":                         {"/etc/cni/net.d", "/opt/cni/bin"},
		"preset: rke2":                         {"/etc/cni/net.d", "/opt/cni/bin"},
		"preset: eks":                          {"/etc/cni/net.d", "/opt/cni/bin"},
		"preset: k3s":                          {"/var/lib/rancher/k3s/agent/etc/cni/net.d", "/var/lib/rancher/k3s/data/cni"},
		"{preset: k3s, paths: {cniBin: /a b}}": {"/var/lib/rancher/k3s/agent/etc/cni/net.d", "/a b"},
	} {
		for _, file := range []string{"daemonset.yaml", "remove.yaml"} {
			pod := podOf(t, file, values)
			if got := [2]string{pod.Volumes[0].HostPath.Path, pod.Volumes[1].HostPath.Path}; got != want {
				t.Errorf("%s, %s: directories = %q, want %q", values, file, got, want)
			}
			if placed := pod.Affinity != nil && pod.Affinity.NodeAffinity != nil; placed != (values == "preset: eks") {
				t.Errorf("%s, %s: affinity = %v", values, file, pod.Affinity)
			}
		}
	}
}

func TestNodesCanBePatchedOnlyIfSomethingNeedsIt(t *testing.T) {
	const noTaint, noReport = "startupTaint: {enabled: false}\n", "latchd: {reportAddresses: false}\n"
	for _, values := range []string{"", noTaint, noReport, noTaint + noReport} {
		var role rbacv1.ClusterRole
		must.NoError(t, yaml.UnmarshalStrict([]byte(render(t, "chart", "rbac.yaml", values)[1]), &role))
		granted := slices.ContainsFunc(role.Rules, func(r rbacv1.PolicyRule) bool {
			return slices.Contains(r.Resources, "nodes") && slices.Contains(r.Verbs, "patch")
		})
		containers := podOf(t, "daemonset.yaml", values).Containers
		reports, lifts := !slices.Contains(containers[0].Args, "--report-addresses=false"), slices.Contains(containers[1].Args, "--node-name=$(NODE_NAME)")
		if reports == strings.Contains(values, noReport) || lifts == strings.Contains(values, noTaint) || granted != (reports || lifts) {
			t.Errorf("%q: granted %v, reports addresses %v, lifts the taint %v", values, granted, reports, lifts)
		}
	}
}

func TestRemovalJobAvoidsDeadNodes(t *testing.T) {
	documents := render(t, "chart", "remove.yaml", "tolerations: [{operator: Exists}, {key: gpu}, {key: node.kubernetes.io/unreachable}]")
	var job batchv1.Job
	must.NoError(t, yaml.UnmarshalStrict([]byte(documents[len(documents)-1]), &job))
	for key, want := range map[string]bool{"gpu": true, taints.Key: true, taints.AutoscalerKey: true, taints.KarpenterKey: true, corev1.TaintNodeUnreachable: false, corev1.TaintNodeNotReady: false} {
		got := slices.ContainsFunc(job.Spec.Template.Spec.Tolerations, func(t corev1.Toleration) bool { return t.Key == "" || t.Key == key })
		if got != want {
			t.Errorf("tolerates %s: %v, want %v", key, got, want)
		}
	}
}

func TestBadValuesAreRefusedByName(t *testing.T) {
	for values, want := range map[string]string{
		"preset: gke":                              "preset",
		"latchd: {maxflows: 1}":                    "maxflows",
		"latchd: {maxFlows: -1}":                   "maxFlows",
		"latchd: {timeouts: {stream: 5}}":          "stream",
		"paths: {cniBin: opt/cni}":                 "cniBin",
		"latchd: {networksOutsidePolicy: [lan]}":   "networksOutsidePolicy",
		"paths: {run: /run}":                       "run",
		"apiServer: {host: 'https://api.example'}": "host",
		"apiServer: {host: '10.0.0.1:6443'}":       "host",
		"dns: {trustedResolvers: [kube-dns]}":      "trustedResolvers",
		// Two daemons cannot share a node.
		"updateStrategy: {rollingUpdate: {maxSurge: 1}}": "maxSurge",
	} {
		if out, err := template(t, "chart", values).CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%s: got error %v and %.200s, want a refusal that names %s", values, err, out, want)
		}
	}
}

func TestAdmissionPolicyNamesWhatTheProgramsWrite(t *testing.T) {
	policy := render(t, "chart", "admission.yaml", "")[0]
	for _, name := range append([]string{api.PodCondition}, taints.Keys...) {
		if !strings.Contains(policy, "'"+name+"'") {
			t.Errorf("the policy does not name %s", name)
		}
	}
	if out, err := template(t, "chart", "", "--kube-version=1.29.5-eks").CombinedOutput(); err == nil || !strings.Contains(string(out), "admissionPolicy.enabled=false") {
		t.Errorf("on an old cluster: error %v, %.200s", err, out)
	}
}

func TestWithoutTheHubNothingUsesItOrTaintsNewNodes(t *testing.T) {
	for _, enabled := range []bool{true, false} {
		values := fmt.Sprintf("hub: {enabled: %v}", enabled)
		out, err := template(t, "chart", values, "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy").CombinedOutput()
		must.NoError(t, err)
		for _, text := range []string{"\nkind: Deployment\n", "\nkind: MutatingAdmissionPolicy\n", "--hub="} {
			if strings.Contains(string(out), text) != enabled {
				t.Errorf("with %s, the presence of %q is wrong", values, text)
			}
		}
	}
}

func TestPreflightOnlyRunsNothingThatChangesANode(t *testing.T) {
	const values = "preflight: {only: true}"
	out, err := template(t, "chart", values).CombinedOutput()
	if err != nil || strings.Count(string(out), "\nkind: DaemonSet\n") != 1 || strings.Contains(string(out), "latch-pod-networks") {
		t.Fatalf("error %v, %s", err, out)
	}
	pod := podOf(t, "preflight.yaml", values)
	if len(pod.InitContainers) != 1 || slices.Contains(pod.InitContainers[0].Args, "--installing") || pod.Containers[0].VolumeMounts != nil {
		t.Errorf("the pod is %v", pod)
	}
	for _, mount := range pod.InitContainers[0].VolumeMounts {
		if strings.HasPrefix(mount.Name, "cni-") != mount.ReadOnly {
			t.Errorf("the preflight has the mount %v", mount)
		}
	}
}

func TestAdmissionKnowsTheNetworksOutsidePolicy(t *testing.T) {
	if policy := render(t, "chart", "networks.yaml", "latchd: {networksOutsidePolicy: [infra/lan]}")[0]; !strings.Contains(policy, ` in ["infra/lan"]`) {
		t.Errorf("the policy is %s", policy)
	}
}

func TestCRDIsRefusedWhereTheAPIServerCannotValidateIt(t *testing.T) {
	out, err := template(t, "chart", "clusterNetworkPolicy: {installCRD: true}", "--kube-version=1.30.9-eks").CombinedOutput()
	if err == nil || !strings.Contains(string(out), "needs Kubernetes 1.31, not v1.30.9") {
		t.Errorf("error %v, %.200s", err, out)
	}
	if out, err := template(t, "chart", "", "--kube-version=1.30.9-eks").CombinedOutput(); err != nil {
		t.Errorf("without the CRD: error %v, %.200s", err, out)
	}
}

func TestCRDOutlivesTheRelease(t *testing.T) {
	const values = "clusterNetworkPolicy: {installCRD: true}"
	bare := filepath.Join(t.TempDir(), "chart")
	must.NoError(t, os.CopyFS(bare, os.DirFS("chart")))
	must.NoError(t, os.RemoveAll(bare+"/files"))
	if out, err := template(t, bare, values).CombinedOutput(); err == nil || !strings.Contains(string(out), "make chart") {
		t.Errorf("without the file: error %v, %.200s", err, out)
	}

	run(t, "make", "-C", "..", "chart")
	text := render(t, "chart", "crd.yaml", values)[0]
	var crd metav1.PartialObjectMetadata
	must.NoError(t, yaml.Unmarshal([]byte(text), &crd))
	if crd.Name != "clusternetworkpolicies.policy.networking.k8s.io" || crd.Annotations["helm.sh/resource-policy"] != "keep" {
		t.Errorf("metadata = %+v", crd.ObjectMeta)
	}
	if !strings.Contains(text, "domainNames:") {
		t.Error("the CRD lacks the experimental fields")
	}
}
