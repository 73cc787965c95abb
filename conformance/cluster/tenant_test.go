//go:build e2e

package cluster

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

// A shell runs a command line, and returns all that it printed.
type shell func(line string) (output string, code int)

// tenantShell runs commands in an empty directory, with kubectl and the plugin on PATH, as a
// service account that has one role in its own namespace.
func tenantShell(t *testing.T, c *clusterlab.Cluster, namespace, role string) shell {
	must.Get(c.Kubectl("", "create", "serviceaccount", role, "-n", namespace))
	must.Get(c.Kubectl("", "create", "rolebinding", role, "--clusterrole", role, "--serviceaccount", namespace+":"+role, "-n", namespace))
	config := must.Get(clientcmd.LoadFromFile(suiteKubeconfig(t)))
	must.NoError(t, clientcmdapi.FlattenConfig(config))
	context := config.Contexts[config.CurrentContext]
	context.Namespace = namespace
	config.AuthInfos = map[string]*clientcmdapi.AuthInfo{context.AuthInfo: {Token: strings.TrimSpace(must.Get(c.Kubectl("", "create", "token", role, "-n", namespace)))}}
	dir := t.TempDir()
	kubeconfig := filepath.Join(dir, "kubeconfig")
	must.NoError(t, clientcmd.WriteToFile(*config, kubeconfig))

	path := strings.Join([]string{filepath.Dir(pluginCommand(t)("").Path), filepath.Dir(must.Get(controlplane.Tool("kubectl"))), os.Getenv("PATH")}, ":")
	return func(line string) (string, int) {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", line)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "KUBECONFIG="+kubeconfig, "PATH="+path, "KUBECACHEDIR="+filepath.Join(dir, "cache"))
		out, _ := cmd.CombinedOutput()
		return string(out), cmd.ProcessState.ExitCode()
	}
}

func (sh shell) check(line string, code int, want ...string) (string, error) {
	out, got := sh(line)
	if got != code || slices.ContainsFunc(want, func(text string) bool { return !strings.Contains(out, text) }) {
		return out, fmt.Errorf("%s: want exit %d and %q, got exit %d:\n%s", line, code, want, got, out)
	}
	return out, nil
}

func (sh shell) expect(t *testing.T, line string, code int, want ...string) string {
	t.Helper()
	out, err := sh.check(line, code, want...)
	must.NoError(t, err)
	return out
}

func (sh shell) await(t *testing.T, line string, want ...string) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() error { _, err := sh.check(line, 0, want...); return err })
}

// enforce applies policies, and waits for them.
func (sh shell) enforce(t *testing.T, policies string) {
	t.Helper()
	sh.expect(t, "cat > p.yaml <<'END'\n---\n"+policies+"\nEND\nkubectl apply -f p.yaml && kubectl latch wait -f p.yaml", 0, "is enforced on every node")
}

// expectAtOnce makes one attempt at each address.
func expectAtOnce(t *testing.T, want standin.Outcome, from *clusterlab.Pod, to ...netip.AddrPort) {
	t.Helper()
	probe := standin.Probe{Protocol: "tcp", Timeout: clusterlab.Patience}
	if want == standin.TimedOut {
		probe.Timeout = silence / 4
	}
	for _, probe.To = range to {
		if got := from.Probe(probe); got.Outcome != want || want == standin.Answered && got.Retransmits > 0 {
			t.Errorf("%s to %s: got %s after %d retransmissions, want %s at once", from.Name, probe.To, got, got.Retransmits, want)
		}
	}
}

func TestATenantSeesADenialAndLiftsIt(t *testing.T) {
	c := clusterlab.Connect(t)
	own, left, right := c.Namespace(t), c.Namespace(t), c.Namespace(t)
	tenant, viewer := tenantShell(t, c, own.Name, "edit"), tenantShell(t, c, own.Name, "view")
	echo := []string{"echo", "7000"}
	pods := own.Pods(clusterlab.PodSpec{Name: "web", Node: c.Nodes[0]}, clusterlab.PodSpec{Name: "db", Node: c.Nodes[1], Args: echo})
	web, db := pods[0], pods[1]
	spy, vault := left.Pods(clusterlab.PodSpec{Name: "spy", Node: c.Nodes[0]})[0], right.Pods(clusterlab.PodSpec{Name: "vault", Node: c.Nodes[1], Args: echo})[0]
	await(t, standin.Answered, spy, "tcp", vault.Port(7000)...)
	tenant.enforce(t, `{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed}, spec: {podSelector: {}}}`)

	start := time.Now()
	expectAtOnce(t, standin.TimedOut, web, db.Port(7000)[0])
	viewer.await(t, "kubectl describe pod db", "TrafficDenied", "Denied ingress from "+own.Name+"/web on 7000/TCP, 1 connection: isolated by NetworkPolicy/closed")
	inEvents := time.Since(start)
	viewer.await(t, "kubectl latch traffic --verdict deny --since 1h", own.Name+"/web", "7000/TCP", "NetworkPolicy/closed")
	t.Logf("the denial was in the pod's Events after %s, and in the report after %s", inEvents, time.Since(start))

	explanation := viewer.expect(t, "kubectl latch explain --from web --to db --port 7000", 1, "apply this in namespace "+own.Name)
	_, rule, _ := strings.Cut(explanation, "---\n")
	tenant.enforce(t, rule)
	expectAtOnce(t, standin.Answered, web, db.Port(7000)...)
	viewer.await(t, "kubectl latch traffic --verdict allow", own.Name+"/web", "NetworkPolicy/allow-db")
	expectAtOnce(t, standin.TimedOut, spy, db.Port(7000)...)
	viewer.expect(t, "kubectl latch explain --from web --to "+right.Name+"/vault --port 7000", 2, "unknown", right.Name)
	viewer.expect(t, "kubectl latch lint", 0, "not-isolated")
	viewer.expect(t, "kubectl latch matrix --html page.html && cat page.html", 0, "NetworkPolicy/closed")
	viewer.expect(t, "timeout --preserve-status --signal INT 3 kubectl-latch traffic --watch", 0, own.Name+"/web")
	viewer.expect(t, "kubectl latch diff --delete "+own.Name+"/closed", 1, "opens")

	must.Within(t, clusterlab.Patience, func() error {
		_, err := c.Kubectl("", "get", "trafficreport/traffic", "-n", right.Name)
		return err
	})
	for _, line := range []string{"latch traffic -n " + right.Name, "latch traffic -A", "latch flows -A", "get trafficreports -A", "get events -n " + right.Name} {
		if out, code := tenant("kubectl " + line); code == 0 || !strings.Contains(out, "forbidden") || strings.Contains(out, "vault") {
			t.Errorf("kubectl %s: exit %d:\n%s", line, code, out)
		}
	}
	if out := tenant.expect(t, "kubectl get trafficreports,policystatuses,events -o yaml", 0, "Pod/web"); strings.Contains(out, "vault") || strings.Contains(out, spy.Addresses[0].String()) {
		t.Errorf("the tenant learns too much of other namespaces:\n%s", out)
	}
	tenant.expect(t, "kubectl delete trafficreport/traffic", 1, "forbidden")
}
