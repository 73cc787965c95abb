package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// MissKind is the part of a rule that did not match.
type MissKind uint8

// The kinds of miss.
const (
	// MissPort is the protocol or port.
	MissPort MissKind = iota
	// MissLabel is a label of the peer pod or node.
	MissLabel
	// MissNamespace is the peer pod's namespace or its labels.
	MissNamespace
	// MissAddress is a network or one of its exceptions.
	MissAddress
	// MissDomain is a name that the sender has not resolved to the address.
	MissDomain
	// MissPeer is a peer of the wrong sort, such as a node where pods are selected.
	MissPeer
	// MissOrder is a rule that matches, but comes after the one that denies.
	MissOrder
)

// Miss is one reason why a rule did not allow a connection.
type Miss struct {
	Kind MissKind
	// Detail is a phrase for people. It quotes objects, so escape it for display.
	Detail string
}

// NearMiss is a rule that accepts, and what kept it from accepting a query.
type NearMiss struct {
	Rule   RuleRef
	Misses []Miss
}

// Nearest returns the accepting rules among policies, those that come nearest
// to allowing q first. It is meant for a side that Decide denies.
func Nearest(s *model.State, q Query, dir model.Direction, policies []*model.Policy) []NearMiss {
	var near []NearMiss
	for _, tier := range tiers {
		for _, p := range inTier(policies, tier, dir) {
			for i := range p.Sides[dir].Rules {
				rule := &p.Sides[dir].Rules[i]
				if rule.Action != model.Accept {
					continue
				}
				misses := append(peerMisses(s, q, dir, rule), portMisses(q, rule)...)
				if len(misses) == 0 {
					misses = []Miss{{MissOrder, "it matches, but an earlier rule or tier decides first"}}
				}
				near = append(near, NearMiss{Rule: RuleRef{Policy: p, Index: i}, Misses: misses})
			}
		}
	}
	slices.SortStableFunc(near, func(a, b NearMiss) int { return byDistance(a.Misses, b.Misses) })
	return near
}

// byDistance ranks a rule that was meant for this peer before one that was not.
func byDistance(a, b []Miss) int { return cmp.Compare(distance(a), distance(b)) }

func distance(misses []Miss) int {
	weights := [...]int{MissOrder: 0, MissPort: 2, MissLabel: 3, MissNamespace: 3, MissAddress: 4, MissDomain: 4, MissPeer: 7}
	sum := 0
	for _, m := range misses {
		sum += weights[m.Kind]
	}
	return sum
}

// peerMisses says what is wrong with the nearest of rule's peers.
func peerMisses(s *model.State, q Query, dir model.Direction, rule *model.Rule) []Miss {
	if PeersMatch(s, q, dir, rule) {
		return nil
	}
	if len(rule.Peers) == 0 {
		return []Miss{{MissPeer, "the rule has no peer that Latch understands"}}
	}
	_, party := q.Ends(dir)
	var all [][]Miss
	for _, peer := range rule.Peers {
		if peer.Service != nil {
			all = append(all, serviceMisses(s, q, rule, *peer.Service))
		} else {
			all = append(all, missesOfPeer(s, party, peer))
		}
	}
	return slices.MinFunc(all, byDistance)
}

func serviceMisses(s *model.State, q Query, rule *model.Rule, key model.Key) []Miss {
	if problem := s.ServiceProblem(rule, key); problem != "" {
		return []Miss{{MissPeer, problem}}
	}
	for _, backends := range s.ServiceRules(key) {
		if missed := portMisses(q, &backends); missed != nil && PeersMatch(s, q, model.Egress, &backends) {
			return []Miss{{MissPort, fmt.Sprintf("of the target ports of Service %s, %s", key, missed[0].Detail)}}
		}
	}
	return []Miss{{MissAddress, fmt.Sprintf("the peer is no backend of Service %s", key)}}
}

func missesOfPeer(s *model.State, party model.Party, p model.Peer) []Miss {
	miss := func(kind MissKind, format string, args ...any) []Miss {
		return []Miss{{kind, fmt.Sprintf(format, args...)}}
	}
	switch {
	case p.Pods != nil && party.Pod != nil:
		return selectorMisses(s, party.Pod, p.Pods)
	case p.Pods != nil && party.Node != nil:
		return miss(MissPeer, "it selects pods, but the peer is node %s (as are hostNetwork pods and masqueraded traffic)", cmp.Or(party.Node.Name, "?"))
	case p.Pods != nil:
		return miss(MissPeer, "it selects pods, but no pod has address %s", party.Addr)
	case p.Block != nil && !party.Addr.IsValid():
		return miss(MissAddress, "it wants an address in %s, and the peer's is not known", p.Block.Net)
	case p.Block != nil && p.Block.Net.Contains(party.Addr):
		return miss(MissAddress, "%s is in the exception %s", party.Addr, exceptionFor(p.Block, party.Addr))
	case p.Block != nil:
		return miss(MissAddress, "%s is outside %s", party.Addr, p.Block.Net)
	case p.Nodes != nil && party.Node != nil && p.Nodes.Matches(&party.Node.Labels):
		return miss(MissAddress, "only the daemon of node %s reports %s, which counts only in a Deny rule", party.Node.Name, party.Addr)
	case p.Nodes != nil && party.Node != nil:
		return miss(MissLabel, "node %s %s", party.Node.Name, unmet(p.Nodes, party.Node.Labels))
	case p.Nodes != nil:
		return miss(MissPeer, "it selects nodes, and the peer is not one")
	default:
		return miss(MissDomain, "the sender has not resolved %s to this address", p.Domain)
	}
}

func selectorMisses(s *model.State, pod *model.Pod, sel *model.PodSelector) []Miss {
	var misses []Miss
	switch ns := s.Namespace(pod.Namespace); {
	case sel.Covers(ns):
	case sel.Namespace != "":
		misses = append(misses, Miss{MissNamespace, fmt.Sprintf("it looks only in namespace %s, not %s", sel.Namespace, ns.Name)})
	default:
		misses = append(misses, Miss{MissNamespace, fmt.Sprintf("namespace %s %s", ns.Name, unmet(sel.Namespaces, ns.Labels))})
	}
	if !sel.Pods.Matches(&pod.Labels) {
		misses = append(misses, Miss{MissLabel, fmt.Sprintf("pod %s %s", pod.Key, unmet(sel.Pods, pod.Labels))})
	}
	return misses
}

// unmet describes the requirements of sel that the labels do not meet.
func unmet(sel labels.Selector, have model.Labels) string {
	requirements, selectable := sel.Requirements()
	if !selectable {
		return "cannot match a selector that selects nothing"
	}
	var parts []string
	for _, r := range requirements {
		if r.Matches(have) {
			continue
		}
		if value, ok := have.Lookup(r.Key()); ok {
			parts = append(parts, fmt.Sprintf("needs %s but has %s=%s", r.String(), r.Key(), value))
		} else {
			parts = append(parts, fmt.Sprintf("needs %s but has no label %s", r.String(), r.Key()))
		}
	}
	return strings.Join(parts, ", and ")
}

func portMisses(q Query, rule *model.Rule) []Miss {
	if PortsMatch(q, rule) {
		return nil
	}
	if !HasPorts(q.Protocol) {
		return []Miss{{MissPort, fmt.Sprintf("it lists ports, and protocol %s passes only by a rule without any", q.Protocol)}}
	}
	const most = 8
	var listed []string
	for _, p := range rule.Ports[:min(most, len(rule.Ports))] {
		listed = append(listed, PortText(p)+resolved(q.To.Pod, p))
	}
	if more := len(rule.Ports) - most; more > 0 {
		listed = append(listed, fmt.Sprintf("%d more", more))
	}
	covers := cmp.Or(strings.Join(listed, ", "), "no port that Latch understands")
	return []Miss{{MissPort, fmt.Sprintf("it covers %s, not %d/%s", covers, q.Port, q.Protocol)}}
}

// resolved says what a named port means on the destination.
func resolved(pod *model.Pod, p model.Port) string {
	if p.Name == "" {
		return ""
	}
	if pod == nil {
		return " (only pods have named ports)"
	}
	for _, declared := range pod.Ports {
		if declared.Name == p.Name {
			return fmt.Sprintf(" (%d/%s on %s)", declared.Port, declared.Protocol, pod.Key)
		}
	}
	return fmt.Sprintf(" (which %s does not declare)", pod.Key)
}
