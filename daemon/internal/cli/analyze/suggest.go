package analyze

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// Suggestion is a set of policies that allow what was recorded, DNS, and no more.
type Suggestion struct {
	// Policies are in an order that is safe to apply them in.
	Policies []SuggestedPolicy
	// Warnings say where the policies allow less or more than that.
	Warnings []string
	Notes    []string
}

// SuggestedPolicy is a policy and, for each of its rules, some lines on the connections that led to it.
type SuggestedPolicy struct {
	*v1alpha1.LatchNetworkPolicy
	EgressEvidence, IngressEvidence [][]string `json:"-"`
}

// SuggestOptions say what to write policies for.
type SuggestOptions struct {
	// Namespaces is empty for all that have a recorded connection.
	Namespaces []string
	DNS        DNS
	// IncludeDenied also allows the connections that policy denied.
	IncludeDenied bool
	// Latch allows the peers that only a LatchNetworkPolicy has.
	Latch bool
}

type suggester struct {
	addressFacts
	state      *model.State
	dns        DNS
	workloads  map[model.Key][]*model.Pod
	order      []model.Key
	byWorkload map[model.Key]*target
	bySelector map[string]*target
	byName     map[string]*target
	latch      bool
	// dnsPods and dnsClients are the peers of the rules for DNS. The first may be nil.
	dnsPods, dnsClients *target

	policies        []SuggestedPolicy
	warnings, notes map[string]bool
}

// Suggest writes policies for the workloads of some namespaces. The records name pods; s has their labels.
func Suggest(s *model.State, r *Recording, opts SuggestOptions) (*Suggestion, error) {
	g := newSuggester(s, r, opts.DNS)
	g.latch = opts.Latch
	chosen := func(p *party) bool {
		return p.named() && (len(opts.Namespaces) == 0 || slices.Contains(opts.Namespaces, p.namespace))
	}
	recorded, denied, early := map[string]bool{}, 0, 0
	take := func(c sighting) {
		switch {
		case !chosen(c.from) && !chosen(c.to):
		case c.to.kind == adminv1.KindExternal && r.services[c.sockets.to]:
			early += c.seen.count
		case c.denied && !opts.IncludeDenied:
			denied += c.seen.count
		default:
			for _, p := range []*party{c.from, c.to} {
				recorded[p.namespace] = recorded[p.namespace] || chosen(p)
			}
			g.add(c)
		}
	}
	for sockets, c := range r.all() {
		from, to := c.ends()
		one := sighting{sockets: sockets, seen: c.seen(), denied: c.denied(), domain: r.origins[sockets].domain}
		one.from, one.to = g.identify(from, sockets.from.Addr(), one.seen), g.identify(to, sockets.to.Addr(), one.seen)
		if opts.Latch && !one.to.named() {
			one.dialled = cmp.Or(s.ServiceAt(r.origins[sockets].service), &model.Service{}).Key
		}
		take(one)
	}
	for _, c := range distinct(r.Reports) {
		if one, usable := g.fromReport(c); usable {
			take(one)
		}
	}
	namespaces, err := g.namespaces(opts.Namespaces, recorded)
	if err != nil {
		return nil, err
	}
	resolvers := g.resolvers()
	for _, namespace := range namespaces {
		g.write(namespace, g.subjects(namespace, resolvers))
	}
	if denied > 0 {
		g.note("denied connections (%d) are left out; --include-denied allows them", denied)
	}
	if early > 0 {
		g.note("connections to a Service that kube-proxy did not know yet (%d) are left out", early)
	}
	g.reportAddresses()
	return &Suggestion{g.policies, slices.Sorted(maps.Keys(g.warnings)), slices.Sorted(maps.Keys(g.notes))}, nil
}

func newSuggester(s *model.State, r *Recording, dns DNS) *suggester {
	g := &suggester{
		addressFacts: newAddressFacts(s, r), state: s, dns: dns,
		workloads: recurringWorkloads(s), byWorkload: map[model.Key]*target{}, bySelector: map[string]*target{}, byName: map[string]*target{},
		warnings: map[string]bool{}, notes: map[string]bool{},
	}
	g.order = slices.SortedFunc(maps.Keys(g.workloads), model.Key.Compare)
	g.dnsClients = g.pods("DNS clients", "", &metav1.LabelSelector{})
	if dns.hasPods(s) || dns.assumedPod(s) != nil {
		g.dnsPods = g.pods("DNS", dns.namespace, &metav1.LabelSelector{MatchLabels: dns.labels})
	}
	return g
}

func (g *suggester) warn(format string, args ...any) { g.warnings[fmt.Sprintf(format, args...)] = true }

func (g *suggester) note(format string, args ...any) { g.notes[fmt.Sprintf(format, args...)] = true }

// namespaces returns those that get policies. One without a recorded connection would be cut off.
func (g *suggester) namespaces(asked []string, recorded map[string]bool) ([]string, error) {
	for _, namespace := range asked {
		if !recorded[namespace] {
			return nil, fmt.Errorf("no allowed connection of namespace %q was recorded, so there is nothing to base a policy on", namespace)
		}
	}
	if len(asked) > 0 {
		return slices.Compact(slices.Sorted(slices.Values(asked))), nil
	}
	var active, quiet []string
	for _, key := range g.order {
		if recorded[key.Namespace] {
			active = append(active, key.Namespace)
		} else {
			quiet = append(quiet, key.Namespace)
		}
	}
	if len(active) == 0 {
		return nil, errors.New("no allowed connection was recorded, so there is nothing to base a policy on")
	}
	if len(quiet) > 0 {
		g.note("these namespaces have no recorded connection, and get no policy: %s", some(slices.Compact(quiet)))
	}
	return slices.Compact(active), nil
}

// subjects returns the workloads of a namespace that get a policy, each with its rules for DNS.
func (g *suggester) subjects(namespace string, resolvers []*target) (subjects []*target) {
	for _, key := range g.order {
		if key.Namespace == namespace && g.workload(key) != nil {
			subjects = appendNew(subjects, g.workload(key))
		}
	}
	var quiet []string
	for _, t := range subjects {
		if t.resolver {
			t.allow(model.Ingress, g.dnsClients, dnsPorts, evidence{})
		}
		for _, resolver := range resolvers {
			t.allow(model.Egress, resolver, dnsPorts, evidence{})
		}
		if !t.active() {
			quiet = append(quiet, t.String())
		}
	}
	if len(quiet) > 0 {
		g.note("these workloads have no recorded connection, so their policies allow none but DNS: %s", some(quiet))
	}
	return subjects
}

func (g *suggester) resolvers() (resolvers []*target) {
	addrs, onHost := g.dns.addrsIn(g.state)
	for _, addr := range addrs {
		if pod := g.state.Owner(addr).Pod; pod != nil {
			resolvers = append(resolvers, g.workload(cronJobOf(workloadKey(pod))))
			continue
		}
		// A cache on the node may answer at a Service's address, so that is allowed too.
		if svc := g.state.ServiceAt(addr); svc != nil && len(svc.Selector) > 0 {
			resolvers = append(resolvers, g.pods("DNS", svc.Namespace, &metav1.LabelSelector{MatchLabels: svc.Selector}))
		}
		resolvers = append(resolvers, g.address(&party{}, addr))
	}
	switch {
	case onHost && len(addrs) == 0:
		g.warn("DNS is not allowed: %s is on the host's network, at no known address; --dns takes one", g.dns)
	case onHost:
		g.note("DNS (%s) is on the host's network, so it is allowed by its nodes' present addresses", g.dns)
	}
	return slices.DeleteFunc(append(resolvers, g.dnsPods), func(t *target) bool { return t == nil })
}

func (g *suggester) add(c sighting) {
	s, source, destination, seen := c.sockets, c.from, c.to, c.seen
	if source == destination && source.named() && source.workload == "" {
		return // NetworkPolicy never isolates a pod from itself, but a replica may reach another next time.
	}
	from, to := g.party(source, s.from.Addr()), g.party(destination, s.to.Addr())
	switch {
	case from == nil || to == nil:
	case from.selector != nil && (to.resolver || to.wholeNamespace && to.namespace == g.dns.namespace) && dnsPorts.Contains(s.protocol, s.to.Port()):
		from.allow(model.Egress, g.dnsPods, nil, seen)
		to.allow(model.Ingress, g.dnsClients, nil, seen)
	case !policy.HasPorts(s.protocol) || s.to.Port() == 0:
		g.warn("protocol %s from %s to %s is left out: only a rule for every port could allow it", s.protocol, source.name(s.from), destination.name(s.to))
	default:
		if to.selector == nil && g.isAPIServer(s) {
			c.dialled = apiServiceKey
		}
		if c.dialled == apiServiceKey && !g.latch && s.to.Addr().IsValid() {
			to = g.apiServerAt(s.to.Addr())
		} else if c.latestAddr && !g.latch {
			g.warn("%s is allowed only at %s: a report keeps just a domain's latest address; --kind LatchNetworkPolicy allows it by name", c.domain, s.to.Addr())
		}
		from, to = g.namedNode(from, source, s.from.Addr()), g.named(to, c)
		for _, t := range []*target{from, to} {
			if t.wholeNamespace {
				g.warn("all pods of namespace %s are allowed: their labels are unknown to you, so ask its owner for a podSelector", t.namespace)
			}
		}
		ports := portRange(s.protocol, s.to.Port(), s.to.Port())
		from.allow(model.Egress, to, ports, seen)
		to.allow(model.Ingress, from, ports, seen)
	}
}

func cronJobOf(workload model.Key) model.Key {
	return model.Key{Namespace: workload.Namespace, Name: model.Recurring(workload.Name)}
}

func (p *party) workloadKey() model.Key {
	return cronJobOf(model.Key{Namespace: p.namespace, Name: cmp.Or(p.workload, p.pod)})
}

func (p *party) name(socket netip.AddrPort) string {
	if p.named() {
		return p.workloadKey().String()
	}
	return socket.Addr().String()
}

// party returns nil, with a warning, for an end that no rule can name.
func (g *suggester) party(p *party, addr netip.Addr) *target {
	switch {
	case p.network.IsValid():
		g.warn("%s is allowed as a whole: the report has too many of its addresses to list them", p.network)
		return g.intern(&target{about: p.network.String(), peer: &v1alpha1.PolicyPeer{NetworkPolicyPeer: blockPeer(p.network)}})
	case !p.named():
		return g.address(p, addr)
	case !g.state.Sight.Sees(p.namespace) || p.workload == v1alpha1.Any:
		t := g.pods("namespace "+p.namespace, p.namespace, &metav1.LabelSelector{})
		t.wholeNamespace = true
		return t
	}
	key := p.workloadKey()
	if pod := g.state.Pod(model.Key{Namespace: p.namespace, Name: p.pod}); pod != nil && g.workloads[key] == nil {
		key = cronJobOf(workloadKey(pod))
	}
	switch {
	case g.workloads[key] != nil:
		return g.workload(key)
	case strings.HasPrefix(key.Name, "CronJob/"):
		g.warn("the connections of %s are left out: its Jobs are gone, so its labels are unknown; they are read from an API server or -f, but not from a daemon", key)
	default:
		g.warn("the connections of %s are left out: it is not in the cluster, so its labels are unknown", key)
	}
	return nil
}

func (g *suggester) workload(key model.Key) *target {
	if t, known := g.byWorkload[key]; known {
		return t
	}
	var others []*model.Pod
	for _, other := range g.order {
		if other.Namespace == key.Namespace && other != key {
			others = append(others, g.workloads[other]...)
		}
	}
	selector, alike := explain.StableSelector(g.workloads[key], others)
	if selector == nil {
		g.byWorkload[key] = nil
		g.warn("%s is allowed nothing: its pods share no stable label to select them by", key)
		return nil
	}
	for label := range selector.MatchLabels {
		if explain.ReleaseLabels[label] {
			g.warn("%s is selected by the label %s, which its next release may change", key, label)
		}
	}
	for _, pod := range alike {
		g.warn("%s gets the same access as %s: no stable label tells them apart", cronJobOf(workloadKey(pod)), key)
	}
	t := g.pods("", key.Namespace, selector)
	t.workloads = append(t.workloads, key)
	slices.SortFunc(t.workloads, model.Key.Compare)
	t.resolver = !slices.ContainsFunc(g.workloads[key], func(p *model.Pod) bool { return !g.dns.servedBy(p) })
	g.byWorkload[key] = t
	return t
}

func (g *suggester) pods(about, namespace string, selector *metav1.LabelSelector) *target {
	text := namespace + "/" + selector.String()
	g.bySelector[text] = cmp.Or(g.bySelector[text], &target{about: about, namespace: namespace, selector: selector})
	return g.bySelector[text]
}

// write adds a namespace's policies. The one that denies the rest comes last.
func (g *suggester) write(namespace string, subjects []*target) {
	const denyName = "suggested-default-deny"
	taken := map[string]bool{denyName: true}
	nameOf := func(t *target) string { return withoutKind(t.workloads[0]).Name }
	slices.SortStableFunc(subjects, func(a, b *target) int { return cmp.Compare(nameOf(a), nameOf(b)) })
	for _, t := range subjects {
		stem := explain.PolicyName("suggested", nameOf(t))
		name := stem
		for n := 2; taken[name]; n++ {
			name = fmt.Sprintf("%s-%d", stem, n)
		}
		taken[name] = true
		g.policies = append(g.policies, t.policy(name))
		g.checkNodePorts(t)
		g.noteScatteredPorts(t)
	}
	g.policies = append(g.policies, (&target{namespace: namespace, selector: &metav1.LabelSelector{}}).policy(denyName))

	var others []string
	for _, p := range policiesInOrder(g.state) {
		if p.Namespace == namespace && !taken[p.Name] && len(p.Sides[model.Ingress].Rules)+len(p.Sides[model.Egress].Rules) > 0 {
			others = append(others, p.String())
		}
	}
	if len(others) > 0 {
		g.note("these policies still allow their own traffic: %s", some(others))
	}
}

// noteScatteredPorts leaves a wider range to the user, since the ports may as well be those of a scan.
func (g *suggester) noteScatteredPorts(t *target) {
	const many = 100
	for _, needs := range t.needs {
		for peer, n := range needs {
			if ports := n.ports(); len(ports) > many {
				whole := Ports{{ports[0].start, ports[len(ports)-1].end}}
				g.note("the rule of %s for %s has %d separate ports or ranges; if they are picked at random, allow %s instead", t, peer, len(ports), whole)
			}
		}
	}
}
