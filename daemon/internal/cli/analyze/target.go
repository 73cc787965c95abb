package analyze

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// target is what a rule can name: pods by their labels, or an address.
// Workloads that have the same selector share one.
type target struct {
	name      string
	namespace string
	selector  *metav1.LabelSelector
	addr      netip.Addr
	// resolver marks the pods that serve DNS.
	resolver bool
	// needs is indexed by direction, then peer.
	needs [2]map[*target]Ports
}

func (t *target) allow(dir model.Direction, peer *target, ports Ports) {
	if t.needs[dir] == nil {
		t.needs[dir] = map[*target]Ports{}
	}
	t.needs[dir][peer] = t.needs[dir][peer].union(ports)
}

func (t *target) String() string { return model.Key{Namespace: t.namespace, Name: t.name}.String() }

func (t *target) policy(name string) *networkingv1.NetworkPolicy {
	p := &networkingv1.NetworkPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: networkingv1.SchemeGroupVersion.String(), Kind: "NetworkPolicy"},
		ObjectMeta: metav1.ObjectMeta{Namespace: t.namespace, Name: name},
		Spec: networkingv1.NetworkPolicySpec{
			PodSelector: *t.selector,
			PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress},
		},
	}
	for _, rule := range t.rules(model.Ingress) {
		p.Spec.Ingress = append(p.Spec.Ingress, networkingv1.NetworkPolicyIngressRule{From: rule.To, Ports: rule.Ports})
	}
	p.Spec.Egress = t.rules(model.Egress)
	return p
}

// rules has one rule for each set of ports, with all the peers that need just those.
func (t *target) rules(dir model.Direction) []networkingv1.NetworkPolicyEgressRule {
	var rules []networkingv1.NetworkPolicyEgressRule
	byPorts := map[string]int{}
	for _, peer := range slices.SortedFunc(maps.Keys(t.needs[dir]), func(a, b *target) int {
		return cmp.Or(a.addr.Compare(b.addr), cmp.Compare(a.namespace, b.namespace), cmp.Compare(a.selector.String(), b.selector.String()))
	}) {
		ports := t.needs[dir][peer]
		i, known := byPorts[ports.String()]
		if !known {
			i, byPorts[ports.String()] = len(rules), len(rules)
			rules = append(rules, networkingv1.NetworkPolicyEgressRule{Ports: policyPorts(ports)})
		}
		rules[i].To = append(rules[i].To, peer.seenFrom(t.namespace))
	}
	return rules
}

func (t *target) seenFrom(namespace string) networkingv1.NetworkPolicyPeer {
	switch {
	case t.addr.IsValid():
		return networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{CIDR: netip.PrefixFrom(t.addr, t.addr.BitLen()).String()}}
	case t.namespace == "":
		return networkingv1.NetworkPolicyPeer{NamespaceSelector: &metav1.LabelSelector{}}
	case t.namespace == namespace:
		return networkingv1.NetworkPolicyPeer{PodSelector: t.selector}
	default:
		there := &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: t.namespace}}
		return networkingv1.NetworkPolicyPeer{NamespaceSelector: there, PodSelector: t.selector}
	}
}

func policyPorts(ports Ports) []networkingv1.NetworkPolicyPort {
	var list []networkingv1.NetworkPolicyPort
	for _, s := range ports {
		for point := s.start; point < s.end; point++ {
			protocol, port := portAt(point)
			list = append(list, networkingv1.NetworkPolicyPort{Protocol: new(corev1.Protocol(protocol.String())), Port: new(intstr.FromInt32(int32(port)))})
		}
	}
	return list
}
