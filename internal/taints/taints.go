// Package taints names the taints that keep pods off a node while Latch cannot
// enforce policy there. The chart and the hub set them, and the installer removes them.
package taints

import (
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// The keys. No one key is temporary to both autoscalers.
const (
	// Key is only ever set by users.
	Key = "latch/not-ready"
	// AutoscalerKey has the prefix that Cluster Autoscaler takes for temporary.
	AutoscalerKey = "startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready"
	// KarpenterKey has the prefix that Karpenter takes for temporary.
	KarpenterKey = "readiness.k8s.io/latch-not-ready"
)

// Keys lists them all.
var Keys = []string{Key, AutoscalerKey, KarpenterKey}

// The values say why Latch set a taint. A taint with any other value is a user's.
const (
	NewNode    = "new-node"
	DaemonAway = "daemon-away"
)

// Any reports whether a taint has one of the keys, whoever set it.
func Any(t corev1.Taint) bool { return slices.Contains(Keys, t.Key) }

// Automatic reports whether Latch set the taint itself.
func Automatic(t corev1.Taint) bool { return Any(t) && (t.Value == NewNode || t.Value == DaemonAway) }

// Patch returns a merge patch that takes the taints that match from a node, and adds others.
// It replaces the list, so it names the node's version, which protects taints added meanwhile.
func Patch(node *corev1.Node, remove func(corev1.Taint) bool, add ...corev1.Taint) []byte {
	list, _ := json.Marshal(append(slices.DeleteFunc(slices.Clone(node.Spec.Taints), remove), add...)) // taints always encode
	return fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"taints":%s}}`, node.ResourceVersion, list)
}
