package analyze

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

type linter struct {
	Report
	*evaluator
	dns        DNS
	opts       Options
	ends       []*End
	grouping   *grouping
	suppressed int
}

// Lint looks for likely mistakes. It takes policies in audit mode as enforced,
// since they are meant to be.
func Lint(ctx context.Context, s *model.State, dns DNS, opts Options) (*Report, error) {
	l := &linter{Report: Report{[]Finding{}, []string{}}, dns: dns, opts: opts}
	c := newCluster(s)
	hasPods := slices.ContainsFunc(slices.Collect(s.Pods()), func(pod *model.Pod) bool { return !pod.HostNetwork })
	elsewhere := newElsewhere(s)
	if pod := dns.assumedPod(s); pod != nil {
		c.assume(pod)
		l.notef("no pod matches %s, so one without an address is assumed; --dns names another resolver", dns)
	}
	if !hasPods {
		l.notef("there are no pods or workloads, so %s, %s and %s were not checked", CheckSelector, CheckPortName, CheckOneSided)
		for p := range s.Policies() {
			if p.Namespace != "" {
				c.assume(podFor(p.Namespace, p.Subject.Pods))
			}
		}
	}
	l.ends = endsOf(c)
	resolvers := l.resolvers(c)
	l.evaluator = newEvaluator(c, slices.Concat(l.ends, resolvers), true)

	l.blockedDNS(resolvers)
	l.shadowedRules()
	l.serviceAddresses()
	l.servicePeers()
	for at := range rulesOf(l.policies...) {
		l.splitPeer(at, hasPods)
	}
	if hasPods {
		l.emptySelectors(elsewhere)
		for at := range rulesOf(l.policies...) {
			l.undeclaredPorts(at)
		}
		l.servicePorts(elsewhere)
		// A rule can be of use outside the chosen namespaces, so no pair is out of scope.
		l.grouping = newGrouping(l.ends, opts.scopeOf, 0, opts.narrowUpTo(l.ends), l.evaluator)
		if err := l.oneSidedRules(ctx); err != nil {
			return nil, err
		}
		if err := l.partialServices(ctx); err != nil {
			return nil, err
		}
		l.Notes = append(l.Notes, emptyServiceNotes(c, l.ends, opts)...)
	}
	if opts.Running {
		l.openWorkloads()
	}
	for _, o := range opts.Observed {
		l.unusedRules(o)
	}
	l.Notes = append(l.Notes, sightNotes(s.Sight)...)
	l.noteSuppressions()
	slices.SortStableFunc(l.Findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Policy, b.Policy), cmp.Compare(a.Path, b.Path))
	})
	return &l.Report, nil
}

func peerPath(at ruleAt, i int) string {
	return fmt.Sprintf("%s.%s[%d]", at.path(), policy.PeersField(at.dir), i)
}

// destinations yields the pods to which a rule's ports apply. One may come more than once.
func (l *linter) destinations(at ruleAt) iter.Seq[*boundMember] {
	lists := [][]*boundMember{l.subjects[at.policy]}
	if rule := at.rule(); at.dir == model.Egress && rule.AnyPeer {
		lists[0] = l.byAddr
	} else if at.dir == model.Egress {
		lists = nil
		for i := range rule.Peers {
			lists = append(lists, l.matching(&rule.Peers[i]).members)
		}
	}
	return func(yield func(*boundMember) bool) {
		for _, list := range lists {
			for _, b := range list {
				if b.isPod() && !yield(b) {
					return
				}
			}
		}
	}
}

// servicePeers finds the Service peers that allow nothing.
func (l *linter) servicePeers() {
	for at := range rulesOf(l.policies...) {
		rule := at.rule()
		for i, peer := range rule.Peers {
			if peer.Service == nil || !l.Sight.Sees(peer.Service.Namespace) {
				continue
			}
			svc, problem := l.Service(*peer.Service), l.ServiceProblem(rule, *peer.Service)
			targets := func(p model.ServicePort) bool {
				return p.TargetName != "" || possiblePorts(rule).Contains(p.Protocol, p.TargetPort)
			}
			switch {
			case svc == nil && !l.AllServices && l.Sight == nil && l.Members(peer.Service.Namespace).Count() == 0:
				l.notef("Service %s was not checked, since its namespace is not in the files", peer.Service)
			case problem != "":
				l.report(CheckSelector, at.policy, peerPath(at, i), "%s", problem)
			case len(svc.Selector) > 0 && len(svc.Ports) > 0 && !slices.ContainsFunc(svc.Ports, targets):
				l.report(CheckServicePort, at.policy, at.path(), "ports narrows by target port, and has none of Service %s, such as %d", svc.Key, svc.Ports[0].TargetPort)
			}
		}
	}
}

func (l *linter) undeclaredPorts(at ruleAt) {
	rule := at.rule()
	missing := slices.DeleteFunc(slices.Clone(rule.Ports), func(p model.Port) bool { return p.Name == "" })
	declared, reachesPods := map[string]bool{}, false
	for b := range l.destinations(at) {
		if len(missing) == 0 {
			return
		}
		reachesPods = true
		for _, d := range b.receiver.Pod.Ports {
			declared[d.Name+"/"+d.Protocol.String()] = true
			missing = slices.DeleteFunc(missing, func(p model.Port) bool { return d.Name == p.Name && (p.Protocol == 0 || p.Protocol == d.Protocol) })
		}
	}
	// A selector that matches nothing has a finding of its own.
	if !reachesPods && (at.dir == model.Ingress || slices.ContainsFunc(rule.Peers, func(p model.Peer) bool { return p.Pods != nil || p.Service != nil })) {
		return
	}
	for _, port := range missing {
		l.report(CheckPortName, at.policy, at.path(), "no destination pod declares the port %s; they declare %s",
			policy.PortText(port), cmp.Or(some(slices.Sorted(maps.Keys(declared))), "none"))
	}
}

// blamed returns the policy and the place in it that a denial is put down to.
func blamed(r portDecision) (*model.Policy, string) {
	if r.Reason == policy.ByRule {
		return r.Rule.Policy, r.at().path()
	}
	// A policy that has rules is the likelier place for one more.
	return slices.MaxFunc(r.Isolating, func(a, b *model.Policy) int {
		return cmp.Compare(len(a.Sides[r.dir].Rules), len(b.Sides[r.dir].Rules))
	}), r.dir.String()
}
