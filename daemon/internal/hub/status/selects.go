package status

import (
	"strings"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
)

// DaemonSetName is the name of the daemons' DaemonSet, in the hub's own namespace.
const DaemonSetName = "latch"

// Selects reports whether a DaemonSet with this pod template puts a pod on the node.
func Selects(template *corev1.PodSpec, node *corev1.Node) bool {
	matches, _ := nodeaffinity.NewRequiredNodeAffinity(template.NodeSelector, template.Affinity).Match(node)
	_, repelled := scheduling.FindMatchingUntoleratedTaint(logr.Discard(), node.Spec.Taints, template.Tolerations, func(taint *corev1.Taint) bool {
		// The DaemonSet controller adds tolerations for a node's conditions.
		return taint.Effect != corev1.TaintEffectPreferNoSchedule && !strings.HasPrefix(taint.Key, "node.kubernetes.io/")
	}, false)
	return matches && !repelled
}
