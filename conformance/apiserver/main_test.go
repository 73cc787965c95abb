//go:build e2e

package apiserver

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"testing"

	"k8s.io/client-go/dynamic"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// The tests take turns at one control plane, which is slow to start.
var (
	plane     *controlplane.ControlPlane
	planeHost *lab.Host
	planeAddr = netip.MustParsePrefix("192.168.200.1/32")
	admin     *dynamic.DynamicClient
	// kubeconfig has only the rights that the chart gives.
	kubeconfig string
	nodeCount  int
)

// The programs show a client certificate that has their service account's name.
const (
	daemonUser = "system:serviceaccount:kube-system:latch"
	hubUser    = "system:serviceaccount:kube-system:latch-hub"
)

func TestMain(m *testing.M) {
	lab.Run(func(t lab.T) {
		l := lab.New(t)
		planeHost = l.NewHost("control-plane")
		must.NoError(t, planeHost.AddAddr("lo", planeAddr))
		var err error
		plane, err = controlplane.Start(controlplane.Options{
			Dir: filepath.Join(l.Dir, "control-plane"), Address: planeAddr.Addr(), Enter: planeHost.Do,
			Flags: []string{
				// No controller runs that would make service accounts.
				"--disable-admission-plugins=ServiceAccount",
				// The cache streams lists only with a newer etcd than Debian 12 or conda-forge has.
				"--watch-cache=false",
			},
		})
		must.NoError(t, err)
		t.Cleanup(plane.Stop)
		kubeconfig, err = plane.Kubeconfig(daemonUser)
		must.NoError(t, err)
		cfg, err := plane.Config("admin", controlplane.Masters)
		must.NoError(t, err)
		admin, err = dynamic.NewForConfig(cfg)
		must.NoError(t, err)
		must.NoError(t, plane.InstallChartObjects())
		if m.Run() != 0 {
			t.Errorf("some tests failed")
		}
	})
}

// newNode makes a node with a link to the control plane, and leaves latchd to
// be started. Its name and pod addresses are those of no other test's node.
func newNode(t *testing.T, l *lab.Lab) *lab.Node {
	t.Helper()
	nodeCount++
	prefix := func(format string) netip.Prefix { return netip.MustParsePrefix(fmt.Sprintf(format, nodeCount)) }
	node := l.AddNode(lab.NodeConfig{
		Name:     fmt.Sprint("node", nodeCount),
		PodCIDRs: []netip.Prefix{prefix("10.244.%d.0/24"), prefix("fd00:244:%d::/64")},
		NoDaemon: true,
	})
	node.Kubeconfig = kubeconfig
	gateway := prefix("172.30.%d.1/24")
	must.NoError(t, lab.Veth(node, "api", planeHost, node.Name))
	must.NoError(t, planeHost.AddAddr(node.Name, gateway))
	must.NoError(t, node.AddAddr("api", prefix("172.30.%d.2/24")))
	must.NoError(t, node.AddRoute(planeAddr, gateway.Addr()))
	return node
}

func startNode(t *testing.T, l *lab.Lab) *lab.Node {
	t.Helper()
	node := newNode(t, l)
	node.Start()
	return node
}

// expectSoon waits for a change to reach the kernel. It polls over UDP, which
// the tests' policies treat as they do TCP: a connection would hang if the
// change came between its handshake and its echo.
func expectSoon(t *testing.T, expectations ...lab.Expectation) {
	t.Helper()
	must.Eventually(t, func() error {
		var probes []lab.Probe
		for _, e := range expectations {
			port := lab.UDP(e.Ports[0].Number)
			lab.Serve(t, e.To, port)
			probes = append(probes, lab.Probe{From: e.From, To: e.To.Addrs[0], Port: port, Wait: lab.Silence()})
		}
		for i, result := range lab.RunAll(probes...) {
			if result.Outcome != expectations[i].Want {
				return fmt.Errorf("%s: %s, want %s", probes[i], result.Outcome, expectations[i].Want)
			}
		}
		return lab.Verify(expectations...)
	})
}

func awaitHealthy(t *testing.T, node *lab.Node) {
	t.Helper()
	must.Eventually(t, func() error {
		if source := node.Status().Source; !source.Synced || source.StaleSince != "" || len(source.Problems) > 0 {
			return fmt.Errorf("the source is %+v", source)
		}
		return nil
	})
}
