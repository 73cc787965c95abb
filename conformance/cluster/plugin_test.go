//go:build e2e

package cluster

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

// pluginCommand builds kubectl-latch, and returns a way to run it against the cluster.
func pluginCommand(t *testing.T) func(line string) *exec.Cmd {
	plugin := clusterlab.BuildPlugin(t)
	kubeconfig := suiteKubeconfig(t)
	return func(line string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), plugin, strings.Fields(line)...)
		cmd.Env = append(os.Environ(), "KUBECONFIG="+kubeconfig)
		return cmd
	}
}

func suiteKubeconfig(t *testing.T) string {
	if c := clusterlab.Connect(t); c.IsLab() {
		return c.Lab(t).Kubeconfig()
	}
	return os.Getenv(clusterlab.EnvKubeconfig)
}

// awaitOutput repeats a command until it ends with the code and prints each of want.
func awaitOutput(t *testing.T, command func(string) *exec.Cmd, line string, code int, want ...string) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() error {
		cmd := command(line)
		out, _ := cmd.CombinedOutput()
		for _, text := range append(want, "") {
			if cmd.ProcessState.ExitCode() != code || !strings.Contains(string(out), text) {
				return fmt.Errorf("%s: want exit %d and %q, got exit %d:\n%s", line, code, text, cmd.ProcessState.ExitCode(), out)
			}
		}
		return nil
	})
}

func TestThePluginReachesEveryNodesDaemon(t *testing.T) {
	c := clusterlab.Connect(t)
	plugin := pluginCommand(t)
	ns := c.Namespace(t)
	ns.Policy("server", `{podSelector: {matchLabels: {app: server}}, ingress: [{ports: [{port: 7000}]}]}`)
	near, far := c.Nodes[0], c.Nodes[1]
	pods := ns.Pods(
		clusterlab.PodSpec{Name: "client", Node: near},
		clusterlab.PodSpec{Name: "server", Node: far, Args: []string{"echo", "7000"}})
	client, server := pods[0], pods[1]
	await(t, standin.Answered, client, "tcp", server.Port(7000)...)
	await(t, standin.TimedOut, client, "udp", server.Port(7000)...)

	query := fmt.Sprintf("explain --from %[1]s/client --to %[1]s/server --port ", ns.Name)
	awaitOutput(t, plugin, "status", 0, near, far)
	awaitOutput(t, plugin, "verify", 0, near, far)
	awaitOutput(t, plugin, "endpoints -n "+ns.Name, 0, "/client", "/server")
	awaitOutput(t, plugin, query+"7000", 0, "node "+near+" agrees", "node "+far+" agrees")
	awaitOutput(t, plugin, query+"7000/udp", 1, "it covers 7000/TCP", "node "+far+" agrees")
	awaitOutput(t, plugin, "flows --protocol udp -n "+ns.Name, 0, near+" allow egress", far+" deny  ingress")
	awaitOutput(t, plugin, "maps --node nowhere", 2, `no daemon runs on node "nowhere"`)
	awaitOutput(t, plugin, "status --run-dir /absent", 1, near, "Unreachable", "cannot reach latchd", "/absent/admin.sock")

	follower := plugin("flows --follow --port 7001 -n " + ns.Name)
	stdout, err := follower.StdoutPipe()
	must.NoError(t, err)
	must.NoError(t, follower.Start())
	await(t, standin.TimedOut, client, "udp", server.Port(7001)[0])
	stop := time.AfterFunc(clusterlab.Patience, func() { _ = follower.Process.Kill() })
	defer stop.Stop()
	heard := map[string]bool{}
	for lines := bufio.NewScanner(stdout); len(heard) < 2 && lines.Scan(); {
		heard[strings.Fields(lines.Text())[1]] = true
	}
	_ = follower.Process.Signal(os.Interrupt)
	if err := follower.Wait(); err != nil || !heard[near] || !heard[far] {
		t.Errorf("the follower heard from %v and ended with %v", heard, err)
	}

	// The plugin has its caller's rights, and no more.
	config, err := clientcmd.LoadFromFile(suiteKubeconfig(t))
	must.NoError(t, err)
	for _, user := range config.AuthInfos {
		user.Impersonate = ns.Name
	}
	must.NoError(t, clientcmdapi.FlattenConfig(config))
	limited := filepath.Join(t.TempDir(), "kubeconfig")
	must.NoError(t, clientcmd.WriteToFile(*config, limited))
	awaitOutput(t, plugin, "status --kubeconfig "+limited, 2, `cannot list resource "pods"`)
	_, err = c.Kubectl("", "create", "clusterrolebinding", ns.Name, "--clusterrole=view", "--user="+ns.Name)
	must.NoError(t, err)
	t.Cleanup(func() { _, _ = c.Kubectl("", "delete", "clusterrolebinding", ns.Name) })
	awaitOutput(t, plugin, "status --kubeconfig "+limited, 2, "that takes pods/exec")
}
