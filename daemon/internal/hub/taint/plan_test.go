package taint

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/latch-policy/latch/internal/taints"
)

const after = 2 * time.Minute

// world is a cluster whose nodes and DaemonSet are an hour old, and whose daemons are ready.
type world struct {
	t       *testing.T
	now     time.Time
	planner *planner
	set     *appsv1.DaemonSet
	nodes   []*corev1.Node
	pods    []*corev1.Pod
	// lagging keeps changes from showing in the nodes.
	lagging bool
}

func newWorld(t *testing.T, nodes int) *world {
	w := &world{t: t, now: time.Unix(1e9, 0), set: &appsv1.DaemonSet{}}
	w.set.CreationTimestamp = metav1.NewTime(w.now)
	w.set.Spec.Template.Spec.NodeSelector = map[string]string{corev1.LabelOSStable: "linux"}
	for range nodes {
		w.setReady(w.join(), true)
	}
	w.now = w.now.Add(time.Hour)
	w.elect()
	return w
}

func (w *world) elect() { w.planner = &planner{Config: Config{After: after, MaxPercent: 10}} }

func (w *world) join() int {
	name := fmt.Sprintf("n%02d", len(w.nodes))
	w.nodes = append(w.nodes, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), CreationTimestamp: metav1.NewTime(w.now), Labels: map[string]string{corev1.LabelOSStable: "linux"}},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	})
	w.pods = append(w.pods, &corev1.Pod{Spec: corev1.PodSpec{NodeName: name}})
	return len(w.nodes) - 1
}

func (w *world) setReady(node int, ready bool) {
	w.pods[node].Status.Conditions = nil
	if ready {
		w.pods[node].Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(w.now)}}
	}
}

// expect lets time pass, and wants these changes, each as NODE=VALUE. It carries them out.
func (w *world) expect(pass time.Duration, want string) plan {
	w.t.Helper()
	w.now = w.now.Add(pass)
	p := w.planner.plan(w.now, w.set, w.pods, w.nodes)
	var got []string
	for _, c := range p.changes {
		got = append(got, c.node.Name+"="+c.value)
		if w.lagging {
			continue
		}
		c.node.Spec.Taints = slices.DeleteFunc(c.node.Spec.Taints, taints.Automatic)
		if c.value != "" {
			c.node.Spec.Taints = append(c.node.Spec.Taints, taintFor(c.node, c.value))
			w.planner.tainted(c.node)
		}
	}
	if strings.Join(got, " ") != want {
		w.t.Fatalf("changes = %q, want %q", got, want)
	}
	return p
}

func TestAnUpgradeOrANewLeaderTaintsNothing(t *testing.T) {
	w := newWorld(t, 3)
	w.setReady(0, false)
	w.expect(0, "")
	w.expect(after-time.Second, "")
	w.elect()
	w.expect(time.Hour, "")
	w.setReady(0, true)
	w.expect(after, "")
}

func TestWhoeverRemovesTheTaintIsNotOverruledAtOnce(t *testing.T) {
	w := newWorld(t, 3)
	w.setReady(1, false)
	w.expect(0, "")
	w.expect(after, "n01=daemon-away")
	w.expect(time.Hour, "")
	w.nodes[1].Spec.Taints = nil
	w.expect(after-time.Second, "")
	w.expect(time.Second, "n01=daemon-away")
	w.setReady(1, true)
	w.expect(0, "n01=")
}

func TestNoMoreThanTheShareIsTainted(t *testing.T) {
	w := newWorld(t, 29)
	w.expect(0, "")
	for i := range w.nodes {
		w.setReady(i, i == 0)
	}
	// Neither of these takes a place.
	w.nodes[1].Status.Conditions = nil
	w.pods[2].Status.InitContainerStatuses = []corev1.ContainerStatus{{
		Name: "preflight", LastTerminationState: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 1}},
	}}
	w.lagging = true
	w.expect(after, "n03=daemon-away n04=daemon-away")
	w.lagging = false
	w.expect(time.Second, "n03=daemon-away n04=daemon-away")
	if p := w.expect(time.Hour, ""); p.withheld != 24 || p.tainted[taints.DaemonAway] != 2 {
		t.Errorf("%d are withheld, and %v tainted", p.withheld, p.tainted)
	}
	w.elect()
	w.expect(0, "")
	w.setReady(3, true)
	w.expect(after, "n03= n05=daemon-away")
	w.nodes = w.nodes[:10]
	w.expect(0, "n05=")
	w.planner.MaxPercent = 0
	w.expect(0, "n04=")
}

func TestSomeNodeAlwaysTakesPods(t *testing.T) {
	for nodes, want := range []string{"", "", "n00=daemon-away"} {
		w := newWorld(t, nodes)
		w.planner.MaxPercent, w.pods = 100, nil
		w.expect(0, "")
		w.expect(after, want)
	}
}

func TestANewNodeIsTaintedOnce(t *testing.T) {
	w := newWorld(t, 1)
	node := w.join()
	w.expect(0, "n01=new-node")
	w.nodes[node].Spec.Taints = nil // by the installer, before the kubelet says that the pod is ready
	w.expect(time.Second, "")
	w.setReady(node, true)
	w.elect()
	w.expect(time.Second, "")

	// The node is replaced, and the last one's pod has yet to be collected.
	w.now = w.now.Add(time.Minute)
	w.nodes[node].UID, w.nodes[node].CreationTimestamp = "another", metav1.NewTime(w.now)
	w.expect(0, "n01=new-node")
	w.expect(time.Second, "")
}

func TestAFirstInstallTaintsNoNodeAsNew(t *testing.T) {
	w := newWorld(t, 0)
	w.join()
	w.set.CreationTimestamp = metav1.NewTime(w.now.Add(time.Second))
	w.expect(2*time.Second, "")
}

func TestANodeThatLeavesTheDaemonSetLosesOnlyLatchsOwnTaint(t *testing.T) {
	w := newWorld(t, 0)
	own, users, orphan := w.join(), w.join(), w.join()
	w.nodes[users].Spec.Taints = []corev1.Taint{{Key: taints.AutoscalerKey, Effect: corev1.TaintEffectNoSchedule}}
	w.expect(0, "n00=new-node n02=new-node")
	w.nodes[own].Labels, w.nodes[users].Labels = nil, nil
	w.expect(0, "n00=")
	w.set = nil
	w.expect(0, w.nodes[orphan].Name+"=")
}
