package analyze

import (
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// selects reports whether a selector matches a pod that is, or is not, on the host's network.
func (l *linter) selects(s *model.PodSelector, hostNetwork bool) bool {
	if !hostNetwork {
		return len(l.matching(&model.Peer{Pods: s}).members) > 0
	}
	return slices.ContainsFunc(l.selected(s), func(pod *model.Pod) bool { return pod.HostNetwork })
}

func (l *linter) emptySelectors(elsewhere elsewhere) {
	var unknown []string
	check := func(p *model.Policy, path string, s *model.PodSelector) {
		switch {
		case s.Namespace != "" && s.Pods.Empty(), l.selects(s, false):
			// A rule for a whole namespace is right even while that is empty.
		case l.selects(s, true):
			l.report(CheckSelector, p, path, "the only %s are on the host's network, where no selector matches", podsText(s))
		case elsewhere.mayHave(s):
			unknown = append(unknown, podsText(s))
		default:
			l.report(CheckSelector, p, path, "there are no %s", strings.TrimPrefix(podsText(s), "all "))
		}
	}
	nodes := slices.Collect(l.Nodes())
	for _, p := range l.policies {
		if !l.opts.covers(p.Namespace) {
			continue
		}
		if p.Namespace == "" {
			check(p, "subject", &p.Subject)
		} else {
			check(p, "podSelector", &p.Subject)
		}
		for at := range rulesOf(p) {
			for i, peer := range at.rule().Peers {
				if peer.Pods != nil {
					check(p, peerPath(at, i), peer.Pods)
				} else if peer.Nodes != nil && len(nodes) > 0 && !slices.ContainsFunc(nodes, func(n *model.Node) bool { return peer.Nodes.Matches(&n.Labels) }) {
					l.report(CheckSelector, p, peerPath(at, i), "there are no %s", peerText(peer))
				}
			}
		}
	}
	why := "an operator creates them or their namespace is not in the files"
	if l.Sight != nil {
		why = "you may not read their namespace"
	}
	l.Notes = append(l.Notes, noteOn("these were not checked, since "+why+": ", unknown)...)
}

// elsewhere knows which pods a set of manifests leaves to others to create.
type elsewhere struct {
	state *model.State
	// running is set if any pod has an address. The state is then a whole cluster's.
	running bool
	// namespaces has each that the state mentions, and is true for those with pods.
	namespaces map[string]bool
	resources  map[model.ObjectID]*model.Origin
}

func newElsewhere(s *model.State) elsewhere {
	e := elsewhere{state: s, namespaces: map[string]bool{}, resources: maps.Collect(s.CustomResources())}
	for ns := range s.Namespaces() {
		e.namespaces[ns.Name] = false
	}
	for pod := range s.Pods() {
		e.namespaces[pod.Namespace], e.running = true, e.running || len(pod.Claims) > 0
	}
	return e
}

// mayHave reports whether the pods of s may exist although the state lacks them.
func (e elsewhere) mayHave(s *model.PodSelector) bool {
	if name := onlyNamespace(s); e.state.Sight != nil && (name == "" || !e.state.Sight.Sees(name)) {
		return true
	}
	for id, origin := range e.resources {
		if s.Covers(e.state.Namespace(id.Namespace)) && mayCreate(id, origin, s.Pods) {
			return true
		}
	}
	if e.running || s.Namespace != "" {
		return false
	}
	wanted := labelsFor(s.Namespaces)
	for name, hasPods := range e.namespaces {
		if ns := e.state.Namespace(name); hasPods && s.Covers(ns) || misspells(wanted, ns.Labels) {
			return false
		}
	}
	return true
}

// misspells reports whether a wanted label is one letter from one in have.
func misspells(wanted labels.Set, have model.Labels) bool {
	for key, value := range wanted {
		if actual, ok := have.Lookup(key); ok && actual != value && model.Resembles(value, actual) {
			return true
		}
	}
	return false
}

// mayCreate reports whether a custom resource's operator is likely to create pods that s selects:
// s matches the labels that it asks for, names its kind, or names it in a label of the operator's domain.
func mayCreate(id model.ObjectID, origin *model.Origin, s labels.Selector) bool {
	if len(origin.PodLabels) > 0 && s.Matches(origin.PodLabels) {
		return true
	}
	kind, group, _ := strings.Cut(id.Kind, ".")
	parts := strings.Split(group, ".")
	domain := strings.Join(parts[max(len(parts)-2, 0):], ".")
	for key, value := range labelsFor(s) {
		prefix, _, _ := strings.Cut(key, "/")
		if strings.EqualFold(value, kind) || strings.HasSuffix(prefix, domain) && strings.HasPrefix(value, id.Name) {
			return true
		}
	}
	return false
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
