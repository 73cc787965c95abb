package v1alpha1

import (
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// LatchNetworkPolicy is a NetworkPolicy whose peers may also be domains, Services and nodes.
type LatchNetworkPolicy struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec   LatchNetworkPolicySpec   `json:"spec"`
	Status LatchNetworkPolicyStatus `json:"status,omitzero"`
}

// LatchNetworkPolicySpec has the fields of a NetworkPolicy's spec, with the same meanings and defaults.
type LatchNetworkPolicySpec struct {
	PodSelector metav1.LabelSelector      `json:"podSelector"`
	Ingress     []IngressRule             `json:"ingress,omitempty"`
	Egress      []EgressRule              `json:"egress,omitempty"`
	PolicyTypes []networkingv1.PolicyType `json:"policyTypes,omitempty"`
}

// IngressRule allows connections from any of its peers to any of its ports. An empty list matches all.
type IngressRule struct {
	Ports []networkingv1.NetworkPolicyPort `json:"ports,omitempty"`
	From  []PolicyPeer                     `json:"from,omitempty"`
}

// EgressRule allows connections to any of its peers on any of its ports. An empty list matches all.
type EgressRule struct {
	Ports []networkingv1.NetworkPolicyPort `json:"ports,omitempty"`
	To    []PolicyPeer                     `json:"to,omitempty"`
}

// PolicyPeer is either a NetworkPolicy's peer, or exactly one of the other fields.
type PolicyPeer struct {
	networkingv1.NetworkPolicyPeer `json:",inline"`

	// NodeSelector selects nodes, and so the pods on their networks.
	NodeSelector *metav1.LabelSelector `json:"nodeSelector,omitempty"`
	// DomainNames, for egress only, stand for the addresses that the pod has resolved them to. A name may start with "*.".
	DomainNames []string `json:"domainNames,omitempty"`
	// Service, for egress only, stands for a Service's backends on their target ports.
	Service *ServiceReference `json:"service,omitempty"`
}

// ServiceReference names a Service.
type ServiceReference struct {
	// Namespace defaults to the policy's.
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
}

// LatchNetworkPolicyStatus is what Latch reports about a policy.
type LatchNetworkPolicyStatus struct {
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}
