package model

import (
	"cmp"
	"fmt"
	"math"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/internal/printable"
)

// FromNetworkPolicy converts any NetworkPolicy that an API server may have
// stored. The errors name what it could not understand. The policy is usable
// even so: such a part allows nothing, and lifts no isolation.
func FromNetworkPolicy(in *networkingv1.NetworkPolicy) (*Policy, field.ErrorList) {
	peers := func(in []networkingv1.NetworkPolicyPeer) (out []v1alpha1.PolicyPeer) {
		for _, peer := range in {
			out = append(out, v1alpha1.PolicyPeer{NetworkPolicyPeer: peer})
		}
		return out
	}
	spec := v1alpha1.LatchNetworkPolicySpec{PodSelector: in.Spec.PodSelector, PolicyTypes: in.Spec.PolicyTypes}
	for _, rule := range in.Spec.Ingress {
		spec.Ingress = append(spec.Ingress, v1alpha1.IngressRule{From: peers(rule.From), Ports: rule.Ports})
	}
	for _, rule := range in.Spec.Egress {
		spec.Egress = append(spec.Egress, v1alpha1.EgressRule{To: peers(rule.To), Ports: rule.Ports})
	}
	return namespacedPolicy(KindNetworkPolicy, &in.ObjectMeta, &spec, nil)
}

// FromLatchNetworkPolicy is FromNetworkPolicy for a LatchNetworkPolicy. unknown has the paths of the
// fields that decoding dropped, such as spec.egress[0].too. What holds such a field allows nothing.
func FromLatchNetworkPolicy(in *v1alpha1.LatchNetworkPolicy, unknown ...string) (*Policy, field.ErrorList) {
	return namespacedPolicy(KindLatchPolicy, &in.ObjectMeta, &in.Spec, unknown)
}

func namespacedPolicy(kind string, meta *metav1.ObjectMeta, in *v1alpha1.LatchNetworkPolicySpec, unknown []string) (*Policy, field.ErrorList) {
	p, f := newPolicy(kind, meta, unknown)
	p.Namespace, p.Tier = meta.Namespace, TierNetworkPolicy
	p.Subject = PodSelector{Namespace: meta.Namespace, Namespaces: labels.Everything()}
	spec := field.NewPath("spec")
	subjectKnown := f.clean(func() {
		f.allKnown(spec.Child("podSelector"))
		p.Subject.Pods = f.selector(&in.PodSelector, spec.Child("podSelector"))
	})
	if !subjectKnown {
		p.Subject.Pods = labels.Everything()
	}
	p.Sides[Ingress].Isolates, p.Sides[Egress].Isolates = f.policyTypes(in, spec.Child("policyTypes"))

	add := func(d Direction, i int, peersField string, peers []v1alpha1.PolicyPeer, ports []networkingv1.NetworkPolicyPort) {
		path := spec.Child(d.String()).Index(i)
		rule := Rule{
			Action:  Accept,
			AnyPeer: len(peers) == 0,
			AnyPort: len(ports) == 0,
			Peers:   f.peers(p, d, peers, path.Child(peersField)),
			Ports:   f.ports(ports, path.Child("ports")),
		}
		if !f.allKnown(path) {
			rule = Rule{Action: Accept}
		}
		if side := &p.Sides[d]; side.Isolates && subjectKnown {
			side.Rules = append(side.Rules, rule)
		}
	}
	for i, rule := range in.Ingress {
		add(Ingress, i, "from", rule.From, rule.Ports)
	}
	for i, rule := range in.Egress {
		add(Egress, i, "to", rule.To, rule.Ports)
	}
	// The field may be a misspelt podSelector, policyTypes or egress.
	if !f.allKnown(spec) {
		p.Sides = [2]Side{{Isolates: true}, {Isolates: true}}
	}
	p.Fault = f.summary()
	return p, f.list
}

// summary returns the text of Policy.Fault.
func (f *faults) summary() string {
	if len(f.list) == 0 {
		return ""
	}
	text := printable.Text(fmt.Sprintf("not understood, so it fails closed: %.500v", f.list[0]))
	if len(f.list) > 1 {
		text += fmt.Sprintf(" (and %d more)", len(f.list)-1)
	}
	return text
}

func (f *faults) policyTypes(spec *v1alpha1.LatchNetworkPolicySpec, path *field.Path) (ingress, egress bool) {
	if len(spec.PolicyTypes) == 0 {
		return true, len(spec.Egress) > 0
	}
	for i, t := range spec.PolicyTypes {
		known := oneOf(f, t, path.Index(i), networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress)
		ingress = ingress || !known || t == networkingv1.PolicyTypeIngress
		egress = egress || !known || t == networkingv1.PolicyTypeEgress
	}
	return ingress, egress
}

func (f *faults) peers(p *Policy, d Direction, in []v1alpha1.PolicyPeer, path *field.Path) []Peer {
	var peers []Peer
	for i, peer := range in {
		var read []Peer
		if f.clean(func() { read = f.peer(p, d, peer, path.Index(i)) }) {
			peers = append(peers, read...)
		}
	}
	return peers
}

// peer returns one Peer for each domain name, and otherwise one at most.
func (f *faults) peer(p *Policy, d Direction, in v1alpha1.PolicyPeer, path *field.Path) (peers []Peer) {
	forms := "ipBlock, or podSelector and namespaceSelector"
	if p.Kind == KindLatchPolicy {
		forms = [...]string{Ingress: "nodeSelector, ", Egress: "domainNames, service, nodeSelector, "}[d] + forms
	}
	selectsPods := in.PodSelector != nil || in.NamespaceSelector != nil
	switch {
	case !f.allKnown(path):
	case !f.exactlyOne(path, forms, selectsPods, in.IPBlock != nil, in.NodeSelector != nil, len(in.DomainNames) > 0, in.Service != nil):
	case selectsPods:
		return []Peer{{Pods: f.pods(p.Namespace, in.NetworkPolicyPeer, path)}}
	case in.IPBlock != nil:
		if block := f.block(in.IPBlock, path.Child("ipBlock")); block != nil {
			return []Peer{{Block: block}}
		}
	case in.NodeSelector != nil:
		return []Peer{{Nodes: f.selector(in.NodeSelector, path.Child("nodeSelector"))}}
	case d == Ingress:
		f.add(field.Forbidden(path, "only an egress rule may have domainNames or service"))
	case in.Service != nil:
		return []Peer{{Service: f.service(p.Namespace, in.Service, path.Child("service"))}}
	default:
		for i, name := range in.DomainNames {
			peers = append(peers, Peer{Domain: f.domain(name, path.Child("domainNames").Index(i))})
		}
	}
	return peers
}

func (f *faults) service(namespace string, in *v1alpha1.ServiceReference, path *field.Path) *Key {
	if len(validation.IsDNS1123Label(in.Name)) > 0 {
		f.add(field.Invalid(path.Child("name"), in.Name, "must be the name of a Service, without its namespace or domain"))
	}
	if in.Namespace != "" && len(validation.IsDNS1123Label(in.Namespace)) > 0 {
		f.add(field.Invalid(path.Child("namespace"), in.Namespace, "must be the name of a namespace"))
	}
	return &Key{Namespace: cmp.Or(in.Namespace, namespace), Name: in.Name}
}

func (f *faults) pods(namespace string, in networkingv1.NetworkPolicyPeer, path *field.Path) *PodSelector {
	pods := &PodSelector{
		Namespaces: f.selector(in.NamespaceSelector, path.Child("namespaceSelector")),
		Pods:       f.selector(in.PodSelector, path.Child("podSelector")),
	}
	if in.NamespaceSelector == nil {
		pods.Namespace = namespace
	}
	return pods
}

// block returns nil if an exception covers the whole network, which old API servers let by.
func (f *faults) block(in *networkingv1.IPBlock, path *field.Path) *Block {
	block := &Block{Net: f.prefix(in.CIDR, path.Child("cidr"))}
	empty := false
	for i, text := range in.Except {
		path := path.Child("except").Index(i)
		hole := f.prefix(text, path)
		covers := hole.Bits() <= block.Net.Bits()
		if hole.IsValid() && block.Net.IsValid() && (!hole.Overlaps(block.Net) || covers && !f.stored) {
			f.add(field.Invalid(path, text, "must lie within "+block.Net.String()+", and be smaller"))
		}
		empty = empty || covers
		block.Except = append(block.Except, hole)
	}
	if empty {
		return nil
	}
	return block
}

func (f *faults) ports(in []networkingv1.NetworkPolicyPort, path *field.Path) []Port {
	var ports []Port
	for i, p := range in {
		var port Port
		if f.clean(func() { port = f.policyPort(p, path.Index(i)) }) {
			ports = append(ports, port)
		}
	}
	return ports
}

func (f *faults) policyPort(in networkingv1.NetworkPolicyPort, path *field.Path) Port {
	port := Port{Protocol: TCP}
	f.allKnown(path)
	if in.Protocol != nil && oneOf(f, *in.Protocol, path.Child("protocol"), portProtocols...) {
		port.Protocol, _ = portProtocol(*in.Protocol)
	}
	switch {
	case in.EndPort != nil && (in.Port == nil || in.Port.Type != intstr.Int):
		f.add(field.Invalid(path.Child("endPort"), *in.EndPort, "needs a port that is a number"))
	case in.Port == nil:
		port.Last = math.MaxUint16
	case in.Port.Type == intstr.String:
		port.Name = in.Port.StrVal
		f.portName(port.Name, path.Child("port"))
	default:
		port.First = f.port(in.Port.IntVal, path.Child("port"))
		port.Last = port.First
		if in.EndPort != nil {
			port.Last = f.port(*in.EndPort, path.Child("endPort"))
			if *in.EndPort < in.Port.IntVal {
				f.add(field.Invalid(path.Child("endPort"), *in.EndPort, "must not be below port"))
			}
		}
	}
	return port
}
