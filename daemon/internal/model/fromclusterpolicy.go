package model

import (
	"regexp"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation/field"
	cnp "sigs.k8s.io/network-policy-api/apis/v1beta1"
)

const maxPriority = 1000

// FromClusterNetworkPolicy converts a ClusterNetworkPolicy. unknown has the paths of
// the fields of a newer CRD that in lacks. The errors name what it could not
// understand. The policy is usable even so: where a part is not understood,
// an Accept rule matches less, and a Deny or Pass rule denies more.
func FromClusterNetworkPolicy(in *cnp.ClusterNetworkPolicy, unknown ...string) (*Policy, field.ErrorList) {
	f := faults{stored: in.ResourceVersion != "", unknown: slices.Clone(unknown)}
	spec := field.NewPath("spec")
	p := &Policy{
		Kind:        KindClusterPolicy,
		Key:         Key{Name: in.Name},
		Generation:  in.Generation,
		UID:         string(in.UID),
		Priority:    in.Spec.Priority,
		Audit:       IsAudit(in.Labels),
		ModeProblem: ModeProblem(in.Labels),
	}
	if p.Priority < 0 || p.Priority > maxPriority {
		f.add(field.Invalid(spec.Child("priority"), p.Priority, "must be from 0 to 1000"))
	}
	tierKnown := oneOf(&f, in.Spec.Tier, spec.Child("tier"), cnp.AdminTier, cnp.BaselineTier)
	if in.Spec.Tier == cnp.BaselineTier {
		p.Tier = TierBaseline
	}
	subjectKnown := f.clean(func() {
		subject, path := in.Spec.Subject, spec.Child("subject")
		if f.allKnown(path) && f.exactlyOne(path, "namespaces and pods", subject.Namespaces != nil, subject.Pods != nil) {
			p.Subject = *f.clusterPods(subject.Namespaces, subject.Pods, path)
		}
	})
	if !subjectKnown {
		p.Subject = PodSelector{Namespaces: labels.Everything(), Pods: labels.Everything()}
	}

	add := func(d Direction, i int, in cnp.ClusterNetworkPolicyEgressRule) {
		p.Sides[d].Rules = append(p.Sides[d].Rules, f.clusterRule(d, in, spec.Child(d.String()).Index(i)))
	}
	for i, rule := range in.Spec.Ingress {
		add(Ingress, i, asEgress(rule))
	}
	for i, rule := range in.Spec.Egress {
		add(Egress, i, rule)
	}
	specKnown := f.allKnown(spec)
	if !specKnown || !tierKnown || !subjectKnown {
		for _, side := range p.Sides {
			for i := range side.Rules {
				side.Rules[i].failClosed()
			}
		}
	}
	p.Fault = f.summary()
	return p, f.list
}

// asEgress lets one reader serve both directions: an ingress rule has a subset of the forms.
func asEgress(in cnp.ClusterNetworkPolicyIngressRule) cnp.ClusterNetworkPolicyEgressRule {
	out := cnp.ClusterNetworkPolicyEgressRule{Name: in.Name, Action: in.Action, Protocols: in.Protocols}
	for _, peer := range in.From {
		out.To = append(out.To, cnp.ClusterNetworkPolicyEgressPeer{Namespaces: peer.Namespaces, Pods: peer.Pods})
	}
	return out
}

// failClosed keeps the rule from letting anything through.
func (r *Rule) failClosed() {
	if r.Action == Accept {
		r.Peers = nil
	} else {
		r.Action = Deny
	}
}

func (f *faults) clusterRule(d Direction, in cnp.ClusterNetworkPolicyEgressRule, path *field.Path) Rule {
	rule := Rule{Name: in.Name, AnyPort: in.Protocols == nil}
	switch in.Action {
	case cnp.ClusterNetworkPolicyRuleActionAccept:
		rule.Action = Accept
	case cnp.ClusterNetworkPolicyRuleActionPass:
		rule.Action = Pass
	default:
		oneOf(f, string(in.Action), path.Child("action"), Accept.String(), Deny.String(), Pass.String())
	}

	peersKnown := f.clean(func() {
		path := path.Child([...]string{Ingress: "from", Egress: "to"}[d])
		if len(in.To) == 0 {
			f.add(field.Required(path, "must have a peer"))
		}
		for i, peer := range in.To {
			rule.Peers = append(rule.Peers, f.clusterPeers(d, rule.Action, peer, path.Index(i))...)
		}
	})
	onlyPods := !slices.ContainsFunc(rule.Peers, func(p Peer) bool { return p.Pods == nil })
	portsKnown := rule.AnyPort || len(in.Protocols) > 0
	if !portsKnown {
		f.add(field.Required(path.Child("protocols"), "must have an entry; leave it out to match all"))
	}
	for i, protocol := range in.Protocols {
		var port Port
		if f.clean(func() { port = f.clusterPort(protocol, onlyPods, path.Child("protocols").Index(i)) }) {
			rule.Ports = append(rule.Ports, port)
		} else {
			portsKnown = false
		}
	}

	understood := f.allKnown(path) && peersKnown
	switch {
	case !understood && rule.Action == Accept:
		rule.Peers = nil
	case !understood:
		rule = Rule{Name: in.Name, Action: Deny, AnyPeer: true, AnyPort: true}
	case !portsKnown && rule.Action != Accept:
		rule.Action, rule.AnyPort, rule.Ports = Deny, true, nil
	}
	return rule
}

func (f *faults) clusterPeers(d Direction, action Action, in cnp.ClusterNetworkPolicyEgressPeer, path *field.Path) []Peer {
	forms := [...]string{Ingress: "namespaces and pods", Egress: "namespaces, pods, nodes, networks and domainNames"}[d]
	if !f.allKnown(path) || !f.exactlyOne(path, forms, in.Namespaces != nil, in.Pods != nil, in.Nodes != nil, len(in.Networks) > 0, len(in.DomainNames) > 0) {
		return nil
	}
	switch {
	case in.Namespaces != nil || in.Pods != nil:
		return []Peer{{Pods: f.clusterPods(in.Namespaces, in.Pods, path)}}
	case in.Nodes != nil:
		return []Peer{{Nodes: f.selector(in.Nodes, path.Child("nodes"))}}
	case len(in.DomainNames) > 0 && action != Accept:
		f.add(field.Forbidden(path.Child("domainNames"), "only an Accept rule may name domains"))
	}
	var peers []Peer
	for i, network := range in.Networks {
		peers = append(peers, Peer{Block: &Block{Net: f.prefix(string(network), path.Child("networks").Index(i))}})
	}
	for i, name := range in.DomainNames {
		peers = append(peers, Peer{Domain: f.domain(string(name), path.Child("domainNames").Index(i))})
	}
	return peers
}

func (f *faults) clusterPods(namespaces *metav1.LabelSelector, pods *cnp.NamespacedPod, path *field.Path) *PodSelector {
	if pods == nil {
		return &PodSelector{Namespaces: f.selector(namespaces, path.Child("namespaces")), Pods: labels.Everything()}
	}
	return &PodSelector{
		Namespaces: f.selector(&pods.NamespaceSelector, path.Child("pods", "namespaceSelector")),
		Pods:       f.selector(&pods.PodSelector, path.Child("pods", "podSelector")),
	}
}

var domainLabel = regexp.MustCompile(`^[a-z0-9]([a-z0-9_-]*[a-z0-9])?$`)

func (f *faults) domain(text string, path *field.Path) string {
	name := strings.TrimSuffix(strings.ToLower(text), ".")
	parts := strings.Split(strings.TrimPrefix(name, "*."), ".")
	if len(parts) < 2 || slices.ContainsFunc(parts, func(part string) bool { return !domainLabel.MatchString(part) }) {
		f.add(field.Invalid(path, text, "must be a name such as example.com or *.example.com"))
	}
	return name
}

func (f *faults) clusterPort(in cnp.ClusterNetworkPolicyProtocol, onlyPods bool, path *field.Path) Port {
	if !f.allKnown(path) || !f.exactlyOne(path, "tcp, udp, sctp and destinationNamedPort", in.TCP != nil, in.UDP != nil, in.SCTP != nil, in.DestinationNamedPort != "") {
		return Port{}
	}
	switch {
	case in.TCP != nil:
		return f.destinationPort(TCP, in.TCP.DestinationPort, path.Child("tcp", "destinationPort"))
	case in.UDP != nil:
		return f.destinationPort(UDP, in.UDP.DestinationPort, path.Child("udp", "destinationPort"))
	case in.SCTP != nil:
		return f.destinationPort(SCTP, in.SCTP.DestinationPort, path.Child("sctp", "destinationPort"))
	case !onlyPods:
		f.add(field.Forbidden(path.Child("destinationNamedPort"), "nodes, networks and domains have no named ports"))
	case !f.stored:
		f.portName(in.DestinationNamedPort, path.Child("destinationNamedPort"))
	}
	return Port{Name: in.DestinationNamedPort}
}

func (f *faults) destinationPort(protocol Protocol, in *cnp.Port, path *field.Path) Port {
	port := Port{Protocol: protocol}
	switch {
	case in == nil:
		f.add(field.Required(path, "for every port, give the range from 1 to 65535"))
	case !f.exactlyOne(path, "number and range", in.Number != 0, in.Range != nil):
	case in.Range == nil:
		port.First = f.port(in.Number, path.Child("number"))
		port.Last = port.First
	default:
		port.First = f.port(in.Range.Start, path.Child("range", "start"))
		port.Last = f.port(in.Range.End, path.Child("range", "end"))
		if in.Range.Start >= in.Range.End {
			f.add(field.Invalid(path.Child("range", "end"), in.Range.End, "must be above start"))
		}
	}
	return port
}
