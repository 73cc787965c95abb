package analyze

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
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
	// IncludeDenied also allows the connections that policy denied.
	IncludeDenied bool
}

type suggester struct {
	Suggestion
	state      *model.State
	dns        DNS
	workloads  map[model.Key][]*model.Pod
	order      []model.Key
	byWorkload map[model.Key]*target
	byText     map[string]*target
}

// Suggest writes policies for the workloads of some namespaces. The records name pods; s has their labels.
func Suggest(s *model.State, r *Recording, opts SuggestOptions) (*Suggestion, error) {
	g := &suggester{state: s, dns: opts.DNS, workloads: podsByWorkload(s), byWorkload: map[model.Key]*target{}, byText: map[string]*target{}}
	g.order = slices.SortedFunc(maps.Keys(g.workloads), compareKeys)
	chosen := func(p *party) bool { return slices.Contains(opts.Namespaces, p.namespace) }
	subjects := g.subjects(opts)
	recorded, denied := map[string]bool{}, 0
	for sockets, c := range r.connections {
		switch {
		case !chosen(c.from) && !chosen(c.to):
		case c.to.kind == adminv1.KindExternal && r.services[sockets.to.String()]:
			// A Service that was dialled before kube-proxy knew of it is not an external address.
		case (c.deniedEgress || c.deniedIngress) && !opts.IncludeDenied:
			denied++
		default:
			recorded[c.from.namespace], recorded[c.to.namespace] = true, true
			g.add(sockets, c)
		}
	}
	for _, namespace := range slices.Compact(slices.Sorted(slices.Values(opts.Namespaces))) {
		if !recorded[namespace] {
			return nil, fmt.Errorf("no allowed connection of namespace %q was recorded, so there is nothing to base a policy on", namespace)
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

// subjects returns the workloads that get a policy, each with its rules for DNS.
func (g *suggester) subjects(opts SuggestOptions) []*target {
	resolvers := g.resolvers()
	var subjects []*target
	for _, key := range g.order {
		if !slices.Contains(opts.Namespaces, key.Namespace) {
			continue
		}
		t := g.workload(key)
		if t == nil {
			continue
		}
		subjects = appendNew(subjects, t)
		if t.resolver {
			t.name = withoutKind(key).Name
			t.allow(model.Ingress, g.pods("", "", &metav1.LabelSelector{}), dnsPorts)
		}
		for _, resolver := range resolvers {
			t.allow(model.Egress, resolver, dnsPorts)
		}
	}
	slices.SortStableFunc(subjects, func(a, b *target) int { return cmp.Compare(a.name, b.name) })
	return subjects
}

func (g *suggester) resolvers() (resolvers []*target) {
	addrs, onHost := g.dns.addrsIn(g.state)
	for _, addr := range addrs {
		resolvers = append(resolvers, g.address(addr))
	}
	switch {
	case onHost && len(addrs) == 0:
		g.warn("DNS is not allowed: %s is on the host's network, at no known address; --dns takes one", g.dns)
	case onHost:
		g.Notes = append(g.Notes, fmt.Sprintf("DNS (%s) is on the host's network, so it is allowed by its nodes' present addresses", g.dns))
	}
	if g.dns.hasPods(g.state) || g.dns.assumedPod(g.state) != nil {
		resolvers = append(resolvers, g.pods("DNS", g.dns.namespace, &metav1.LabelSelector{MatchLabels: g.dns.labels}))
	}
	return resolvers
}

func (g *suggester) add(s sockets, c recorded) {
	if c.from.kind == adminv1.KindPod && c.from.namespace == c.to.namespace && c.from.pod == c.to.pod && c.from.workload == "" {
		return // NetworkPolicy never isolates a pod from itself, but a replica may reach another next time.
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
		from.allow(model.Egress, to, ports)
		to.allow(model.Ingress, from, ports)
	}
}

func (g *suggester) party(p *party, addr netip.Addr) *target {
	if p.kind != adminv1.KindPod {
		return g.address(addr)
	}
	key := model.Key{Namespace: p.namespace, Name: cmp.Or(p.workload, p.pod)}
	if pod := g.state.Pod(model.Key{Namespace: p.namespace, Name: p.pod}); pod != nil && g.workloads[key] == nil {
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
func (g *suggester) cronJobOf(job model.Key) model.Key {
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
	selector, alike := stableSelector(g.workloads[key], others)
	if selector == nil {
		g.byWorkload[key] = nil
		g.warn("%s is allowed nothing: its pods share no stable label to select them by", key)
		return nil
	}
	for _, label := range slices.Sorted(maps.Keys(selector.MatchLabels)) {
		if releaseLabels[label] {
			g.warn("%s is selected by the label %s, which its next release may change", key, label)
		}
	}
	for _, pod := range alike {
		if other := workloadKey(pod); g.cronJobOf(other) != g.cronJobOf(key) {
			g.warn("%s gets the same access as %s: no stable label tells them apart", other, key)
		}
	}
	t := g.pods(withoutKind(key).Name, key.Namespace, selector)
	t.resolver = !slices.ContainsFunc(g.workloads[key], func(p *model.Pod) bool { return !g.dns.servedBy(p) })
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
		if p.Namespace == namespace && !taken[p.Name] && len(p.Sides[model.Ingress].Rules)+len(p.Sides[model.Egress].Rules) > 0 {
			others = append(others, p.String())
		}
	}
	if len(others) > 0 {
		g.Notes = append(g.Notes, "these policies still allow their own traffic: "+some(others))
	}
}

// policyStem makes a valid name of any workload's, with room for a number after it.
func policyStem(workload string) string {
	words := strings.FieldsFunc("suggested-"+strings.ToLower(workload), func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') })
	stem := strings.Join(words, "-")
	return strings.TrimRight(stem[:min(len(stem), validation.DNS1123SubdomainMaxLength-10)], "-")
}
