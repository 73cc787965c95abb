package analyze

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// target is what a rule can name: pods by their labels, or addresses.
// Workloads that have the same selector share one.
type target struct {
	namespace string
	selector  *metav1.LabelSelector
	// workloads are in order of name.
	workloads []model.Key
	// resolver marks the pods that serve DNS.
	resolver bool
	// wholeNamespace marks all pods of a namespace, in place of some whose labels are unknown.
	wholeNamespace bool
	// peer is set for a network, a domain name, a Service or a selected node.
	peer *v1alpha1.PolicyPeer

	addrs []netip.Addr
	// onNode marks a node's address.
	onNode bool

	// about describes a target that has no workloads.
	about string
	// needs is indexed by direction, then peer.
	needs [2]map[*target]*need
}

// need is what a target must be allowed with one peer.
type need struct {
	// spans are in no order and may overlap, since merging each would take quadratic time.
	spans []span
	seen  evidence
}

func (n *need) ports() Ports { return Ports(n.spans).union(nil) }

func (t *target) allow(dir model.Direction, peer *target, ports Ports, seen evidence) {
	if t.needs[dir] == nil {
		t.needs[dir] = map[*target]*need{}
	}
	n := t.needs[dir][peer]
	if n == nil {
		n = &need{}
		t.needs[dir][peer] = n
	}
	n.spans = append(n.spans, ports...)
	n.seen.add(seen)
}

// active reports whether any of t's connections was recorded.
func (t *target) active() bool {
	for _, needs := range t.needs {
		for _, n := range needs {
			if n.seen.count > 0 {
				return true
			}
		}
	}
	return false
}

func (t *target) String() string {
	var names []string
	for _, key := range t.workloads {
		names = append(names, key.String())
	}
	return cmp.Or(strings.Join(names, " and "), t.about)
}

func (t *target) policy(name string) SuggestedPolicy {
	var p SuggestedPolicy
	spec := v1alpha1.LatchNetworkPolicySpec{
		PodSelector: *t.selector,
		PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress},
	}
	spec.Egress, p.EgressEvidence = t.rules(model.Egress)
	ingress, evidence := t.rules(model.Ingress)
	for _, rule := range ingress {
		spec.Ingress = append(spec.Ingress, v1alpha1.IngressRule{From: rule.To, Ports: rule.Ports})
	}
	p.LatchNetworkPolicy, p.IngressEvidence = explain.NewPolicy(t.namespace, name, spec), evidence
	return p
}

// peers returns pods before addresses, each in order.
func (t *target) peers(dir model.Direction) []*target {
	return slices.SortedFunc(maps.Keys(t.needs[dir]), func(a, b *target) int {
		if a.selector == nil || b.selector == nil {
			rank := map[bool]int{true: 1}
			return cmp.Or(rank[a.selector == nil]-rank[b.selector == nil], slices.CompareFunc(a.addrs, b.addrs, netip.Addr.Compare), cmp.Compare(a.about, b.about))
		}
		return cmp.Or(cmp.Compare(a.namespace, b.namespace), cmp.Compare(a.selector.String(), b.selector.String()))
	})
}

// rules has one rule for each set of ports, with all the peers that need just
// those. Each rule's evidence has a line for each peer.
func (t *target) rules(dir model.Direction) (rules []v1alpha1.EgressRule, evidence [][]string) {
	byPorts := map[string]int{}
	for _, peer := range t.peers(dir) {
		n := t.needs[dir][peer]
		ports := n.ports()
		key := fmt.Sprint([]span(ports))
		i, known := byPorts[key]
		if !known {
			i, byPorts[key] = len(rules), len(rules)
			rules, evidence = append(rules, v1alpha1.EgressRule{Ports: policyPorts(ports)}), append(evidence, nil)
		}
		rules[i].To = append(rules[i].To, peer.seenFrom(t.namespace)...)
		evidence[i] = append(evidence[i], fmt.Sprintf("%s: %s", peer, n.seen))
	}
	return rules, evidence
}

func (t *target) seenFrom(namespace string) (peers []v1alpha1.PolicyPeer) {
	switch {
	case t.peer != nil:
		return []v1alpha1.PolicyPeer{*t.peer}
	case t.selector == nil:
		for _, addr := range t.addrs {
			peers = append(peers, v1alpha1.PolicyPeer{NetworkPolicyPeer: blockPeer(netip.PrefixFrom(addr, addr.BitLen()))})
		}
		return peers
	case t.namespace == "":
		return []v1alpha1.PolicyPeer{{NetworkPolicyPeer: networkingv1.NetworkPolicyPeer{NamespaceSelector: &metav1.LabelSelector{}}}}
	}
	return []v1alpha1.PolicyPeer{{NetworkPolicyPeer: explain.PodsPeer(namespace, t.namespace, t.selector)}}
}

func blockPeer(network netip.Prefix) networkingv1.NetworkPolicyPeer {
	return networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{CIDR: network.String()}}
}

// policyPorts writes three or more consecutive ports as a range.
func policyPorts(ports Ports) []networkingv1.NetworkPolicyPort {
	var list []networkingv1.NetworkPolicyPort
	for _, s := range ports {
		for point := s.start; point < s.end; point++ {
			protocol, port := portAt(point)
			entry := networkingv1.NetworkPolicyPort{Protocol: new(corev1.Protocol(protocol.String())), Port: new(intstr.FromInt32(int32(port)))}
			// A span can run on into the next protocol.
			if more := min(s.end-1-point, lastPort-int(port)); more >= 2 {
				entry.EndPort = new(int32(port) + int32(more))
				point += more
			}
			list = append(list, entry)
		}
	}
	return list
}
