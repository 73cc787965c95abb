//go:build e2e

package apiserver

import (
	"fmt"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func awaitCondition(t *testing.T, p pod, status corev1.ConditionStatus, reason, words string) {
	t.Helper()
	must.Eventually(t, func() error {
		if c := conditionOf(p.stored(), api.PodCondition); c == nil || c.Status != status || c.Reason != reason || !strings.Contains(c.Message, words) {
			return fmt.Errorf("the condition of %s is %+v, want %s, %s and %q", p.Name, c, status, reason, words)
		}
		return nil
	})
}

func awaitEvent(t *testing.T, namespace, selector, words string) {
	t.Helper()
	events := admin.Resource(corev1.SchemeGroupVersion.WithResource("events")).Namespace(namespace)
	must.Eventually(t, func() error {
		list, err := events.List(t.Context(), metav1.ListOptions{FieldSelector: selector})
		if err == nil && (len(list.Items) != 1 || !strings.Contains(fmt.Sprint(list.Items[0].Object["message"]), words)) {
			return fmt.Errorf("the Events with %s are %v, want one with %q", selector, list.Items, words)
		}
		return err
	})
}

func TestAPodsConditionAndEventsFollowItsState(t *testing.T) {
	l := lab.New(t)
	node, shop := newNode(t, l), newNamespace(t)
	node.Start("--check-interval=200ms")
	web, waiting := startPod(t, node, shop, "web"), newPod(t, node, shop, "waiting")
	waiting.create()
	awaitCondition(t, web, corev1.ConditionTrue, "PolicyInForce", web.Addrs[0].String())

	must.NoError(t, lab.Veth(l.Router, "bypass0", web.Pod, "net1"))
	awaitCondition(t, web, corev1.ConditionFalse, "Unenforced", "interface net1")
	awaitEvent(t, shop, "involvedObject.name=web,type=Warning,reason=Unenforced", "interface net1")
	must.NoError(t, web.Link("net1", netlink.LinkDel))
	awaitCondition(t, web, corev1.ConditionTrue, "PolicyInForce", web.Addrs[0].String())
	awaitEvent(t, shop, "involvedObject.name=web,type=Normal,reason=Enforced", "again")

	// As after a reboot, the condition outlasts the sandbox.
	node.Stop()
	must.NoError(t, web.Link("eth0", netlink.LinkDel))
	node.Start("--check-interval=200ms")
	awaitCondition(t, web, corev1.ConditionFalse, "Pending", "NoSandbox")
	awaitCondition(t, waiting, corev1.ConditionFalse, "Pending", "NoSandbox")
	must.NoError(t, waiting.Add())
	awaitCondition(t, waiting, corev1.ConditionTrue, "PolicyInForce", waiting.Addrs[0].String())

	labelNamespace(t, shop, "latch-mode: audti")
	awaitEvent(t, shop, "involvedObject.kind=Namespace,reason=InvalidMode", `"audti"`)
}
