//go:build e2e

package lifecycle

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

var mtuSetting = regexp.MustCompile(`("mtu": "?)\d+`)

// withSmallerMTU returns a conflist with which new veths have an MTU of 1400.
func withSmallerMTU(conflist string) string {
	if mtuSetting.MatchString(conflist) {
		return mtuSetting.ReplaceAllString(conflist, "${1}1400")
	}
	return strings.Replace(conflist, `"ipam"`, `"mtu": 1400, "ipam"`, 1)
}

// rebootWithoutLatch restarts the first node, whose primary then writes a clean
// conflist, and holds Latch off it until pods have been refused.
func (c *cluster) rebootWithoutLatch(t *testing.T) {
	n := c.nodes[0]
	c.ns.Pods(clusterlab.PodSpec{Name: "client", Node: n.Name}, clusterlab.PodSpec{Name: "untrusted", Node: n.Name},
		clusterlab.PodSpec{Name: "server", Node: n.Name, Args: echo})
	c.kubectl(t, "label", "node", n.Name, "held=1")
	c.kubectl(t, "wait", "--for=delete", "pod", "--selector=app.kubernetes.io/name=latch",
		"--field-selector=spec.nodeName="+n.Name, "--timeout", clusterlab.Patience.String())
	must.NoError(t, n.Reboot())
	var clean string
	must.Within(t, clusterlab.Patience, func() error {
		clean = n.conflist(t)
		if strings.Contains(clean, "latch") {
			return fmt.Errorf("the primary has not rewritten its conflist: %s", clean)
		}
		return nil
	})
	expectRefused := func(name, reason string) {
		c.create(t, clusterlab.PodSpec{Name: name, Node: n.Name}, func(*corev1.PodSpec) {})
		must.Within(t, clusterlab.Patience, func() error {
			events := c.kubectl(t, "get", "events", "--namespace", c.ns.Name, "--field-selector", "involvedObject.name="+name)
			if strings.Contains(events, "Started") {
				t.Fatalf("%s started without Latch: %s", name, events)
			}
			if !strings.Contains(events, reason) {
				return fmt.Errorf("%s is not refused with %q: %s", name, reason, events)
			}
			return nil
		})
		if id, err := n.container("main"); err == nil {
			t.Fatalf("container %s runs without Latch", id)
		}
	}
	const early, late = "early", "changed"
	expectRefused(early, "cannot reach latchd")
	file := n.path(t, clusterlab.ConflistPath)
	must.NoError(t, os.WriteFile(file, []byte(withSmallerMTU(clean)), 0o644))
	expectRefused(late, "is out of date")

	c.kubectl(t, "label", "node", n.Name, "held-")
	c.awaitRollout(t)
	n.awaitStatus(t, "ready", (*adminv1.StatusResponse).GetReady)
	pods := map[string]*clusterlab.Pod{}
	for _, name := range []string{early, late, "client", "untrusted", "server"} {
		// Until its kubelet reports, a pod has the address from before the reboot.
		must.Within(t, clusterlab.Patience, func() error {
			pods[name] = c.ns.WaitForPod(name)
			return n.InPod(pods[name].Addresses[0], func() error { return nil })
		})
		if n.adopted(t, pods[name]) {
			t.Errorf("%s started without the plugin", name)
		}
	}
	awaitEnforced(t, pods["server"], pods["client"], pods["untrusted"])
	for veth := range strings.Lines(n.run(t, "ip", "-o", "link", "show", "type", "veth")) {
		if !strings.Contains(veth, ": eth") && !strings.Contains(veth, "mtu 1400") {
			t.Errorf("a pod has the primary's outdated settings: %s", veth)
		}
	}

	c.kubectl(t, "delete", "pods", "--namespace", c.ns.Name, early, late, "client", "untrusted", "server", "--timeout", clusterlab.Patience.String())
	must.NoError(t, os.WriteFile(file, []byte(clean), 0o644))
	must.Within(t, clusterlab.Patience, func() error {
		if now := n.conflist(t); !strings.Contains(now, "latch") {
			return fmt.Errorf("the conflist is %s", now)
		}
		return nil
	})
}
