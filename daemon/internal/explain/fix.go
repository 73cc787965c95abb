package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// fix returns the smallest policy that would lift one side's denial.
func (q *Request) fix(o outcome, dir model.Direction, d policy.Decision, applying []*model.Policy) *adminv1.Fix {
	packet := o.sides[dir]
	subject, peer := packet.Ends(dir)
	if d.Reason == policy.ByRule && d.Rule.Policy.Tier == model.TierAdmin {
		return &adminv1.Fix{Note: "no namespace's policy can allow it: an administrator must change " + d.Rule.Policy.ObjectID().String()}
	}
	fix := &adminv1.Fix{Namespace: subject.Pod.Namespace}
	selector := SelectorFor(q.state, subject.Pod)
	if selector == nil {
		fix.Note = "no rule can name " + subject.Pod.String() + " alone: give it a label"
		return fix
	}
	written, ports, note := q.peerFor(o, dir, subject.Pod.Namespace, peer)
	if written == nil {
		fix.Note = note
		return fix
	}
	if d.Reason == policy.ByRule {
		note = fmt.Sprintf("this also isolates the pod for %s, so that the Baseline tier no longer decides", dir)
	}
	spec := v1alpha1.LatchNetworkPolicySpec{PodSelector: *selector}
	if dir == model.Egress {
		spec.PolicyTypes, spec.Egress = []networkingv1.PolicyType{networkingv1.PolicyTypeEgress}, []v1alpha1.EgressRule{{To: written, Ports: ports}}
	} else {
		spec.PolicyTypes, spec.Ingress = []networkingv1.PolicyType{networkingv1.PolicyTypeIngress}, []v1alpha1.IngressRule{{From: written, Ports: ports}}
	}
	p := NewPolicy(fix.Namespace, PolicyName("allow", shortName(subject), policy.PeersField(dir), peerName(peer, written[0]), fmt.Sprint(packet.Port), packet.Protocol.String()), spec)
	// An enforced policy would isolate the pod before its audit has ended.
	if OnlyAudited(applying, dir) {
		p.Labels = map[string]string{model.ModeLabel: model.ModeAudit}
	}
	text, _ := yaml.Marshal(p) // no value of the type can fail
	fix.Policy, fix.Note = string(text), note
	return fix
}

// OnlyAudited reports whether some of a pod's policies isolate it, and all of those have the audit label.
func OnlyAudited(policies []*model.Policy, dir model.Direction) bool {
	isolating := slices.DeleteFunc(slices.Clone(policies), func(p *model.Policy) bool { return !p.Sides[dir].Isolates })
	return len(isolating) > 0 && !slices.ContainsFunc(isolating, func(p *model.Policy) bool { return !p.Audit })
}

// peerFor returns the narrowest peer and ports for the other end, or none. The note says what they leave open.
func (q *Request) peerFor(o outcome, dir model.Direction, namespace string, peer model.Party) (_ []v1alpha1.PolicyPeer, ports []networkingv1.NetworkPolicyPort, note string) {
	packet := o.sides[dir]
	if policy.HasPorts(packet.Protocol) {
		ports = []networkingv1.NetworkPolicyPort{{Protocol: new(corev1.Protocol(packet.Protocol.String())), Port: new(intstr.FromInt32(int32(packet.Port)))}}
	} else {
		note = fmt.Sprintf("only a rule for every port allows protocol %s", packet.Protocol)
	}
	var written v1alpha1.PolicyPeer
	switch unread := policy.UnreadOf(q.state, peer); {
	case dir == model.Egress && o.service != nil && (unread.Pod || peer.Pod == nil):
		written.Service = &v1alpha1.ServiceReference{Namespace: o.service.Namespace, Name: o.service.Name}
		if unread.Pod {
			ports = nil
		}
	case unread.Pod:
		written.NetworkPolicyPeer, note = PodsPeer(namespace, peer.Pod.Namespace, nil), "this allows all of namespace "+peer.Pod.Namespace+", whose owner can tell you a podSelector"
	case peer.Pod != nil:
		selector := SelectorFor(q.state, peer.Pod)
		if selector == nil {
			return nil, nil, "no rule can name " + peer.Pod.String() + " alone: give it a label"
		}
		written.NetworkPolicyPeer = PodsPeer(namespace, peer.Pod.Namespace, selector)
	case dir == model.Egress && len(packet.Domains) > 0:
		written.DomainNames = []string{model.CanonicalName(packet.Domains[0])}
	case peer.Node != nil && peer.Evidence == model.Verified && (peer.Node.Labels.Has(corev1.LabelHostname) || !peer.Addr.IsValid()):
		written.NodeSelector = &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelHostname: cmp.Or(peer.Node.Labels.Get(corev1.LabelHostname), peer.Node.Name)}}
	default:
		written.IPBlock = &networkingv1.IPBlock{CIDR: netip.PrefixFrom(peer.Addr, peer.Addr.BitLen()).String()}
	}
	return []v1alpha1.PolicyPeer{written}, ports, note
}

func peerName(peer model.Party, written v1alpha1.PolicyPeer) string {
	switch {
	case written.DomainNames != nil:
		return written.DomainNames[0]
	case written.Service != nil:
		return written.Service.Namespace + "-" + written.Service.Name
	case written.NamespaceSelector != nil:
		return peer.Pod.Namespace + "-" + shortName(peer)
	}
	return shortName(peer)
}

func shortName(p model.Party) string {
	switch {
	case p.Pod != nil:
		_, name, _ := strings.Cut(p.Pod.Workload, "/")
		return cmp.Or(name, p.Pod.Name)
	case p.Node != nil && p.Node.Name != "":
		return p.Node.Name
	}
	return p.Addr.String()
}

// SelectorFor is StableSelector for a pod's workload.
func SelectorFor(s *model.State, pod *model.Pod) *metav1.LabelSelector {
	own, others := []*model.Pod{pod}, []*model.Pod(nil)
	for _, other := range s.PodsWhere(pod.Namespace, func(p *model.Pod) bool { return !p.HostNetwork && p.Key != pod.Key }) {
		if pod.Workload != "" && model.Recurring(other.Workload) == model.Recurring(pod.Workload) {
			own = append(own, other)
		} else {
			others = append(others, other)
		}
	}
	selector, _ := StableSelector(own, others)
	return selector
}

// PodsPeer returns the peer, in a policy of one namespace, for pods of another or the same. A nil selector stands for all.
func PodsPeer(policyNamespace, namespace string, pods *metav1.LabelSelector) networkingv1.NetworkPolicyPeer {
	peer := networkingv1.NetworkPolicyPeer{PodSelector: pods}
	if namespace != policyNamespace {
		peer.NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: namespace}}
	}
	return peer
}

// NewPolicy returns a NetworkPolicy or, if one of its peers takes that, a LatchNetworkPolicy.
func NewPolicy(namespace, name string, spec v1alpha1.LatchNetworkPolicySpec) *v1alpha1.LatchNetworkPolicy {
	var peers []v1alpha1.PolicyPeer
	for _, rule := range spec.Ingress {
		peers = append(peers, rule.From...)
	}
	for _, rule := range spec.Egress {
		peers = append(peers, rule.To...)
	}
	kind := model.KindNetworkPolicy
	if slices.ContainsFunc(peers, func(p v1alpha1.PolicyPeer) bool {
		return p.Service != nil || p.NodeSelector != nil || p.DomainNames != nil
	}) {
		kind = model.KindLatchPolicy
	}
	return &v1alpha1.LatchNetworkPolicy{
		TypeMeta: metav1.TypeMeta{APIVersion: model.APIVersions[kind][0], Kind: kind}, ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: spec,
	}
}

// PolicyName makes a valid name of any words, with room for a number after it.
func PolicyName(words ...string) string {
	parts := strings.FieldsFunc(strings.ToLower(strings.Join(words, "-")), func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') })
	name := strings.Join(parts, "-")
	return strings.TrimRight(name[:min(len(name), validation.DNS1123SubdomainMaxLength-10)], "-")
}
