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
	"k8s.io/apimachinery/pkg/util/validation"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// Suggestion is a set of policies that allow what was recorded, DNS, and no more.
type Suggestion struct {
	// Policies are in an order that is safe to apply them in.
	Policies []*networkingv1.NetworkPolicy
	// Warnings say where the policies allow less or more than that.
	Warnings []string
	Notes    []string
}

// SuggestOptions say what to write policies for.
type SuggestOptions struct {
	Namespaces []string
	DNS        DNS
	// IncludeDenied also allows the connections that policy refused.
	IncludeDenied bool
}

// target is what a rule can name: pods by their labels, or an address.
// Workloads that have the same selector share one.
type target struct {
	name      string
	namespace string
	selector  *metav1.LabelSelector
	addr      netip.Addr
	// resolver marks the pods that serve DNS.
	resolver bool
	// needs is by direction, then peer.
	needs [2]map[*target]Ports
}

func (t *target) allow(dir cluster.Direction, peer *target, ports Ports) {
	if t.needs[dir] == nil {
		t.needs[dir] = map[*target]Ports{}
	}
	t.needs[dir][peer] = t.needs[dir][peer].union(ports)
}

type suggester struct {
	Suggestion
	state      *cluster.State
	dns        DNS
	workloads  map[cluster.Key][]*cluster.Pod
	order      []cluster.Key
	byWorkload map[cluster.Key]*target
	byText     map[string]*target
}

// Suggest writes policies for the workloads of some namespaces. The records name pods; s has their labels.
func Suggest(s *cluster.State, r *Recording, opts SuggestOptions) (*Suggestion, error) {
	g := &suggester{state: s, dns: opts.DNS, workloads: podsByWorkload(s), byWorkload: map[cluster.Key]*target{}, byText: map[string]*target{}}
	g.order = slices.SortedFunc(maps.Keys(g.workloads), compareKeys)
	chosen := func(p *adminv1.Party) bool { return slices.Contains(opts.Namespaces, p.Namespace) }
	subjects := g.subjects(opts)
	recorded, denied := map[string]bool{}, 0
	for sockets, c := range r.connections {
		switch {
		case !chosen(c.from) && !chosen(c.to):
		case c.to.Kind == adminv1.KindExternal && r.services[sockets.to.String()]:
			// A Service that was dialled before kube-proxy knew of it is no outside address.
		case (c.refusedEgress || c.refusedIngress) && !opts.IncludeDenied:
			denied++
		default:
			recorded[c.from.Namespace], recorded[c.to.Namespace] = true, true
			g.add(sockets, c)
		}
	}
	for _, namespace := range slices.Compact(slices.Sorted(slices.Values(opts.Namespaces))) {
		if !recorded[namespace] {
			return nil, fmt.Errorf("no allowed connection of namespace %q was recorded, so there is nothing to go by", namespace)
		}
		g.write(namespace, subjects)
	}
	if denied > 0 {
		g.Notes = append(g.Notes, fmt.Sprintf("denied connections (%d) are left out; --include-denied allows them", denied))
	}
	slices.Sort(g.Warnings)
	return &g.Suggestion, nil
}

func (g *suggester) warn(format string, args ...any) {
	g.Warnings = appendNew(g.Warnings, fmt.Sprintf(format, args...))
}

// subjects returns the workloads that get a policy, each with its right to DNS.
func (g *suggester) subjects(opts SuggestOptions) []*target {
	var resolver *target
	if opts.DNS.addr.IsValid() {
		resolver = g.address(opts.DNS.addr)
	} else if opts.DNS.namespace != "" {
		resolver = g.pods("DNS", opts.DNS.namespace, &metav1.LabelSelector{MatchLabels: opts.DNS.labels})
	}
	var subjects []*target
	for _, key := range g.order {
		if !slices.Contains(opts.Namespaces, key.Namespace) {
			continue
		}
		t := g.workload(key)
		if t == nil {
			continue
		}
		if subjects = appendNew(subjects, t); t.resolver {
			t.name = withoutKind(key).Name
			t.allow(cluster.Ingress, g.pods("", "", &metav1.LabelSelector{}), dnsPorts)
		}
		if resolver != nil {
			t.allow(cluster.Egress, resolver, dnsPorts)
		}
	}
	slices.SortStableFunc(subjects, func(a, b *target) int { return cmp.Compare(a.name, b.name) })
	return subjects
}

func (g *suggester) add(s sockets, c *recorded) {
	if c.from.Kind == adminv1.KindPod && c.from.Namespace == c.to.Namespace && c.from.Pod == c.to.Pod && c.from.Workload == "" {
		return // NetworkPolicy never parts a pod from itself, but a replica may reach another next time.
	}
	from, to := g.party(c.from, s.from.Addr()), g.party(c.to, s.to.Addr())
	switch {
	case from == nil || to == nil:
	case from.selector != nil && to.resolver && dnsPorts.Contains(s.protocol, s.to.Port()):
		// Both ends have a rule for DNS already.
	case !policy.HasPorts(s.protocol) || s.to.Port() == 0:
		g.warn("protocol %s from %s to %s is left out: only a rule for every port could allow it", s.protocol, from, to)
	default:
		ports := portRange(s.protocol, s.to.Port(), s.to.Port())
		from.allow(cluster.Egress, to, ports)
		to.allow(cluster.Ingress, from, ports)
	}
}

func (t *target) String() string { return cluster.Key{Namespace: t.namespace, Name: t.name}.String() }

func (g *suggester) party(p *adminv1.Party, addr netip.Addr) *target {
	if p.Kind != adminv1.KindPod {
		return g.address(addr)
	}
	key := cluster.Key{Namespace: p.Namespace, Name: cmp.Or(p.Workload, p.Pod)}
	if pod := g.state.Pod(cluster.Key{Namespace: p.Namespace, Name: p.Pod}); pod != nil && g.workloads[key] == nil {
		key = workloadKey(pod)
	}
	if g.workloads[key] == nil {
		key = g.cronJobOf(key)
	}
	if g.workloads[key] == nil {
		g.warn("the connections of %s are left out: it is not in the cluster, so its labels are unknown", key)
		return nil
	}
	return g.workload(key)
}

// cronJobOf finds another run, or the template, of a scheduled Job that is gone.
func (g *suggester) cronJobOf(job cluster.Key) cluster.Key {
	stem := strings.TrimRight(job.Name, "0123456789")
	if !strings.HasPrefix(stem, "Job/") || !strings.HasSuffix(stem, "-") {
		return job
	}
	for _, key := range g.order {
		if key.Namespace == job.Namespace && (key.Name+"-" == "Cron"+stem || strings.TrimRight(key.Name, "0123456789") == stem) {
			return key
		}
	}
	return job
}

func (g *suggester) workload(key cluster.Key) *target {
	if t, known := g.byWorkload[key]; known {
		return t
	}
	var rivals []*cluster.Pod
	for _, other := range g.order {
		if other.Namespace == key.Namespace && other != key {
			rivals = append(rivals, g.workloads[other]...)
		}
	}
	selector, alike := stableSelector(g.workloads[key], rivals)
	if g.byWorkload[key] = nil; selector == nil {
		g.warn("%s is allowed nothing: its pods share no lasting label to select them by", key)
		return nil
	}
	for _, label := range slices.Sorted(maps.Keys(selector.MatchLabels)) {
		if releaseLabels[label] {
			g.warn("%s is selected by the label %s, which its next release may change", key, label)
		}
	}
	for _, rival := range alike {
		if other := workloadKey(rival); g.cronJobOf(other) != g.cronJobOf(key) {
			g.warn("%s gets the rights of %s: no lasting label tells them apart", other, key)
		}
	}
	t := g.pods(withoutKind(key).Name, key.Namespace, selector)
	t.resolver = !slices.ContainsFunc(g.workloads[key], func(p *cluster.Pod) bool { return !g.dns.servedBy(p) })
	g.byWorkload[key] = t
	return t
}

func (g *suggester) pods(name, namespace string, selector *metav1.LabelSelector) *target {
	return g.intern(namespace+"/"+selector.String(), &target{name: name, namespace: namespace, selector: selector})
}

func (g *suggester) address(addr netip.Addr) *target {
	return g.intern(addr.String(), &target{name: addr.String(), addr: addr})
}

func (g *suggester) intern(text string, t *target) *target {
	g.byText[text] = cmp.Or(g.byText[text], t)
	return g.byText[text]
}

// write adds a namespace's policies. The one that denies the rest comes last.
func (g *suggester) write(namespace string, subjects []*target) {
	const denyName = "suggested-default-deny"
	taken := map[string]bool{denyName: true}
	for _, t := range subjects {
		if t.namespace != namespace {
			continue
		}
		stem := policyStem(t.name)
		name := stem
		for n := 2; taken[name]; n++ {
			name = fmt.Sprintf("%s-%d", stem, n)
		}
		taken[name] = true
		g.Policies = append(g.Policies, t.policy(name))
	}
	g.Policies = append(g.Policies, (&target{namespace: namespace, selector: &metav1.LabelSelector{}}).policy(denyName))

	var others []string
	for _, p := range policiesInOrder(g.state) {
		if p.Namespace == namespace && !taken[p.Name] && len(p.Sides[cluster.Ingress].Rules)+len(p.Sides[cluster.Egress].Rules) > 0 {
			others = append(others, p.String())
		}
	}
	if len(others) > 0 {
		g.Notes = append(g.Notes, "these policies go on allowing what they do: "+some(others))
	}
}

// policyStem makes a valid name of any workload's, with room for a number after it.
func policyStem(workload string) string {
	words := strings.FieldsFunc("suggested-"+strings.ToLower(workload), func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') })
	stem := strings.Join(words, "-")
	return strings.TrimRight(stem[:min(len(stem), validation.DNS1123SubdomainMaxLength-10)], "-")
}

func (t *target) policy(name string) *networkingv1.NetworkPolicy {
	p := &networkingv1.NetworkPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: networkingv1.SchemeGroupVersion.String(), Kind: "NetworkPolicy"},
		ObjectMeta: metav1.ObjectMeta{Namespace: t.namespace, Name: name},
		Spec: networkingv1.NetworkPolicySpec{
			PodSelector: *t.selector,
			PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress},
		},
	}
	for _, rule := range t.rules(cluster.Ingress) {
		p.Spec.Ingress = append(p.Spec.Ingress, networkingv1.NetworkPolicyIngressRule{From: rule.To, Ports: rule.Ports})
	}
	p.Spec.Egress = t.rules(cluster.Egress)
	return p
}

// rules has one rule for each set of ports, with all the peers that need just those.
func (t *target) rules(dir cluster.Direction) []networkingv1.NetworkPolicyEgressRule {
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
