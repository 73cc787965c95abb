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
	p, f := newPolicy(KindClusterPolicy, &in.ObjectMeta, unknown)
	p.Priority = f.priority(in.Spec.Priority)
	tierKnown := oneOf(f, in.Spec.Tier, field.NewPath("spec", "tier"), cnp.AdminTier, cnp.BaselineTier)
	if in.Spec.Tier == cnp.BaselineTier {
		p.Tier = TierBaseline
	}
	var rules [2][]writtenRule
	for _, rule := range in.Spec.Ingress {
		var peers []writtenPeer
		for _, peer := range rule.From {
			peers = append(peers, writtenPeer{Namespaces: peer.Namespaces, Pods: peer.Pods})
		}
		rules[Ingress] = append(rules[Ingress], writtenRule{rule.Name, string(rule.Action), peers, clusterPorts(rule.Protocols)})
	}
	for _, rule := range in.Spec.Egress {
		rules[Egress] = append(rules[Egress], writtenRule{rule.Name, string(rule.Action), rule.To, clusterPorts(rule.Protocols)})
	}
	f.clusterSpec(p, in.Spec.Subject, rules, tierKnown)
	return p, f.list
}

// writtenRule is a rule of any cluster-wide kind and either direction, so that one reader serves them all.
type writtenRule struct {
	name, action string
	peers        []writtenPeer
	// ports is nil if the rule leaves the list out.
	ports *writtenPorts
}

// writtenPeer has every form of peer. The other kinds and directions have subsets of them.
type writtenPeer = cnp.ClusterNetworkPolicyEgressPeer

// writtenPorts is a rule's list of ports, which the kinds spell differently.
type writtenPorts struct {
	field string
	count int
	read  func(f *faults, i int, onlyPods bool, path *field.Path) Port
}

func clusterPorts(list []cnp.ClusterNetworkPolicyProtocol) *writtenPorts {
	if list == nil {
		return nil
	}
	return &writtenPorts{"protocols", len(list), func(f *faults, i int, onlyPods bool, path *field.Path) Port {
		return f.clusterPort(list[i], onlyPods, path)
	}}
}

// newPolicy reads the metadata that every kind has, which leaves out the namespace.
func newPolicy(kind string, meta *metav1.ObjectMeta, unknown []string) (*Policy, *faults) {
	return &Policy{
		Kind:        kind,
		Key:         Key{Name: meta.Name},
		UID:         string(meta.UID),
		Generation:  meta.Generation,
		Audit:       IsAudit(labels.Set(meta.Labels)),
		ModeProblem: ModeProblem(labels.Set(meta.Labels)),
	}, &faults{stored: meta.ResourceVersion != "", unknown: slices.Clone(unknown)}
}

func (f *faults) priority(n int32) int32 {
	if n < 0 || n > maxPriority {
		f.add(field.Invalid(field.NewPath("spec", "priority"), n, "must be from 0 to 1000"))
	}
	return n
}

// clusterSpec completes p. placed is false if its place among the policies is in doubt.
func (f *faults) clusterSpec(p *Policy, subject cnp.ClusterNetworkPolicySubject, rules [2][]writtenRule, placed bool) {
	spec := field.NewPath("spec")
	subjectKnown := f.clean(func() {
		path := spec.Child("subject")
		if f.allKnown(path) && f.exactlyOne(path, "namespaces and pods", subject.Namespaces != nil, subject.Pods != nil) {
			p.Subject = *f.clusterPods(subject.Namespaces, subject.Pods, path)
		}
	})
	if !subjectKnown {
		p.Subject = PodSelector{Namespaces: labels.Everything(), Pods: labels.Everything()}
	}
	for _, d := range []Direction{Ingress, Egress} {
		for i, rule := range rules[d] {
			p.Sides[d].Rules = append(p.Sides[d].Rules, f.clusterRule(p, d, rule, spec.Child(d.String()).Index(i)))
		}
	}
	specKnown := f.allKnown(spec)
	if !specKnown || !placed || !subjectKnown {
		for _, side := range p.Sides {
			for i := range side.Rules {
				side.Rules[i].failClosed()
			}
		}
	}
	p.Fault = f.summary()
}

// failClosed keeps the rule from letting anything through.
func (r *Rule) failClosed() {
	if r.Action == Accept {
		r.Peers = nil
	} else {
		r.Action = Deny
	}
}

// action reads one of the words that p's kind has. Any other denies.
func (f *faults) action(p *Policy, word string, path *field.Path) Action {
	words := []string{p.actionName(Accept), Deny.String(), Pass.String()}
	if p.Kind == KindBaselinePolicy {
		words = words[:2]
	}
	if !oneOf(f, word, path, words...) {
		return Deny
	}
	return []Action{Accept, Deny, Pass}[slices.Index(words, word)]
}

func (f *faults) clusterRule(p *Policy, d Direction, in writtenRule, path *field.Path) Rule {
	rule := Rule{Name: in.name, Action: f.action(p, in.action, path.Child("action")), AnyPort: in.ports == nil}
	peersKnown := f.clean(func() {
		path := path.Child([...]string{Ingress: "from", Egress: "to"}[d])
		if len(in.peers) == 0 {
			f.add(field.Required(path, "must have a peer"))
		}
		for i, peer := range in.peers {
			rule.Peers = append(rule.Peers, f.clusterPeers(p, d, rule.Action, peer, path.Index(i))...)
		}
	})
	onlyPods := !slices.ContainsFunc(rule.Peers, func(p Peer) bool { return p.Pods == nil })
	portsKnown := rule.AnyPort || f.clean(func() {
		path := path.Child(in.ports.field)
		if in.ports.count == 0 {
			f.add(field.Required(path, "must have an entry; leave it out to match all"))
		}
		for i := range in.ports.count {
			var port Port
			if f.clean(func() { port = in.ports.read(f, i, onlyPods, path.Index(i)) }) {
				rule.Ports = append(rule.Ports, port)
			}
		}
	})

	understood := f.allKnown(path) && peersKnown
	switch {
	case !understood && rule.Action == Accept:
		rule.Peers = nil
	case !understood:
		rule = Rule{Name: in.name, Action: Deny, AnyPeer: true, AnyPort: true}
	case !portsKnown && rule.Action != Accept:
		rule.Action, rule.AnyPort, rule.Ports = Deny, true, nil
	}
	return rule
}

func (f *faults) clusterPeers(p *Policy, d Direction, action Action, in writtenPeer, path *field.Path) []Peer {
	forms := "namespaces, pods, nodes, networks and domainNames"
	if d == Ingress {
		forms = "namespaces and pods"
	} else if p.Kind == KindBaselinePolicy {
		forms = "namespaces, pods, nodes and networks"
	}
	if !f.allKnown(path) || !f.exactlyOne(path, forms, in.Namespaces != nil, in.Pods != nil, in.Nodes != nil, len(in.Networks) > 0, len(in.DomainNames) > 0) {
		return nil
	}
	switch {
	case in.Namespaces != nil || in.Pods != nil:
		return []Peer{{Pods: f.clusterPods(in.Namespaces, in.Pods, path)}}
	case in.Nodes != nil:
		return []Peer{{Nodes: f.selector(in.Nodes, path.Child("nodes"))}}
	case len(in.DomainNames) > 0 && action != Accept:
		f.add(field.Forbidden(path.Child("domainNames"), "only an "+p.actionName(Accept)+" rule may name domains"))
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

var domainLabel = regexp.MustCompile(`^[a-z0-9_]([a-z0-9_-]*[a-z0-9])?$`)

func (f *faults) domain(text string, path *field.Path) string {
	name := CanonicalName(text)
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
	}
	return f.namedClusterPort(in.DestinationNamedPort, onlyPods, path.Child("destinationNamedPort"))
}

func (f *faults) namedClusterPort(name string, onlyPods bool, path *field.Path) Port {
	switch {
	case !onlyPods:
		f.add(field.Forbidden(path, "nodes, networks and domains have no named ports"))
	case !f.stored || name == "":
		f.portName(name, path)
	}
	return Port{Name: name}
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
