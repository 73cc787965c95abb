package bigcluster

import (
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	netv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"
)

type (
	peers = []netv1.NetworkPolicyPeer
	ports = []netv1.NetworkPolicyPort
)

func having(key, value string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{key: value}}
}

func port(p intstr.IntOrString) ports { return ports{{Protocol: new(corev1.ProtocolTCP), Port: &p}} }

func system(n int) netv1.NetworkPolicyPeer {
	return netv1.NetworkPolicyPeer{NamespaceSelector: having(corev1.LabelMetadataName, systemNamespaces[n]), PodSelector: having(nameLabel, systemApps[n])}
}

func newPolicy(namespace int, name string) *netv1.NetworkPolicy {
	return &netv1.NetworkPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "NetworkPolicy"},
		ObjectMeta: metav1.ObjectMeta{Namespace: namespaceName(namespace), Name: name, CreationTimestamp: created, ManagedFields: managers[1:]},
		Spec:       netv1.NetworkPolicySpec{PolicyTypes: []netv1.PolicyType{netv1.PolicyTypeIngress, netv1.PolicyTypeEgress}},
	}
}

// policy gives each namespace a default, the largest first, and then policies for single workloads.
func (c *Cluster) policy(n int) *netv1.NetworkPolicy {
	namespace := c.Namespaces - 1 - n%c.Namespaces
	p := newPolicy(namespace, fmt.Sprint("policy-", n/c.Namespaces))
	p.UID = uid(5, n)
	if n < c.Namespaces {
		dns := intstr.FromInt32(53)
		p.Spec.Ingress = []netv1.NetworkPolicyIngressRule{{From: peers{system(1)}, Ports: port(intstr.FromString("metrics"))}, {From: peers{{PodSelector: &metav1.LabelSelector{}}}}}
		p.Spec.Egress = []netv1.NetworkPolicyEgressRule{
			{To: peers{{NamespaceSelector: &metav1.LabelSelector{}, PodSelector: having(nameLabel, "kube-dns")}}, Ports: append(port(dns), netv1.NetworkPolicyPort{Protocol: new(corev1.ProtocolUDP), Port: &dns})},
			{To: peers{{IPBlock: &netv1.IPBlock{CIDR: "0.0.0.0/0", Except: []string{"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"}}}}, Ports: port(intstr.FromInt32(443))},
		}
		return p
	}
	p.Spec.PodSelector = *having(nameLabel, c.someWorkload(namespace).name)
	p.Spec.Ingress = []netv1.NetworkPolicyIngressRule{{From: peers{system(2), c.somePeer(namespace)}, Ports: port(intstr.FromString("http"))}}
	p.Spec.Egress = []netv1.NetworkPolicyEgressRule{
		{To: peers{c.somePeer(namespace), c.somePeer(namespace)}, Ports: port(intstr.FromInt32(5432))},
		{To: peers{c.somePeer(namespace)}, Ports: port(intstr.FromString("http"))},
	}
	return p
}

func (c *Cluster) someWorkload(namespace int) *workload {
	return c.workloads[namespace][c.rand.IntN(len(c.workloads[namespace]))]
}

// somePeer selects a workload here or elsewhere, one pod, a team's namespaces,
// or pods of any namespace by a label that no other policy need mention.
func (c *Cluster) somePeer(namespace int) netv1.NetworkPolicyPeer {
	other := c.rand.IntN(c.Namespaces)
	switch w := c.someWorkload(other); c.rand.IntN(8) {
	case 0, 1:
		return netv1.NetworkPolicyPeer{NamespaceSelector: having(corev1.LabelMetadataName, namespaceName(other)), PodSelector: having(nameLabel, w.name)}
	case 2:
		return netv1.NetworkPolicyPeer{NamespaceSelector: having("team", team(other))}
	case 3:
		return netv1.NetworkPolicyPeer{NamespaceSelector: &metav1.LabelSelector{}, PodSelector: having("app.kubernetes.io/instance", w.name+"-"+team(other))}
	case 4:
		return netv1.NetworkPolicyPeer{PodSelector: having(podLabel, c.someWorkload(namespace).name+"-0")}
	case 5:
		return netv1.NetworkPolicyPeer{NamespaceSelector: &metav1.LabelSelector{}, PodSelector: having(fmt.Sprint("access.example/", c.rand.Uint32()), "true")}
	default:
		return netv1.NetworkPolicyPeer{PodSelector: having(nameLabel, c.someWorkload(namespace).name)}
	}
}

// policyFor returns a policy for a pod's workload. Each version has other rules.
func policyFor(pod *Pod, version int, from peers) *netv1.NetworkPolicy {
	p := newPolicy(pod.namespace, "edited")
	p.UID, p.Spec.PodSelector = uid(6, pod.namespace), *having(nameLabel, pod.workload.name)
	p.Spec.Ingress = []netv1.NetworkPolicyIngressRule{{From: from, Ports: port(intstr.FromInt32(int32(1024 + version)))}}
	return p
}

// Edit returns a version of a policy for a pod, with peers drawn anew.
func (c *Cluster) Edit(pod *Pod, version int) *netv1.NetworkPolicy {
	return policyFor(pod, version, peers{c.somePeer(pod.namespace), c.somePeer(pod.namespace)})
}

// Broad returns a version of that policy which, if the version is odd, selects a third of all pods.
func Broad(pod *Pod, version int) *netv1.NetworkPolicy {
	return policyFor(pod, version, peers{{NamespaceSelector: having("env", []string{"none", "staging"}[version%2])}})
}

// Enormous returns a version of that policy whose rules would need 20 million rows.
func Enormous(pod *Pod, version int) *netv1.NetworkPolicy {
	p := policyFor(pod, version, nil)
	for n := range 4500 {
		block := &netv1.IPBlock{CIDR: fmt.Sprintf("198.18.%d.%d/32", n>>8, n&255)}
		p.Spec.Ingress[0].Ports = append(p.Spec.Ingress[0].Ports, port(intstr.FromInt32(int32(10000+2*n)))...)
		p.Spec.Ingress = append(p.Spec.Ingress, netv1.NetworkPolicyIngressRule{From: peers{{IPBlock: block}}, Ports: port(intstr.FromInt32(80))})
	}
	return p
}

// DomainPolicy returns a cluster policy that lets a pod's workload reach just a resolver and a domain name.
func DomainPolicy(pod *Pod, resolver netip.Addr, name string) *cnp.ClusterNetworkPolicy {
	p := ClusterPolicies(0)[0]
	p.Name = "domain"
	p.Spec = cnp.ClusterNetworkPolicySpec{
		Tier: cnp.AdminTier, Priority: 1,
		Subject: cnp.ClusterNetworkPolicySubject{Pods: &cnp.NamespacedPod{
			NamespaceSelector: *having(corev1.LabelMetadataName, namespaceName(pod.namespace)), PodSelector: *having(nameLabel, pod.workload.name),
		}},
		Egress: []cnp.ClusterNetworkPolicyEgressRule{
			{Action: "Accept", To: []cnp.ClusterNetworkPolicyEgressPeer{{Networks: []cnp.CIDR{cnp.CIDR(netip.PrefixFrom(resolver, resolver.BitLen()).String())}}}},
			{Action: "Accept", To: []cnp.ClusterNetworkPolicyEgressPeer{{DomainNames: []cnp.DomainName{cnp.DomainName(name)}}}},
			{Action: "Deny", To: []cnp.ClusterNetworkPolicyEgressPeer{{Networks: []cnp.CIDR{"0.0.0.0/0"}}}},
		},
	}
	return p
}

// ClusterPolicies returns three cluster policies. The first covers every pod, and its rules follow version.
func ClusterPolicies(version int) []*cnp.ClusterNetworkPolicy {
	policy := func(name string, tier cnp.Tier, subject *metav1.LabelSelector) *cnp.ClusterNetworkPolicy {
		return &cnp.ClusterNetworkPolicy{
			TypeMeta:   metav1.TypeMeta{APIVersion: "policy.networking.k8s.io/v1beta1", Kind: "ClusterNetworkPolicy"},
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec:       cnp.ClusterNetworkPolicySpec{Tier: tier, Priority: 10, Subject: cnp.ClusterNetworkPolicySubject{Namespaces: subject}},
		}
	}
	from := func(action cnp.ClusterNetworkPolicyRuleAction, namespaces *metav1.LabelSelector) []cnp.ClusterNetworkPolicyIngressRule {
		return []cnp.ClusterNetworkPolicyIngressRule{{Action: action, From: []cnp.ClusterNetworkPolicyIngressPeer{{Namespaces: namespaces}}}}
	}
	everyone, prod, baseline := policy("everyone", cnp.AdminTier, &metav1.LabelSelector{}), policy("prod", cnp.AdminTier, having("env", "prod")), policy("baseline", cnp.BaselineTier, &metav1.LabelSelector{})
	everyone.Spec.Ingress = from("Accept", having(corev1.LabelMetadataName, "monitoring"))
	everyone.Spec.Egress = []cnp.ClusterNetworkPolicyEgressRule{{Action: "Deny", To: []cnp.ClusterNetworkPolicyEgressPeer{
		{Nodes: having("pool", "pool-0")}, {Networks: []cnp.CIDR{cnp.CIDR(fmt.Sprintf("203.0.113.%d/32", version%256))}},
	}}}
	prod.Spec.Ingress = from("Deny", having("env", "dev"))
	baseline.Spec.Ingress = from("Deny", &metav1.LabelSelector{})
	return []*cnp.ClusterNetworkPolicy{everyone, prod, baseline}
}
