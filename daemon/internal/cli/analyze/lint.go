package analyze

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// Check names a kind of mistake.
type Check string

// The checks.
const (
	CheckDNS       Check = "dns-blocked"
	CheckSelector  Check = "selects-nothing"
	CheckPortName  Check = "undeclared-port"
	CheckOneSided  Check = "one-sided"
	CheckShadowed  Check = "shadowed"
	CheckSplitPeer Check = "split-peer"
)

// Checks lists them all.
var Checks = []Check{CheckDNS, CheckSelector, CheckPortName, CheckOneSided, CheckShadowed, CheckSplitPeer}

// Finding is a likely mistake in a policy.
type Finding struct {
	Check Check `json:"check"`
	// Namespace is empty for a ClusterNetworkPolicy.
	Namespace string `json:"namespace"`
	Policy    string `json:"policy"`
	// Path is the place in the policy's spec, such as ingress[0].from[1].
	Path    string `json:"path"`
	Message string `json:"message"`
}

// Report is what Lint found.
type Report struct {
	Findings []Finding `json:"findings"`
	Notes    []string  `json:"notes"`
}

type linter struct {
	Report
	state     *model.State
	dns       DNS
	opts      Options
	evaluator *evaluator
	policies  []*model.Policy
	workloads []*End
}

// Lint looks for likely mistakes. It takes policies in audit mode as enforced,
// since they are meant to be.
func Lint(ctx context.Context, s *model.State, dns DNS, opts Options) (*Report, error) {
	l := &linter{Report: Report{[]Finding{}, []string{}}, state: s.Clone(), dns: dns, opts: opts, policies: policiesInOrder(s)}
	hasPods := len(podsByWorkload(s)) > 0
	assumed := map[model.Key]*model.Pod{}
	if pod := dns.assumedPod(s); pod != nil {
		assumed[pod.Key] = pod
		l.Notes = append(l.Notes, fmt.Sprintf("no pod matches %s, so one without an address is assumed; --dns names another resolver", dns))
	}
	if !hasPods {
		l.Notes = append(l.Notes, fmt.Sprintf("there are no pods or workloads, so %s, %s and %s were not checked", CheckSelector, CheckPortName, CheckOneSided))
		for _, p := range l.policies {
			if pod := podSelectedBy(p); pod != nil {
				assumed[pod.Key] = pod
			}
		}
	}
	l.state.Apply(model.Update{Pods: assumed})
	l.evaluator, l.workloads = newEvaluator(l.state, true), termsOf([]*model.State{l.state}).workloads()

	l.blockedDNS()
	l.shadowedRules()
	for at := range rulesOf(l.policies...) {
		l.splitPeer(at, hasPods)
	}
	if hasPods {
		for _, p := range l.policies {
			l.emptySelectors(p)
		}
		for at := range rulesOf(l.policies...) {
			l.undeclaredPorts(at)
		}
		if err := l.oneSidedRules(ctx); err != nil {
			return nil, err
		}
	}
	slices.SortStableFunc(l.Findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Policy, b.Policy), cmp.Compare(a.Path, b.Path))
	})
	return &l.Report, nil
}

// podSelectedBy makes up a pod that a NetworkPolicy selects.
func podSelectedBy(p *model.Policy) *model.Pod {
	set := labels.Set{}
	requirements, _ := p.Subject.Pods.Requirements()
	for _, r := range requirements {
		if values := r.ValuesUnsorted(); isOneOf(r) {
			set[r.Key()] = slices.Min(values)
		} else if r.Operator() == selection.Exists && !set.Has(r.Key()) {
			set[r.Key()] = ""
		}
	}
	if p.Namespace == "" {
		return nil
	}
	return &model.Pod{Key: model.Key{Namespace: p.Namespace, Name: "(" + selectorText(p.Subject.Pods, "any pod") + ")"}, Labels: set}
}

// report adds a finding. The DNS and one-sided checks filter by namespace
// themselves, since the policy at fault may be in another.
func (l *linter) report(check Check, p *model.Policy, path, format string, args ...any) {
	if check == CheckDNS || check == CheckOneSided || l.opts.covers(p.Namespace) {
		l.Findings = append(l.Findings, Finding{check, p.Namespace, p.Name, path, fmt.Sprintf(format, args...)})
	}
}

// some lists the first few names.
func some(names []string) string {
	const most = 3
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

func peerPath(at ruleAt, i int) string {
	return fmt.Sprintf("%s.%s[%d]", at.path(), [...]string{model.Ingress: "from", model.Egress: "to"}[at.dir], i)
}

// selects reports whether a selector matches a pod that is, or is not, on the host's network.
func (l *linter) selects(s *model.PodSelector, hostNetwork bool) bool {
	for pod := range l.state.Pods() {
		if pod.HostNetwork == hostNetwork && (s.Namespace == "" || s.Namespace == pod.Namespace) && s.Matches(l.state.Namespace(pod.Namespace), pod.Labels) {
			return true
		}
	}
	return false
}

func (l *linter) emptySelectors(p *model.Policy) {
	check := func(path string, s *model.PodSelector) {
		switch {
		case s.Namespace != "" && s.Pods.Empty(), l.selects(s, false):
			// A rule for a whole namespace is right even while that is empty.
		case l.selects(s, true):
			l.report(CheckSelector, p, path, "the only %s are on the host's network, where no selector matches", podsText(s))
		default:
			l.report(CheckSelector, p, path, "there are no %s", strings.TrimPrefix(podsText(s), "all "))
		}
	}
	if p.Namespace == "" {
		check("subject", &p.Subject)
	} else {
		check("podSelector", &p.Subject)
	}
	nodes := slices.Collect(l.state.Nodes())
	for at := range rulesOf(p) {
		for i, peer := range at.rule().Peers {
			if peer.Pods != nil {
				check(peerPath(at, i), peer.Pods)
			} else if peer.Nodes != nil && len(nodes) > 0 && !slices.ContainsFunc(nodes, func(n *model.Node) bool { return peer.Nodes.Matches(n.Labels) }) {
				l.report(CheckSelector, p, peerPath(at, i), "there are no %s", peerText(peer))
			}
		}
	}
}

func (l *linter) undeclaredPorts(at ruleAt) {
	rule := at.rule()
	if !slices.ContainsFunc(rule.Ports, func(p model.Port) bool { return p.Name != "" }) {
		return
	}
	var declared []model.NamedPort
	reachesPods := false
	for _, end := range l.workloads {
		for _, m := range end.members {
			a := l.evaluator.bind(m)
			if at.dir == model.Ingress && slices.Contains(a.policies, at.policy) ||
				at.dir == model.Egress && policy.PeersMatch(l.state, query(a, a), at.dir, rule) {
				declared, reachesPods = appendNew(declared, a.receiver.Pod.Ports...), true
			}
		}
	}
	// A selector that matches nothing has a finding of its own.
	if !reachesPods && (at.dir == model.Ingress || slices.ContainsFunc(rule.Peers, func(p model.Peer) bool { return p.Pods != nil })) {
		return
	}
	names := []string{}
	for _, d := range declared {
		names = appendNew(names, d.Name+"/"+d.Protocol.String())
	}
	for _, port := range rule.Ports {
		if port.Name != "" && !slices.ContainsFunc(declared, func(d model.NamedPort) bool {
			return d.Name == port.Name && (port.Protocol == 0 || port.Protocol == d.Protocol)
		}) {
			l.report(CheckPortName, at.policy, at.path(), "no destination pod declares the port %s; they declare %s", policy.PortText(port), cmp.Or(some(names), "none"))
		}
	}
}

// splitPeer finds a namespaceSelector and a podSelector that an extra dash has made two peers.
func (l *linter) splitPeer(at ruleAt, hasPods bool) {
	peers := at.rule().Peers
	for i := 1; i < len(peers); i++ {
		namespaces, pods := peers[i-1].Pods, peers[i].Pods
		if namespaces == nil || pods == nil {
			continue
		}
		if namespaces.Namespace != "" {
			namespaces, pods = pods, namespaces
		}
		if namespaces.Namespace != "" || !namespaces.Pods.Empty() || pods.Namespace == "" || pods.Pods.Empty() {
			continue
		}
		// Two peers make sense if such pods exist in the policy's namespace and not in the selected ones.
		joined := &model.PodSelector{Namespaces: namespaces.Namespaces, Pods: pods.Pods}
		if !hasPods || l.selects(joined, false) || !l.selects(pods, false) {
			l.report(CheckSplitPeer, at.policy, peerPath(at, i), "these are two peers, %s and %s; for %s, remove the second dash",
				podsText(namespaces), podsText(pods), podsText(joined))
		}
	}
}
