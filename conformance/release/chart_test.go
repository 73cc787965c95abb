//go:build e2e

package release

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"

	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestOnlyAClusterWithLinux510GetsSysResource(t *testing.T) {
	l := lab.New(t)
	host, address := l.NewHost("control-plane"), netip.MustParsePrefix("192.168.200.1/32")
	must.NoError(t, host.AddAddr("lo", address))
	plane, err := controlplane.Start(controlplane.Options{Dir: l.Dir + "/control-plane", Address: address.Addr(), Enter: host.Do})
	must.NoError(t, err)
	t.Cleanup(plane.Stop)
	kubeconfig, err := plane.Kubeconfig("admin", controlplane.Masters)
	must.NoError(t, err)
	config, err := plane.Config("admin", controlplane.Masters)
	must.NoError(t, err)
	nodes := dynamic.NewForConfigOrDie(config).Resource(corev1.SchemeGroupVersion.WithResource("nodes"))
	helm, err := controlplane.Tool("helm")
	must.NoError(t, err)

	for old, kernels := range [][]string{{"", "6.1.0-18-amd64", "6.5.10.1"}, {"5.10.0-28-amd64", "5.10.209"}} {
		want := 2 * old // latchd and the preflight
		for _, kernel := range kernels {
			var node unstructured.Unstructured
			must.NoError(t, node.UnmarshalJSON(fmt.Appendf(nil,
				`{"apiVersion": "v1", "kind": "Node", "metadata": {"generateName": "node-"}, "status": {"nodeInfo": {"kernelVersion": %q}}}`, kernel)))
			_, err := nodes.Create(t.Context(), &node, metav1.CreateOptions{})
			must.NoError(t, err)
		}
		out := host.Exec(helm, "install", "latch", checkout+"/install/chart", "--namespace=kube-system", "--dry-run=server", "--kubeconfig", kubeconfig)
		if got := strings.Count(out.Stdout, "SYS_RESOURCE"); out.Code != 0 || got != want {
			t.Errorf("with %q: SYS_RESOURCE is given %d times, want %d: %.500s", kernels, got, want, out)
		}
	}
}
