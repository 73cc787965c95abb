//go:build e2e

package cluster

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/standin"
	"github.com/latch-policy/latch/internal/must"
)

// Each version admits one of two ports. It runs as often as pods start in the test of first packets.
func TestAfterWaitNoProbeMeetsTheOldPolicy(t *testing.T) {
	c := clusterlab.Connect(t)
	ns := c.Namespace(t)
	viewer := tenantShell(t, c, ns.Name, "view")
	pods := ns.Pods(clusterlab.PodSpec{Name: "client", Node: c.Nodes[0]}, clusterlab.PodSpec{Name: "server", Node: c.Nodes[1], Args: []string{"echo", "7000"}})
	client, server := pods[0], pods[1]
	await(t, standin.Answered, client, "tcp", server.Port(7000)...)
	var took []time.Duration
	for i := range *starts {
		must.Get(c.Kubectl(fmt.Sprintf(`---
{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: server},
			spec: {podSelector: {matchLabels: {app: server}}, ingress: [{ports: [{port: %d}]}]}}`, 7001-i%2), "apply", "-n", ns.Name, "-f", "-"))
		stored := time.Now()
		viewer.expect(t, "kubectl-latch wait networkpolicy/server", 0, "is enforced on every node")
		took = append(took, time.Since(stored))
		expectAtOnce(t, []standin.Outcome{standin.TimedOut, standin.Answered}[i%2], client, server.Port(7000)[i/2%len(server.Addresses)])
	}
	slices.Sort(took)
	t.Logf("%d times, wait returned after %s at the median and %s at most", len(took), took[len(took)/2], took[len(took)-1])

	if !c.IsLab() {
		return
	}
	node := c.Node(t, server.Node)
	daemon := strings.TrimSpace(must.Get(node.Run("pidof", "latchd")))
	must.Get(node.Run("sh", "-c", "kill -STOP "+daemon))
	ns.Policy("later", `podSelector: {matchLabels: {app: none}}`)
	out, code := viewer("kubectl latch wait networkpolicy/later --timeout 4s")
	must.Get(node.Run("sh", "-c", "kill -CONT "+daemon))
	if code != 1 || !strings.Contains(out, server.Node) || strings.Contains(out, client.Node) {
		t.Errorf("with the daemon of %s stopped, wait exits %d:\n%s", server.Node, code, out)
	}
	viewer.expect(t, "kubectl latch wait networkpolicy/later", 0)
}
