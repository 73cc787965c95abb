package model

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	anp "sigs.k8s.io/network-policy-api/apis/v1alpha1"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// FromAdminNetworkPolicy converts an AdminNetworkPolicy to a policy of the Admin
// tier. It treats unknown fields and faults as FromClusterNetworkPolicy does.
func FromAdminNetworkPolicy(in *anp.AdminNetworkPolicy, unknown ...string) (*Policy, field.ErrorList) {
	p, f := newPolicy(KindAdminPolicy, &in.ObjectMeta, unknown)
	p.Tier, p.Priority = TierAdmin, f.priority(in.Spec.Priority)
	var rules [2][]writtenRule
	for _, rule := range in.Spec.Ingress {
		rules[Ingress] = append(rules[Ingress], writtenRule{rule.Name, string(rule.Action), adminSources(rule.From), adminPorts(rule.Ports)})
	}
	for _, rule := range in.Spec.Egress {
		var peers []writtenPeer
		for _, to := range rule.To {
			peer := adminPeer(to.Namespaces, to.Pods, to.Nodes, to.Networks)
			peer.DomainNames = retyped[cnp.DomainName](to.DomainNames)
			peers = append(peers, peer)
		}
		rules[Egress] = append(rules[Egress], writtenRule{rule.Name, string(rule.Action), peers, adminPorts(rule.Ports)})
	}
	f.clusterSpec(p, adminSubject(in.Spec.Subject), rules, true)
	return p, f.list
}

// FromBaselineAdminNetworkPolicy converts a BaselineAdminNetworkPolicy in the same
// way. It has no priority of its own, and comes last in the Baseline tier.
func FromBaselineAdminNetworkPolicy(in *anp.BaselineAdminNetworkPolicy, unknown ...string) (*Policy, field.ErrorList) {
	p, f := newPolicy(KindBaselinePolicy, &in.ObjectMeta, unknown)
	p.Tier, p.Priority = TierBaseline, maxPriority+1
	if !f.stored {
		oneOf(f, in.Name, field.NewPath("metadata", "name"), "default")
	}
	var rules [2][]writtenRule
	for _, rule := range in.Spec.Ingress {
		rules[Ingress] = append(rules[Ingress], writtenRule{rule.Name, string(rule.Action), adminSources(rule.From), adminPorts(rule.Ports)})
	}
	for _, rule := range in.Spec.Egress {
		var peers []writtenPeer
		for _, to := range rule.To {
			peers = append(peers, adminPeer(to.Namespaces, to.Pods, to.Nodes, to.Networks))
		}
		rules[Egress] = append(rules[Egress], writtenRule{rule.Name, string(rule.Action), peers, adminPorts(rule.Ports)})
	}
	f.clusterSpec(p, adminSubject(in.Spec.Subject), rules, true)
	return p, f.list
}

// actionName returns the word that p's kind has for an action.
func (p *Policy) actionName(a Action) string {
	if a == Accept && (p.Kind == KindAdminPolicy || p.Kind == KindBaselinePolicy) {
		return string(anp.AdminNetworkPolicyRuleActionAllow)
	}
	return a.String()
}

func adminSubject(in anp.AdminNetworkPolicySubject) cnp.ClusterNetworkPolicySubject {
	return cnp.ClusterNetworkPolicySubject{Namespaces: in.Namespaces, Pods: (*cnp.NamespacedPod)(in.Pods)}
}

func adminSources(from []anp.AdminNetworkPolicyIngressPeer) (peers []writtenPeer) {
	for _, peer := range from {
		peers = append(peers, adminPeer(peer.Namespaces, peer.Pods, nil, nil))
	}
	return peers
}

func adminPeer(namespaces *metav1.LabelSelector, pods *anp.NamespacedPod, nodes *metav1.LabelSelector, networks []anp.CIDR) writtenPeer {
	return writtenPeer{Namespaces: namespaces, Pods: (*cnp.NamespacedPod)(pods), Nodes: nodes, Networks: retyped[cnp.CIDR](networks)}
}

func retyped[To, From ~string](list []From) (out []To) {
	for _, text := range list {
		out = append(out, To(text))
	}
	return out
}

func adminPorts(list *[]anp.AdminNetworkPolicyPort) *writtenPorts {
	if list == nil {
		return nil
	}
	return &writtenPorts{"ports", len(*list), func(f *faults, i int, onlyPods bool, path *field.Path) Port {
		return f.adminPort((*list)[i], onlyPods, path)
	}}
}

func (f *faults) adminPort(in anp.AdminNetworkPolicyPort, onlyPods bool, path *field.Path) Port {
	if !f.allKnown(path) || !f.exactlyOne(path, "portNumber, portRange and namedPort", in.PortNumber != nil, in.PortRange != nil, in.NamedPort != nil) {
		return Port{}
	}
	if in.NamedPort != nil {
		return f.namedClusterPort(*in.NamedPort, onlyPods, path.Child("namedPort"))
	}
	if in.PortNumber != nil {
		path := path.Child("portNumber")
		number := f.port(in.PortNumber.Port, path.Child("port"))
		return Port{Protocol: f.portProtocol(in.PortNumber.Protocol, path), First: number, Last: number}
	}
	path = path.Child("portRange")
	first, last := f.port(in.PortRange.Start, path.Child("start")), f.port(in.PortRange.End, path.Child("end"))
	// Unlike ClusterNetworkPolicy's, this CRD accepts a range of one port.
	if in.PortRange.Start > in.PortRange.End {
		f.add(field.Invalid(path.Child("end"), in.PortRange.End, "must not be below start"))
	}
	return Port{Protocol: f.portProtocol(in.PortRange.Protocol, path), First: first, Last: last}
}
