package model

import (
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// Direction is the side of a connection that a pod is on.
type Direction uint8

// The directions index Policy.Sides.
const (
	Ingress Direction = iota
	Egress
)

// Tier is a policy's place in the order of evaluation.
type Tier uint8

// The tiers, first to last.
const (
	TierAdmin Tier = iota
	TierNetworkPolicy
	TierBaseline
)

// Action is what a rule does with the connections that it matches.
type Action uint8

// Pass skips the rest of the rule's tier. A NetworkPolicy can only Accept.
const (
	Deny Action = iota
	Accept
	Pass
)

// Policy is a policy of any kind. One of the Admin or Baseline tier has no namespace.
type Policy struct {
	// Kind is one of PolicyKinds.
	Kind string
	Key
	UID string
	// Generation counts the changes to its spec. A manifest has none.
	Generation int64
	Tier       Tier
	Priority   int32
	// Audit reflects the policy's own label. State.Audited has the whole answer.
	Audit bool
	// ModeProblem is what ModeProblem says of its labels.
	ModeProblem string
	// Fault says what of it was not understood, and so fails closed.
	Fault   string
	Subject PodSelector
	Sides   [2]Side
}

// Services returns the Services that the policy names, each once.
func (p *Policy) Services() []Key {
	var keys []Key
	for _, rule := range p.Sides[Egress].Rules {
		for _, peer := range rule.Peers {
			if peer.Service != nil {
				keys = append(keys, *peer.Service)
			}
		}
	}
	slices.SortFunc(keys, Key.Compare)
	return slices.Compact(keys)
}

// Side is what a policy says about one direction.
type Side struct {
	// Isolates denies whatever no NetworkPolicy accepts.
	Isolates bool
	Rules    []Rule
}

// Rule matches a connection if one of its peers and one of its ports do.
type Rule struct {
	// Name is optional. Without one, a rule goes by its index.
	Name   string
	Action Action
	// AnyPeer and AnyPort stand for lists that were left empty. They are
	// explicit so that a list of which nothing was understood matches nothing.
	AnyPeer, AnyPort bool
	Peers            []Peer
	Ports            []Port
	// Derived is set on the results of BackendRules. Only they can have Within, which narrows Ports.
	Derived bool
	Within  []Port
}

var (
	// linkLocal has addresses that any neighbour may use, so they identify no pod.
	linkLocal = prefixes("fe80::/10")
	// anyNode adds the broadcast address, and the multicast groups that every node joins.
	anyNode = prefixes("fe80::/10", "255.255.255.255/32", "224.0.0.1/32", "ff02::1/128", "ff02::2/128", "ff05::2/128", "ff02::1:ff00:0/104")
)

func prefixes(texts ...string) (nets []netip.Prefix) {
	for _, text := range texts {
		nets = append(nets, netip.MustParsePrefix(text))
	}
	return nets
}

// AlsoDenies returns the networks that a Deny rule matches because they would be a way round it.
func (r *Rule) AlsoDenies() []netip.Prefix {
	switch {
	case r.Action != Deny:
	case slices.ContainsFunc(r.Peers, func(p Peer) bool { return p.Nodes != nil }):
		return anyNode
	case slices.ContainsFunc(r.Peers, func(p Peer) bool { return p.Pods != nil }):
		return linkLocal
	}
	return nil
}

// Peer is the other end of a connection. Exactly one field is set.
type Peer struct {
	Pods  *PodSelector
	Block *Block
	Nodes labels.Selector
	// Domain is in lower case, without a final dot, and may start with "*.".
	Domain string
	// Service stands for a Service's backends, on their target ports only.
	Service *Key
}

// PodSelector selects pods, never those on the host's network.
type PodSelector struct {
	// Namespace is the one namespace to look in. If empty, Namespaces decides.
	Namespace  string
	Namespaces labels.Selector
	Pods       labels.Selector
}

// IsEveryPod reports whether p selects all pods of all namespaces.
func (p Peer) IsEveryPod() bool {
	return p.Pods != nil && p.Pods.Namespace == "" && p.Pods.Namespaces.Empty() && p.Pods.Pods.Empty()
}

// Matches reports whether s selects a pod that lives in ns.
func (s *PodSelector) Matches(ns *Namespace, pod *Pod) bool {
	return s.Covers(ns) && s.Pods.Matches(&pod.Labels) // a copy would be allocated
}

// Covers reports whether s looks in ns.
func (s *PodSelector) Covers(ns *Namespace) bool {
	if s.Namespace != "" {
		return s.Namespace == ns.Name
	}
	return s.Namespaces.Matches(&ns.Labels)
}

// Block is a network with holes. Its prefixes are masked, and IPv4 is never mapped.
type Block struct {
	Net    netip.Prefix
	Except []netip.Prefix
}

// Port is a range of destination ports, or a name that the destination pod resolves.
type Port struct {
	// Protocol is zero only beside a Name, and then the pod's port decides it.
	Protocol Protocol
	// First and Last are inclusive. A whole protocol is 0 to 65535.
	First, Last uint16
	Name        string
}
