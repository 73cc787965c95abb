package policy

import (
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Unread says what is not known of a query's other end.
type Unread struct {
	// Pod is set for a pod of which only the namespace is known, and Node for a node whose labels are not.
	Pod, Node bool
	// Owner is set for an address that may be some pod's or node's.
	Owner bool
	// Port is set if only a Service's port is known, and not its target.
	Port bool
}

// UnreadOf returns what a state lacks of one end.
func UnreadOf(s *model.State, p model.Party) Unread {
	if s.Sight == nil {
		return Unread{}
	}
	return Unread{
		Pod:   p.Pod != nil && !s.Sight.Sees(p.Pod.Namespace),
		Node:  p.Node != nil && !s.Sight.Nodes,
		Owner: p.Pod == nil && p.Node == nil && mayBeInCluster(s, p.Addr),
	}
}

var sharedSpace = netip.MustParsePrefix("100.64.0.0/10")

func mayBeInCluster(s *model.State, addr netip.Addr) bool {
	if addr.IsPrivate() || sharedSpace.Contains(addr) {
		return true
	}
	for own := range s.Addrs() {
		if near := netip.PrefixFrom(own, own.BitLen()*3/8); near.Contains(addr) {
			return true
		}
	}
	return false
}

// Doubt says why it is not known whether a rule matches q. It is empty if the evaluator's answer holds.
func Doubt(s *model.State, q Query, dir model.Direction, rule *model.Rule, unread Unread) string {
	var portDoubt, peerDoubt string
	switch named := slices.ContainsFunc(rule.Ports, func(p model.Port) bool { return p.Name != "" }); {
	case rule.AnyPort || !HasPorts(q.Protocol):
	case unread.Port:
		portDoubt = "the Service's target port"
	case named && dir == model.Egress && (unread.Pod || unread.Owner) && !PortsMatch(q, rule):
		portDoubt = "the peer's named ports"
	}
	if portDoubt == "" && !PortsMatch(q, rule) {
		return ""
	}
	if rule.AnyPeer {
		return portDoubt
	}
	_, peer := q.Ends(dir)
	for _, p := range rule.Peers {
		matches := peerMatches(s, q, dir, rule, p)
		if doubt := doubtOf(s, peer, p, matches, unread); doubt != "" {
			peerDoubt = doubt
		} else if matches {
			return portDoubt
		}
	}
	return peerDoubt
}

func doubtOf(s *model.State, peer model.Party, p model.Peer, matches bool, unread Unread) string {
	switch {
	case p.Service != nil && !s.Sight.Sees(p.Service.Namespace):
		if !matches && (peer.Pod == nil || peer.Pod.Namespace == p.Service.Namespace) {
			return fmt.Sprintf("the backends of Service %s", p.Service)
		}
	case unread.Owner && (p.Nodes != nil || p.Pods != nil && p.Pods.Namespace == ""):
		return "which pod or node has " + peer.Addr.String()
	case unread.Node && p.Nodes != nil && !p.Nodes.Empty():
		return "the labels of node " + peer.Node.Name
	case (unread.Pod || unread.Node) && p.Block != nil && !matches && !peer.Addr.IsValid():
		return "the peer's address"
	case unread.Pod && p.Pods != nil && p.Pods.Namespace == "":
		return selectorDoubt(s.Namespace(peer.Pod.Namespace), p.Pods)
	}
	return ""
}

// selectorDoubt is for a namespace of which only the name is known.
func selectorDoubt(ns *model.Namespace, selector *model.PodSelector) (doubt string) {
	if !selector.Pods.Empty() {
		doubt = "the labels of pods in " + ns.Name
	}
	requirements, _ := selector.Namespaces.Requirements()
	for _, r := range requirements {
		if r.Key() != corev1.LabelMetadataName {
			doubt = "the labels of namespace " + ns.Name
		} else if !r.Matches(&ns.Labels) {
			return ""
		}
	}
	return doubt
}
