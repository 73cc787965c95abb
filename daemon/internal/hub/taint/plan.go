package taint

import (
	"cmp"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/latch-policy/latch/daemon/internal/hub/fleet"
	"github.com/latch-policy/latch/internal/taints"
)

// newFor is how long a node counts as new. That covers one which joined while no replica led.
const newFor = 10 * time.Minute

// A change sets Latch's own taint on a node, or removes it if value is empty.
type change struct {
	node       *corev1.Node
	value, why string
}

// A plan is what one look at the cluster calls for.
type plan struct {
	changes []change
	// tainted counts the nodes that have Latch's own taint, by its value.
	tainted map[string]int
	// withheld counts the nodes that would be tainted but for the limit.
	withheld int
}

// A history is what this leader has seen of a node.
type history struct {
	// since is when the node last had a ready daemon, a taint, or another reason to be left alone.
	// So whoever removes the taint is not overruled before a whole period has passed again.
	since time.Time
	// joined is set once the node has had a taint or a daemon, and so needs none for being new.
	joined bool
}

// planner decides. A new leader has a new one, and so starts every node's period again.
type planner struct {
	Config
	histories map[types.UID]history
}

// plan takes the DaemonSet, which may be nil, and its pods.
func (p *planner) plan(now time.Time, set *appsv1.DaemonSet, pods []*corev1.Pod, nodes []*corev1.Node) plan {
	selects := func(*corev1.Node) bool { return false }
	if set != nil {
		selects = fleet.Selector(set.Spec.Template.Spec)
	}
	daemons, histories := daemonsByNode(pods), make(map[types.UID]history, len(nodes))
	result := plan{tainted: map[string]int{}}
	var kept, overdue []*corev1.Node
	for _, node := range nodes {
		own, daemon := automaticValue(node), daemons[node.Name]
		result.tainted[own]++
		if !selects(node) {
			if own != "" {
				result.changes = append(result.changes, change{node, "", "Latch is not meant to run on this node"})
			}
			continue
		}
		h := p.histories[node.UID]
		h.since = cmp.Or(h.since, now)
		isNew := !h.joined && now.Sub(node.CreationTimestamp.Time) < newFor && !node.CreationTimestamp.Before(&set.CreationTimestamp)
		switch {
		case own == taints.DaemonAway && daemon.ready:
			// As a rule the installer is first, but an older one does not know the key.
			h = history{now, true}
			result.changes = append(result.changes, change{node, "", "Latch is ready again"})
		case own == taints.DaemonAway:
			h, kept = history{now, true}, append(kept, node)
		case slices.ContainsFunc(node.Spec.Taints, taints.Any):
			h = history{now, true}
		// A ready pod can be left from an earlier node of the same name.
		case isNew && daemon.readySince.Before(node.CreationTimestamp.Time):
			result.changes = append(result.changes, change{node, taints.NewNode, "Latch is not ready on this new node yet"})
		// A node that is not ready takes no pods anyway, and must not use up the limit.
		case daemon.ready || daemon.refused || !fleet.IsReady(node):
			h = history{now, h.joined || daemon.ready}
		case now.Sub(h.since) >= p.After:
			overdue = append(overdue, node)
		}
		histories[node.UID] = h
	}
	p.histories = histories

	// The order is the same at each look, so a watch that lags cannot make the hub pass the limit.
	longestFirst := func(a, b *corev1.Node) int {
		return cmp.Or(histories[a.UID].since.Compare(histories[b.UID].since), cmp.Compare(a.Name, b.Name))
	}
	slices.SortFunc(kept, longestFirst)
	slices.SortFunc(overdue, longestFirst)
	limit := p.limit(len(histories))
	for _, node := range kept[min(limit, len(kept)):] {
		result.changes = append(result.changes, change{node, "", "Latch is not ready, but too many nodes have the taint"})
	}
	room := min(max(limit-len(kept), 0), len(overdue))
	for _, node := range overdue[:room] {
		result.changes = append(result.changes, change{node, taints.DaemonAway, "Latch has not been ready on this node for " + p.After.String()})
	}
	result.withheld = len(overdue) - room
	return result
}

// tainted notes a taint that was set, in case the installer removes it before the next look.
func (p *planner) tainted(node *corev1.Node) {
	h := p.histories[node.UID]
	h.joined = true
	p.histories[node.UID] = h
}

// limit is the share of the selected nodes, but at least one node and never all of them.
func (p *planner) limit(selected int) int {
	if p.MaxPercent == 0 || selected == 0 {
		return 0
	}
	return min(max(selected*p.MaxPercent/100, 1), selected-1)
}

func automaticValue(node *corev1.Node) string {
	if i := slices.IndexFunc(node.Spec.Taints, taints.Automatic); i >= 0 {
		return node.Spec.Taints[i].Value
	}
	return ""
}

// A daemon is what the kubelet says of Latch's pod. A connection to the hub would be
// the wrong sign, since a daemon without one serves pods all the same.
type daemon struct {
	ready      bool
	readySince time.Time
	// refused means that the preflight found a blocker. Latch was then never installed, and pods start as they always did.
	refused bool
}

func daemonsByNode(pods []*corev1.Pod) map[string]daemon {
	daemons := make(map[string]daemon, len(pods))
	for _, pod := range pods {
		d := daemons[pod.Spec.NodeName]
		for _, c := range pod.Status.Conditions {
			if c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue {
				d.ready, d.readySince = true, c.LastTransitionTime.Time
			}
		}
		for _, c := range pod.Status.InitContainerStatuses {
			if last := cmp.Or(c.State.Terminated, c.LastTerminationState.Terminated); c.Name == "preflight" && last != nil {
				d.refused = last.ExitCode == 1
			}
		}
		daemons[pod.Spec.NodeName] = d
	}
	return daemons
}

// taintFor returns a taint that the node's autoscaler takes for temporary.
func taintFor(node *corev1.Node, value string) corev1.Taint {
	t := corev1.Taint{Key: taints.AutoscalerKey, Value: value, Effect: corev1.TaintEffectNoSchedule}
	_, pooled := node.Labels["karpenter.sh/nodepool"]
	if pooled || slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == "karpenter.sh/unregistered" }) {
		t.Key = taints.KarpenterKey
	}
	return t
}
