package fleet

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"
)

// The chart's admission policy makes the same choices as this file, in CEL.

// temporaryPrefixes begin the taints that a node loses as it starts. They delay
// Latch's pod at most, so they do not take a node out of the DaemonSet.
var temporaryPrefixes = []string{
	"node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "karpenter.sh/unregistered",
	"startup-taint.cluster-autoscaler.kubernetes.io/", "readiness.k8s.io/",
}

// Selector returns whether a DaemonSet with these pods is to run on a node.
func Selector(pod corev1.PodSpec) func(*corev1.Node) bool {
	affinity := nodeaffinity.NewRequiredNodeAffinity(pod.NodeSelector, pod.Affinity)
	repels := func(t corev1.Taint) bool {
		return t.Effect != corev1.TaintEffectPreferNoSchedule &&
			!slices.ContainsFunc(temporaryPrefixes, func(prefix string) bool { return strings.HasPrefix(t.Key, prefix) }) &&
			!slices.ContainsFunc(pod.Tolerations, func(o corev1.Toleration) bool { return o.ToleratesTaint(klog.Background(), &t, true) })
	}
	return func(node *corev1.Node) bool {
		matches, _ := affinity.Match(node) // a term that does not parse matches nothing
		return matches && !isVirtual(node) && !slices.ContainsFunc(node.Spec.Taints, repels)
	}
}

// isVirtual reports whether a node runs no DaemonSet, whatever that selects.
func isVirtual(node *corev1.Node) bool {
	return node.Labels["eks.amazonaws.com/compute-type"] == "fargate" || node.Labels["type"] == "virtual-kubelet"
}
