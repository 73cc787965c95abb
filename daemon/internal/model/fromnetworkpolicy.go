package model

import (
	"fmt"
	"math"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/latch-policy/latch/internal/printable"
)

// FromNetworkPolicy converts any NetworkPolicy that an API server may have
// stored. The errors name what it could not understand. The policy is usable
// even so: such a part allows nothing, and lifts no isolation.
func FromNetworkPolicy(in *networkingv1.NetworkPolicy) (*Policy, field.ErrorList) {
	f := faults{stored: in.ResourceVersion != ""}
	spec := field.NewPath("spec")
	p := &Policy{
		Key:         Key{Namespace: in.Namespace, Name: in.Name},
		UID:         string(in.UID),
		Tier:        TierNetworkPolicy,
		Audit:       IsAudit(in.Labels),
		ModeProblem: ModeProblem(in.Labels),
		Subject:     PodSelector{Namespace: in.Namespace, Namespaces: labels.Everything()},
	}
	subjectKnown := f.clean(func() { p.Subject.Pods = f.selector(&in.Spec.PodSelector, spec.Child("podSelector")) })
	if !subjectKnown {
		p.Subject.Pods = labels.Everything()
	}
	p.Sides[Ingress].Isolates, p.Sides[Egress].Isolates = f.policyTypes(&in.Spec, spec.Child("policyTypes"))

	add := func(d Direction, i int, peersField string, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
		path := spec.Child(d.String()).Index(i)
		rule := Rule{
			Action:  Accept,
			AnyPeer: len(peers) == 0,
			AnyPort: len(ports) == 0,
			Peers:   f.peers(in.Namespace, peers, path.Child(peersField)),
			Ports:   f.ports(ports, path.Child("ports")),
		}
		if side := &p.Sides[d]; side.Isolates && subjectKnown {
			side.Rules = append(side.Rules, rule)
		}
	}
	for i, rule := range in.Spec.Ingress {
		add(Ingress, i, "from", rule.From, rule.Ports)
	}
	for i, rule := range in.Spec.Egress {
		add(Egress, i, "to", rule.To, rule.Ports)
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

func (f *faults) policyTypes(spec *networkingv1.NetworkPolicySpec, path *field.Path) (ingress, egress bool) {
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

func (f *faults) peers(namespace string, in []networkingv1.NetworkPolicyPeer, path *field.Path) []Peer {
	var peers []Peer
	for i, p := range in {
		var peer Peer
		if f.clean(func() { peer = f.peer(namespace, p, path.Index(i)) }) && (peer.Pods != nil || peer.Block != nil) {
			peers = append(peers, peer)
		}
	}
	return peers
}

func (f *faults) peer(namespace string, in networkingv1.NetworkPolicyPeer, path *field.Path) Peer {
	if !f.exactlyOne(path, "ipBlock, or podSelector and namespaceSelector", in.IPBlock != nil, in.PodSelector != nil || in.NamespaceSelector != nil) {
		return Peer{}
	}
	if in.IPBlock != nil {
		return Peer{Block: f.block(in.IPBlock, path.Child("ipBlock"))}
	}
	pods := &PodSelector{
		Namespaces: f.selector(in.NamespaceSelector, path.Child("namespaceSelector")),
		Pods:       f.selector(in.PodSelector, path.Child("podSelector")),
	}
	if in.NamespaceSelector == nil {
		pods.Namespace = namespace
	}
	return Peer{Pods: pods}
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
