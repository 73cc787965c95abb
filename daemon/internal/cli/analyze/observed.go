package analyze

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

// Observed is one namespace's TrafficReport.
type Observed struct {
	Namespace   string                `json:"namespace"`
	Coverage    v1alpha1.Coverage     `json:"coverage"`
	Connections []v1alpha1.Connection `json:"connections"`
}

// distinct returns the reports' connections. One between two namespaces is taken from the
// sender's report, which knows what was dialled, and from the receiver's only if that has more to say.
func distinct(reports []Observed) (all []v1alpha1.Connection) {
	seen, copies := map[traffic.Key]bool{}, copiesIn(reports)
	for _, senders := range []bool{true, false} {
		for _, o := range reports {
			for _, c := range o.Connections {
				k := traffic.KeyOf(c)
				if (c.From.Namespace == o.Namespace) != senders || seen[k] {
					continue
				}
				// A namespace is told that the other allows what it only audits. Only its own later allow ends an audit.
				audit, audited := copies[copyKey{k.Edge, v1alpha1.VerdictAudit, !senders}]
				allow, allowed := copies[copyKey{k.Edge, v1alpha1.VerdictAllow, !senders}]
				if c.Verdict == v1alpha1.VerdictAllow && audited && audit.LastSeen.After(allow.LastSeen.Time) {
					continue
				}
				if c.Verdict == v1alpha1.VerdictAudit && !senders && allowed {
					c.Egress, c.Service, c.Domain = allow.Egress, allow.Service, allow.Domain
				}
				seen[k], all = true, append(all, c)
			}
		}
	}
	return all
}

// copyKey names the sender's or the receiver's copy of an entry between two namespaces.
type copyKey struct {
	edge    traffic.Edge
	verdict v1alpha1.Verdict
	senders bool
}

func copiesIn(reports []Observed) map[copyKey]v1alpha1.Connection {
	copies := map[copyKey]v1alpha1.Connection{}
	for _, o := range reports {
		for _, c := range o.Connections {
			if c.From.IsPod() && c.To.IsPod() && c.From.Namespace != c.To.Namespace {
				copies[copyKey{traffic.KeyOf(c).Edge, c.Verdict, c.From.Namespace == o.Namespace}] = c
			}
		}
	}
	return copies
}

// reportedKey returns the workloadKey of an end's pods.
func reportedKey(e v1alpha1.End) model.Key {
	return model.Key{Namespace: e.Namespace, Name: strings.TrimPrefix(e.Workload, "Pod/")}
}

// reportedAddr returns an end's address, or the first of its network.
func reportedAddr(e v1alpha1.End) netip.Addr {
	if network, err := netip.ParsePrefix(e.Address); err == nil {
		return network.Addr()
	}
	addr, _ := netip.ParseAddr(e.Address)
	return addr
}

// recurringWorkloads is podsByWorkload with a CronJob's Jobs as one.
func recurringWorkloads(s *model.State) map[model.Key][]*model.Pod {
	groups, workloads := podsByWorkload(s), map[model.Key][]*model.Pod{}
	for _, key := range slices.SortedFunc(maps.Keys(groups), model.Key.Compare) {
		workloads[cronJobOf(key)] = append(workloads[cronJobOf(key)], groups[key]...)
	}
	return workloads
}

// partiesOf returns what an end of a report can stand for now, and what is not known of that.
func partiesOf(s *model.State, workloads map[model.Key][]*model.Pod, e v1alpha1.End) (parties []model.Party, unread policy.Unread) {
	addr := reportedAddr(e)
	switch {
	case e.Node != "" && s.Node(e.Node) != nil:
		return []model.Party{{Addr: addr, Node: s.Node(e.Node)}}, unread
	case e.Node != "":
		return []model.Party{{Addr: addr, Node: &model.Node{Name: e.Node}}}, policy.Unread{Node: true}
	case !e.IsPod():
		return []model.Party{{Addr: addr}}, unread
	}
	for _, pod := range workloads[reportedKey(e)] {
		parties = append(parties, s.Parties(pod)...)
	}
	if parties == nil {
		return []model.Party{{Pod: &model.Pod{Key: reportedKey(e)}}}, policy.Unread{Pod: true}
	}
	return parties, unread
}

// unusedRules finds the rules of namespaces' own policies that no reported connection can have matched.
func (l *linter) unusedRules(o Observed) {
	workloads := recurringWorkloads(l.State)
	for at := range rulesOf(l.policies...) {
		if at.policy.Namespace != o.Namespace || len(l.subjects[at.policy]) == 0 {
			continue
		}
		if !slices.ContainsFunc(o.Connections, func(c v1alpha1.Connection) bool { return l.mayHaveUsed(workloads, c, at) }) {
			gaps := strings.Join(append([]string{""}, traffic.Gaps(o.Coverage)...), "; but ")
			l.report(CheckUnused, at.policy, at.path(), "no connection has matched it from %s%s", traffic.PeriodText(o.Coverage), gaps)
		}
	}
}

// mayHaveUsed errs towards true, since the finding invites the user to delete the rule.
func (l *linter) mayHaveUsed(workloads map[model.Key][]*model.Pod, c v1alpha1.Connection, at ruleAt) bool {
	own, other := c.From, c.To
	if at.dir == model.Ingress {
		own, other = other, own
	}
	if own.Namespace != at.policy.Namespace {
		return false
	}
	subjects, gone := partiesOf(l.State, workloads, own)
	subjects = slices.DeleteFunc(subjects, func(p model.Party) bool { return !gone.Pod && !at.policy.Subject.Pods.Matches(&p.Pod.Labels) })
	if len(subjects) == 0 {
		return false
	}
	peers, unread := partiesOf(l.State, workloads, other)
	rule, q := at.rule(), policy.Query{Protocol: protocolOf(c), Port: uint16(c.Port), Forwarded: true}
	if c.Domain != "" {
		q.Domains = []string{c.Domain}
	}
	unread.Port = c.EndPort != 0 && !c.Verdict.Stops()
	// Neither several peers nor a pod that has gone have labels to test.
	vague := strings.Contains(other.Address, "/") || other.Namespace == v1alpha1.Any || unread.Pod && l.Sight.Sees(other.Namespace)
	return slices.ContainsFunc(peers, func(peer model.Party) bool {
		q.From, q.To = subjects[0], peer
		if at.dir == model.Ingress {
			q.From, q.To = q.To, q.From
		}
		named := slices.ContainsFunc(rule.Peers, func(p model.Peer) bool { return p.Service != nil && p.Service.String() == c.Service })
		ports := policy.PortsMatch(q, rule) || namesPorts(rule) && (gone.Pod || unread.Pod)
		return ports && (vague || named || policy.PeersMatch(l.State, q, at.dir, rule)) || policy.Doubt(l.State, q, at.dir, rule, unread) != ""
	})
}

func protocolOf(c v1alpha1.Connection) model.Protocol {
	protocol, _ := model.ParseProtocol(c.Protocol) // no rule has the ports of one that is unknown
	return protocol
}

// openWorkloads finds the workloads that no policy isolates in some direction.
func (l *linter) openWorkloads() {
	workloads := recurringWorkloads(l.State)
	for _, key := range slices.SortedFunc(maps.Keys(workloads), model.Key.Compare) {
		pods := slices.DeleteFunc(workloads[key], func(pod *model.Pod) bool { return l.assumed[pod.Key] })
		var open []string
		for _, dir := range directions {
			hidden := l.Sight.Hides(key.Namespace, model.TierAdmin, dir) || l.Sight.Hides(key.Namespace, model.TierBaseline, dir)
			if slices.ContainsFunc(pods, func(pod *model.Pod) bool { return policy.Exposed(l.PoliciesFor(pod), dir) != policy.DefaultDeny }) {
				open = append(open, dir.String()+map[bool]string{true: " (unless a cluster-wide policy does)"}[hidden])
			}
		}
		if open == nil || !l.opts.covers(key.Namespace) {
			continue
		}
		kind, name, controlled := strings.Cut(key.Name, "/")
		if !controlled {
			kind, name = model.KindPod, key.Name
		}
		l.Findings = append(l.Findings, Finding{
			Check: CheckNotIsolated, Severity: Info, Kind: kind, Namespace: key.Namespace, Policy: name,
			Message: fmt.Sprintf("no policy isolates it for %s", strings.Join(open, " or ")),
		})
	}
}

// sightNotes say what an answer leaves out because the user may not read it.
func sightNotes(sight *model.Sight) (notes []string) {
	if sight == nil {
		return nil
	}
	own := strings.Join(sight.Namespaces, " and ")
	notes = append(notes, fmt.Sprintf("you may read only %s: the pods and policies of other namespaces are unknown, so for an end there, only the side in %[1]s is evaluated", own))
	for _, name := range sight.Namespaces {
		if scopes := sight.Hidden[name]; scopes != nil {
			notes = append(notes, fmt.Sprintf("cluster-wide policies that you may not read apply to %s (%s), and can change any of these verdicts", name, strings.Join(scopes, ", ")))
		}
	}
	return notes
}
