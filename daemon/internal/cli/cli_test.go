package cli

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestEveryCommandHasExamplesUnderBothNames(t *testing.T) {
	for program, spoken := range map[string]string{"latchctl": "latchctl", "kubectl-latch": "kubectl latch"} {
		for _, cmd := range (&app{}).root().Commands() {
			if cmd.Hidden {
				continue
			}
			out, _, code := runLine(t, "", program+" "+cmd.Name()+" --help")
			if _, examples, _ := strings.Cut(out, "Examples:"); code != 0 || !strings.Contains(examples, spoken+" "+cmd.Name()) {
				t.Errorf("%s %s --help: exit %d\n%s", program, cmd.Name(), code, out)
			}
		}
	}
}

func TestInputWithoutObjectsIsAnError(t *testing.T) {
	const empty, none = "error: standard input is empty", "there is no Kubernetes object in "
	for _, tt := range []struct{ stdin, line, want string }{
		{"", "lint -f -", empty},
		{"\xff\xfe\r\x00\n\x00", "matrix -f -", empty},
		{"\n", "lint -f - -f " + explainFile, empty},
		{"", "diff -f " + explainFile + " -", empty},
		{"---\n# Source: a.yaml\n", "lint -f -", none + "standard input"},
		{"Error: chart not found\n", "lint -f -", none + "standard input"},
		{"{apiVersion: v1, kind: List, items: []}", "lint -f -", none + "standard input"},
		{"", "lint -f " + t.TempDir(), none},
		{"# Nothing yet.\n", "matrix -f - -f " + explainFile, none + "standard input"},
		{"{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}", "lint -f -", ""},
	} {
		_, errOut, code := runLine(t, tt.stdin, "latchctl "+tt.line)
		if (code == 2) != (tt.want != "") || !strings.Contains(errOut, tt.want) {
			t.Errorf("%s with %q: exit %d, %s", tt.line, tt.stdin, code, errOut)
		}
	}
}

func TestTheShellCompletesPods(t *testing.T) {
	for _, program := range []string{"latchctl __complete", "kubectl_complete-latch"} {
		if out, _, _ := runLine(t, "", program+" explain -f "+explainFile+" --from shop/"); out != "shop/agent\nshop/db-0\nshop/web\n:4\n" {
			t.Errorf("%s offered %q", program, out)
		}
	}
	for _, name := range []string{"a b", "a$(b)c", "a\x1bc"} {
		if plainWord(name) {
			t.Errorf("%q would be offered to a shell", name)
		}
	}
}

func TestThePluginPicksOneDaemonForEachNode(t *testing.T) {
	pod := func(namespace, name, node, container string, phase corev1.PodPhase) corev1.Pod {
		return corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
			Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: container}}},
			Status:     corev1.PodStatus{Phase: phase},
		}
	}
	installed := []corev1.Pod{
		pod("latch", "b1", "b", "latchd", corev1.PodRunning), pod("latch", "b2", "b", "latchd", corev1.PodPending),
		pod("latch", "a1", "a", "latchd", corev1.PodFailed), pod("latch", "a2", "a", "latchd", corev1.PodRunning),
		pod("latch", "cleanup", "c", "uninstall", corev1.PodRunning), pod("latch", "unscheduled", "", "latchd", corev1.PodPending),
	}
	tests := []struct {
		pods       []corev1.Pod
		node, want string
	}{
		{installed, "", "a2 b1 "},
		{installed, "b", "b1 "},
		{installed, "c", `no daemon runs on node "c"`},
		{nil, "", "no pod has the label"},
		{append(installed, pod("tenant", "lookalike", "a", "latchd", corev1.PodRunning)), "b", "pods in namespaces latch and tenant claim to be Latch"},
	}
	for _, tt := range tests {
		pods, err := daemonPods(tt.pods, tt.node)
		got := ""
		for _, pod := range pods {
			got += pod.Name + " "
		}
		if err == nil && got != tt.want || err != nil && !strings.HasPrefix(err.Error(), tt.want) {
			t.Errorf("got %q, %v; want %q", got, err, tt.want)
		}
	}
}
