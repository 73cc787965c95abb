//go:build e2e

package lifecycle

import (
	"flag"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

var reboots = flag.Int("reboots", 1, "how often TestRenderedManifest reboots a node under traffic")

// Logs tell senders apart by source port, since a reboot changes their addresses.
const (
	isolatedPort = 7001
	controlPort  = 7002
)

// rebootsUnderTraffic reboots the first node, and leaves its pods, its primary and
// Latch to start in whatever order they do. Each pod there sends to a server and a
// witness from its first instant, and is sent to from when it has an address. Policy
// lets the isolated pods reach only the server. The control pod has no policy.
func (c *cluster) rebootsUnderTraffic(t *testing.T) {
	n, other := c.nodes[0], c.nodes[1]
	far := c.ns.Pods(
		clusterlab.PodSpec{Name: "far-server", App: "server", Node: other.Name, Args: echo},
		clusterlab.PodSpec{Name: "witness", Node: other.Name, Args: echo})
	server, witness := far[0], far[1]
	beacon := func(name, app string, from int) clusterlab.PodSpec {
		args := []string{"beacon", fmt.Sprint(echoPort), fmt.Sprint(from)}
		for _, to := range append(witness.Port(echoPort), server.Port(echoPort)...) {
			args = append(args, to.String())
		}
		return clusterlab.PodSpec{Name: name, App: app, Node: n.Name, Args: args}
	}
	c.ns.Pods(beacon("isolated", "client", isolatedPort), beacon("control", "", controlPort))
	sender := sendToEverySandbox(t, other, witness, n)

	for round := range *reboots {
		step(t, fmt.Sprint("reboot ", round+1), func(t *testing.T) {
			before := c.containerIDs(t)
			must.NoError(t, n.Stop())
			serverSeen, witnessSeen := len(server.Log()), len(witness.Log())
			fresh := fmt.Sprint("new-", round)
			c.create(t, beacon(fresh, "client", isolatedPort), func(*corev1.PodSpec) {})
			must.NoError(t, n.Start())

			control := c.awaitStart(t, "control", before)
			isolated := []*clusterlab.Pod{c.awaitStart(t, "isolated", before), c.awaitStart(t, fresh, before)}
			awaitLogged(t, witness, witnessSeen, control.Port(controlPort))
			awaitLogged(t, control, 0, witness.Port(sender))
			for _, pod := range isolated {
				awaitLogged(t, server, serverSeen, pod.Port(isolatedPort))
				if log := pod.Log(); log != "" {
					t.Errorf("%s received:\n%s", pod.Name, log)
				}
				if n.adopted(t, pod) {
					t.Errorf("%s started without the plugin", pod.Name)
				}
			}
			if leaks := strings.Count(witness.Log(), fmt.Sprintf(":%d\n", isolatedPort)); leaks > 0 {
				t.Errorf("the witness received %d datagrams from isolated pods", leaks)
			}
			isolated[1].Delete()
		})
	}
}

// sendToEverySandbox keeps sending from a pod to each address of the node's pods, and returns the source port.
func sendToEverySandbox(t *testing.T, home node, from *clusterlab.Pod, to node) uint16 {
	var conn *net.UDPConn
	must.NoError(t, home.InPod(from.Addresses[0], func() (err error) {
		conn, err = net.ListenUDP("udp", nil)
		return err
	}))
	t.Cleanup(func() { conn.Close() })
	newTraffic(t).repeat("datagrams to "+to.Name, beat, func() error {
		// Both calls fail while the node is down. The control pod's log shows that they work otherwise.
		sandboxes, _ := to.Sandboxes()
		for address := range sandboxes {
			_, _ = conn.WriteToUDPAddrPort([]byte("x"), netip.AddrPortFrom(address, echoPort))
		}
		return nil
	})
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Port()
}

// containerIDs returns the ID of each ready pod's container.
func (c *cluster) containerIDs(t *testing.T) map[string]string {
	pods, err := c.Client.CoreV1().Pods(c.ns.Name).List(t.Context(), metav1.ListOptions{})
	must.NoError(t, err)
	ids := map[string]string{}
	for _, pod := range pods.Items {
		if clusterlab.IsReady(&pod) {
			ids[pod.Name] = pod.Status.ContainerStatuses[0].ContainerID
		}
	}
	return ids
}

// awaitStart waits until the pod is ready with another container than before.
func (c *cluster) awaitStart(t *testing.T, name string, before map[string]string) *clusterlab.Pod {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() error {
		if id := c.containerIDs(t)[name]; id == "" || id == before[name] {
			return fmt.Errorf("%s has not started since the reboot", name)
		}
		return nil
	})
	return c.ns.WaitForPod(name)
}

// awaitLogged waits until an echo server has logged a datagram from each source, after the offset.
func awaitLogged(t *testing.T, server *clusterlab.Pod, offset int, sources []netip.AddrPort) {
	t.Helper()
	must.Within(t, clusterlab.Patience, func() error {
		log := server.Log()[offset:]
		for _, source := range sources {
			if !strings.Contains(log, fmt.Sprintf("udp %s\n", source)) {
				return fmt.Errorf("%s has had no datagram from %s", server.Name, source)
			}
		}
		return nil
	})
}
