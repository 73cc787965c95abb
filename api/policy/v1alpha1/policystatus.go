package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// KindPolicyStatus is the kind of a PolicyStatus.
const KindPolicyStatus = "PolicyStatus"

// The names that a PolicyStatus can have.
const (
	// NamespaceStatusName is that of the one for a namespace's own policies.
	NamespaceStatusName = "latch"
	// ClusterStatusName is that of the one for cluster-wide policies, which is in Latch's namespace.
	ClusterStatusName = "cluster"
)

// ConditionEnforced is the type of the condition on a policy whose kind has a status.
const ConditionEnforced = "Enforced"

// PolicyStatus says which of a namespace's policies are in force on every node. Only the hub writes it.
type PolicyStatus struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Status            PolicyList `json:"status"`
}

// PolicyList is the content of a PolicyStatus.
type PolicyList struct {
	// NamespaceVersion is the resource version of the Namespace, whose label can put its policies in audit mode.
	NamespaceVersion string `json:"namespaceVersion,omitempty"`
	// Total counts the policies that exist, and Enforced those of them that are in that state.
	Total    int64 `json:"total"`
	Enforced int64 `json:"enforced"`
	// Policies has these and the recently deleted ones, by kind and name.
	Policies []PolicyEntry `json:"policies,omitempty"`
	// ClusterPolicies has the tier and direction, such as "Admin egress", of each enforced cluster-wide policy that can select pods here.
	ClusterPolicies []string `json:"clusterPolicies,omitempty"`
	// Omitted counts those for which there was no room. They are the ones that changed longest ago.
	Omitted int64 `json:"omitted,omitempty"`
}

// PolicyState says how far one version of a policy, or its deletion, is in force.
type PolicyState string

// The states of a policy.
const (
	// PolicyEnforced means that every node has it in the kernel, as written.
	PolicyEnforced PolicyState = "Enforced"
	// PolicyPending means that some node is not known to have it.
	PolicyPending PolicyState = "Pending"
	// PolicyDegraded means that some node does not enforce it as written.
	PolicyDegraded PolicyState = "Degraded"
)

// PolicyEntry is the state of one policy.
type PolicyEntry struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
	// UID, Generation and ResourceVersion say which version the state is of. A deletion has only the last.
	UID             types.UID `json:"uid,omitempty"`
	Generation      int64     `json:"generation,omitempty"`
	ResourceVersion string    `json:"resourceVersion"`
	// Deleted is when the hub saw the policy's deletion.
	Deleted *metav1.Time `json:"deleted,omitempty"`
	// Audit is set if its label, or its Namespace's, puts it in audit mode.
	Audit bool        `json:"audit,omitempty"`
	State PolicyState `json:"state"`
	// NodeCount counts the nodes that keep it from being Enforced. Nodes has the first few.
	NodeCount int64       `json:"nodeCount,omitempty"`
	Nodes     []NodeCause `json:"nodes,omitempty"`
}

// NodeCause says why a policy is not enforced on one node.
type NodeCause struct {
	Name string `json:"name"`
	// Reason is one word in CamelCase, for programs. Message is for people.
	Reason  string `json:"reason"`
	Message string `json:"message"`
}
