package analyze

import (
	"cmp"
	"context"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// front is a Service, and one of its backends.
type front struct {
	service *End
	*backend
}

// listeners knows the ports that pods declare, or that Services send to them.
type listeners struct {
	fronts map[*member][]front
	ports  map[*member]Ports
}

func (l *linter) listeners() listeners {
	found := listeners{map[*member][]front{}, map[*member]Ports{}}
	for _, end := range l.ends {
		for _, b := range end.backends[l.cluster] {
			if len(b.ports) > 0 {
				found.fronts[b.member] = append(found.fronts[b.member], front{end, b})
				found.ports[b.member] = found.ports[b.member].union(b.targets(allPorts))
			}
		}
		for _, m := range end.members {
			for _, p := range l.declaredPorts(m) {
				found.ports[m] = found.ports[m].union(portRange(p.Protocol, p.Port, p.Port))
			}
		}
	}
	return found
}

func (l *linter) declaredPorts(m *member) []model.NamedPort {
	if !m.isPod() {
		return nil
	}
	return slices.Concat(l.Pod(m.pod).Ports, l.Origin(model.ObjectID{Kind: model.KindPod, Key: m.pod}).Ports)
}

// servicePorts finds rules for a port that none of their destinations listens on,
// where a Service shows which port was meant.
func (l *linter) servicePorts(elsewhere elsewhere) {
	listeners := l.listeners()
	for at := range rulesOf(l.policies...) {
		rule := at.rule()
		// The port may be meant for an address outside the cluster.
		leaves := at.dir == model.Egress && (rule.AnyPeer || slices.ContainsFunc(rule.Peers, func(p model.Peer) bool { return p.Pods == nil }))
		if rule.AnyPort || leaves || !l.opts.covers(at.policy.Namespace) || l.mayReachUnknownPods(at, elsewhere) {
			continue
		}
		named := numberedPorts(rule)
		unused := named
		var fronts []front
		for b := range l.destinations(at) {
			if len(unused) == 0 {
				break
			}
			unused, fronts = unused.minus(listeners.ports[b.member]), append(fronts, listeners.fronts[b.member]...)
		}
		if len(unused) == 0 {
			continue
		}
		slices.SortStableFunc(fronts, func(a, b front) int {
			return cmp.Or(cmp.Compare(a.service.Name, b.service.Name), model.Key.Compare(a.pod, b.pod))
		})
		if !l.namesServicePort(at, unused, fronts) && slices.Equal(unused, named) && !namesPorts(rule) {
			l.leavesServiceClosed(at, fronts)
		}
	}
}

// mayReachUnknownPods reports whether a rule's ports may be meant for pods that the files lack.
func (l *linter) mayReachUnknownPods(at ruleAt, elsewhere elsewhere) bool {
	unknown := func(s *model.PodSelector) bool {
		return !elsewhere.running && onlyNamespace(s) == "" || !l.selects(s, false) && elsewhere.mayHave(s)
	}
	if at.dir == model.Ingress {
		return unknown(&at.policy.Subject)
	}
	return slices.ContainsFunc(at.rule().Peers, func(p model.Peer) bool { return p.Pods != nil && unknown(p.Pods) })
}

// covers returns the ports of a destination that a rule matches.
func (l *linter) covers(rule *model.Rule, destination *member) Ports {
	ports := numberedPorts(rule)
	if destination.isPod() {
		for _, p := range l.Pod(destination.pod).Ports {
			if policy.PortsMatch(policy.Query{To: l.bound[destination].receiver, Protocol: p.Protocol, Port: p.Port}, rule) {
				ports = ports.union(portRange(p.Protocol, p.Port, p.Port))
			}
		}
	}
	return ports
}

func (l *linter) namesServicePort(at ruleAt, unused Ports, fronts []front) bool {
	for _, f := range fronts {
		if missed := f.targets(unused).minus(l.covers(at.rule(), f.member)); len(missed) > 0 {
			l.report(CheckServicePort, at.policy, at.path(), "%s is the port of %s, but policy sees the target port: write %s",
				f.dialled(missed).intersect(unused), f.service.Name, missed)
			return true
		}
	}
	return false
}

// leavesServiceClosed reports an ingress rule that was left behind when a Service's target port moved.
func (l *linter) leavesServiceClosed(at ruleAt, fronts []front) {
	if at.dir != model.Ingress || at.policy.Tier != model.TierNetworkPolicy || at.policy.Subject.Pods.Empty() {
		return
	}
	for _, f := range fronts {
		var admitted Ports
		for other := range rulesOf(l.bound[f.member].policies...) {
			if other.dir == model.Ingress && other.rule().Action == model.Accept {
				admitted = admitted.union(l.covers(other.rule(), f.member))
			}
		}
		// A Service's later ports, such as one for metrics, are often closed on purpose.
		if !admitted.has(f.ports[0].target) {
			l.report(CheckServicePort, at.policy, at.path(), "no pod here declares %s, and no rule admits %s, which %s targets",
				numberedPorts(at.rule()), f.targets(allPorts).minus(admitted), f.service.Name)
			return
		}
	}
}

// partialServices finds policies that let a client reach some backends of a
// Service and not others, so that its connections fail at random.
func (l *linter) partialServices(ctx context.Context) error {
	var clients, services []int
	for i, end := range l.ends {
		if end.Kind == KindWorkload {
			clients = append(clients, i)
		} else if len(end.backends[l.cluster]) > 1 && !l.Service(end.service).Headless {
			services = append(services, i)
		}
	}
	senders := l.grouping.setOf(model.Egress, clients)
	for _, service := range services {
		var partial []sample
		err := l.grouping.eachSample(ctx, senders, l.grouping.setOf(model.Ingress, []int{service}), func(s sample) {
			from, to := l.ends[s.from], l.ends[s.to]
			if (l.opts.covers(from.Namespace) || l.opts.covers(to.Namespace)) && len(l.splitCell(from, to).partial) > 0 {
				partial = append(partial, s)
			}
		})
		if err != nil {
			return err
		}
		if len(partial) > 0 {
			l.reportPartial(partial)
		}
	}
	return nil
}

// splitCell returns the cell of a client's first member that reaches only some backends, if one does.
func (l *linter) splitCell(from, to *End) cell {
	for _, sender := range from.members {
		if c := newCell(l.appendCases(nil, from, sender, to)); len(c.partial) > 0 {
			return c
		}
	}
	return cell{}
}

func (l *linter) reportPartial(pairs []sample) {
	slices.SortFunc(pairs, func(a, b sample) int { return a.from - b.from })
	var names []string
	total := 0
	for _, s := range pairs {
		names, total = append(names, l.ends[s.from].Name), total+s.count
	}
	service := l.ends[pairs[0].to]
	c := l.splitCell(l.ends[pairs[0].from], service)
	for _, one := range c.cases {
		targets := one.backend.targets(c.partial)
		for _, r := range slices.Concat(one.sides[model.Egress].decisions, one.sides[model.Ingress].decisions) {
			if denied := r.ports.intersect(targets); !r.Allowed && len(denied) > 0 {
				p, path := blamed(r)
				l.report(CheckServicePartial, p, path, "%s can reach only some backends of %s on %s: %s is denied on %s, %s",
					someOf(names, total), service.Name, c.partial, one.backend.member, denied, r.because())
				return
			}
		}
	}
}
