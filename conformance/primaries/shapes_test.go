// Package primaries_test sends real packets through Latch behind each kind of
// primary CNI plugin, chained there by latch-install.
package primaries_test

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const (
	routedPlugin = "github.com/latch-policy/latch/conformance/primaries/routed"
	installer    = "github.com/latch-policy/latch/install/cmd/latch-install"
)

func TestMain(m *testing.M) { lab.Main(m) }

// shape is how a primary sets up nodes.
type shape struct {
	version string
	primary lab.Primary
	limited bool // its pods have bandwidth limits
}

var (
	portmap   = lab.Plugin{"type": "portmap", "capabilities": lab.Plugin{"portMappings": true}}
	bandwidth = lab.Plugin{"type": "bandwidth", "capabilities": lab.Plugin{"bandwidth": true}}
)

// flannel and AWS's plugins run for real, in conformance/cluster/primary.
var shapes = map[string]shape{
	"kind":    {version: "0.3.1", primary: followedBy(lab.PTP, portmap)},
	"kindnet": {version: "0.4.0", primary: routed("kindnet")},
	"k3s":     {version: "1.0.0", limited: true, primary: followedBy(lab.Bridge, portmap, bandwidth)},
	"canal":   {version: "0.3.1", primary: followedBy(routed("calico-with-sandbox"), portmap)},
	"calico":  {version: "0.3.1", primary: followedBy(routed("calico"), portmap)},
}

func followedBy(primary lab.Primary, more ...lab.Plugin) lab.Primary {
	return func(n *lab.Node) []lab.Plugin { return append(primary(n), more...) }
}

func routed(shape string) lab.Primary {
	return func(n *lab.Node) []lab.Plugin {
		var ranges [][]lab.Plugin
		for _, cidr := range n.PodCIDRs {
			ranges = append(ranges, []lab.Plugin{{"subnet": cidr}})
		}
		ipam := lab.Plugin{"type": "host-local", "dataDir": filepath.Join(n.Dir, "ipam-"+shape), "ranges": ranges}
		return []lab.Plugin{{"type": "routed", "shape": shape, "ipam": ipam}}
	}
}

// addNodes makes nodes that have the primary, but not Latch yet.
func (s shape) addNodes(t *testing.T, l *lab.Lab, count int) (nodes []*lab.Node) {
	t.Helper()
	lab.Build(t, routedPlugin)
	for range count {
		n := l.AddNode(lab.NodeConfig{Primary: s.primary, NoLatch: true, NoDaemon: true})
		n.CNIVersion = s.version
		nodes = append(nodes, n)
	}
	return nodes
}

func (s shape) addPod(t *testing.T, n *lab.Node, name, role string) *lab.Pod {
	t.Helper()
	pod := n.NewPod(lab.PodSpec{Name: name, Labels: lab.Labels{"role": role}})
	if s.limited {
		pod.Runtime.CapabilityArgs = map[string]any{"bandwidth": map[string]int{
			"ingressRate": 1e9, "ingressBurst": 1e8, "egressRate": 1e9, "egressBurst": 1e8,
		}}
	}
	must.NoError(t, pod.Add())
	must.NoError(t, pod.Publish())
	return pod
}

func succeed(t *testing.T, out lab.Output) {
	t.Helper()
	if out.Code != 0 {
		t.Fatal(out)
	}
}

// runInstaller runs latch-install on directories of the node's own.
func runInstaller(t *testing.T, n *lab.Node, command string, flags ...string) {
	t.Helper()
	dirs := []string{command, "--conf-dir", n.Dir + "/net.d", "--bin-dir", n.Dir + "/bin", "--run-dir", n.RunDir}
	succeed(t, n.Exec(lab.Build(t, installer), append(dirs, flags...)...))
}

// install starts latchd, and has latch-install make the node's chain.
func install(t *testing.T, n *lab.Node) {
	t.Helper()
	n.Start()
	file := n.Dir + "/net.d/10-primary.conflist"
	text, err := n.Conflist()
	must.NoError(t, errors.Join(err, os.MkdirAll(filepath.Dir(file), 0o755), os.WriteFile(file, text, 0o644)))
	runInstaller(t, n, "once", "--plugin", lab.Build(t, lab.Latch))

	var chained struct{ Plugins []lab.Plugin }
	text, err = os.ReadFile(file)
	must.NoError(t, errors.Join(err, json.Unmarshal(text, &chained)))
	n.Chain = chained.Plugins
}
