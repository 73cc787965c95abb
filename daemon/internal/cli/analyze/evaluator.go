package analyze

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// portDecision is one decision of one side, and all the ports that get it.
type portDecision struct {
	policy.Decision
	dir   model.Direction
	ports Ports
}

func (r portDecision) at() ruleAt { return ruleAt{r.Rule.Policy, r.dir, r.Rule.Index} }

// because gives the reason as a phrase.
func (r portDecision) because() string {
	var text string
	switch r.Reason {
	case policy.ByRule:
		text = "by " + r.at().String()
	case policy.Isolated:
		var names []string
		for _, p := range r.Isolating {
			names = append(names, p.String())
		}
		text = fmt.Sprintf("isolated for %s by NetworkPolicy %s", r.dir, strings.Join(names, ", "))
	case policy.NotAPod:
		text = "not a pod, so no policy applies"
	default:
		text = "not isolated for " + r.dir.String()
	}
	for _, passed := range r.Passed {
		text += ", passed on by " + ruleAt{passed.Policy, r.dir, passed.Index}.String()
	}
	return text
}

// side is what the sender's or the receiver's policies say about every port.
// An evaluator makes each only once, so equal sides are the same pointer.
type side struct {
	decisions []portDecision
	allowed   Ports
}

// reasons returns why the side decides as it does about ports.
func (s *side) reasons(ports Ports) []string {
	var found []string
	for _, r := range s.decisions {
		if len(r.ports.intersect(ports)) > 0 {
			found = append(found, r.because())
		}
	}
	return found
}

// sides is indexed by direction.
type sides [2]*side

func (s sides) allowed() Ports {
	return s[model.Egress].allowed.intersect(s[model.Ingress].allowed)
}

// boundMember is a member with its pod or node, and its policies, in one state.
type boundMember struct {
	// The sender is another replica than the receiver, since a pod's exemption
	// from its own isolation does not extend to its replicas.
	sender, receiver model.Party
	domains          []string
	policies         []*model.Policy
	namedPorts       string
	// known is indexed by direction, then by the rules that match the peer.
	known [2]map[string]*side
	// unmatched is for the commonest peer, which no rule matches.
	unmatched [2]*side
}

// evaluator applies package policy to whole sets of ports, and caches the results.
type evaluator struct {
	state      *model.State
	afterAudit bool
	bound      map[*member]*boundMember
	sides      map[string]*side
}

func newEvaluator(s *model.State, afterAudit bool) *evaluator {
	// A namespace that is not described would be allocated again for every query.
	namespaces := map[string]*model.Namespace{}
	for pod := range s.Pods() {
		namespaces[pod.Namespace] = s.Namespace(pod.Namespace)
	}
	s = s.Clone()
	s.Apply(model.Update{Namespaces: namespaces})
	return &evaluator{s, afterAudit, map[*member]*boundMember{}, map[string]*side{}}
}

// bind returns nil for a member that the state does not have.
func (e *evaluator) bind(m *member) *boundMember {
	if a, known := e.bound[m]; known {
		return a
	}
	party := model.Party{Addr: m.addr, Pod: e.state.Pod(m.pod), Node: e.state.Node(m.node)}
	if m.pod.Name != "" && (party.Pod == nil || party.Pod.HostNetwork) || m.node != "" && party.Node == nil {
		e.bound[m] = nil
		return nil
	}
	a := &boundMember{sender: party, receiver: party, known: [2]map[string]*side{{}, {}}}
	if m.domain != "" {
		a.domains = []string{m.domain}
	}
	if party.Pod != nil {
		replica := *party.Pod
		replica.UID += "-replica"
		a.sender.Pod, a.namedPorts = &replica, fmt.Sprint(replica.Ports)
	}
	enforced, all := policy.Applying(e.state, party)
	a.policies = enforced
	if e.afterAudit {
		a.policies = all
	}
	e.bound[m] = a
	return a
}

// query sets Forwarded so that "nodes" means any node, and not the pod's own.
func query(from, to *boundMember) policy.Query {
	return policy.Query{From: from.sender, To: to.receiver, Domains: to.domains, Forwarded: true}
}

// between evaluates a pair of members. The sides are nil if either is absent.
func (e *evaluator) between(pair [2]*member) (both sides, allowed Ports) {
	from, to := e.bind(pair[0]), e.bind(pair[1])
	if from == nil || to == nil {
		return both, nil
	}
	q := query(from, to)
	both[model.Egress], both[model.Ingress] = e.side(q, model.Egress, from, to), e.side(q, model.Ingress, to, to)
	return both, both.allowed()
}

func (e *evaluator) side(q policy.Query, dir model.Direction, subject, receiver *boundMember) *side {
	var matching []*model.Rule
	key := make([]byte, 0, 64)
	for p, applying := range subject.policies {
		for i := range applying.Sides[dir].Rules {
			if rule := &applying.Sides[dir].Rules[i]; policy.PeersMatch(e.state, q, dir, rule) {
				matching = append(matching, rule)
				key = binary.AppendUvarint(binary.AppendUvarint(key, uint64(p+1)), uint64(i))
			}
		}
	}
	if len(matching) == 0 {
		if subject.unmatched[dir] == nil {
			subject.unmatched[dir] = e.decide(q, dir, subject.policies, bounds(nil, nil))
		}
		return subject.unmatched[dir]
	}
	key = append(append(key, 0), receiver.namedPorts...)
	s := subject.known[dir][string(key)]
	if s == nil {
		s = e.decide(q, dir, subject.policies, bounds(matching, q.To.Pod))
		subject.known[dir][string(key)] = s
	}
	return s
}

// bounds returns the points at which one of the rules may start or stop matching.
func bounds(rules []*model.Rule, receiver *model.Pod) []int {
	cuts := []int{0, pointCount}
	for _, rule := range rules {
		for _, p := range rule.Ports {
			if p.Name == "" {
				cuts = append(cuts, pointOf(p.Protocol, p.First), pointOf(p.Protocol, p.Last)+1)
			} else if receiver != nil {
				for _, named := range receiver.Ports {
					cuts = append(cuts, pointOf(named.Protocol, named.Port), pointOf(named.Protocol, named.Port)+1)
				}
			}
		}
	}
	slices.Sort(cuts)
	return slices.Compact(cuts)
}

// decide evaluates one port of each range between cuts.
func (e *evaluator) decide(q policy.Query, dir model.Direction, policies []*model.Policy, cuts []int) *side {
	s := &side{}
	for i, start := range cuts[:len(cuts)-1] {
		q.Protocol, q.Port = portAt(start)
		d, ports := policy.Decide(e.state, q, dir, policies), Ports{{start, cuts[i+1]}}
		if d.Allowed {
			s.allowed = s.allowed.union(ports)
		}
		same := slices.IndexFunc(s.decisions, func(r portDecision) bool {
			return r.Reason == d.Reason && r.Rule == d.Rule && slices.Equal(r.Passed, d.Passed)
		})
		if same < 0 {
			s.decisions = append(s.decisions, portDecision{d, dir, ports})
		} else {
			s.decisions[same].ports = s.decisions[same].ports.union(ports)
		}
	}
	key := dir.String()
	for _, r := range s.decisions {
		key += fmt.Sprintf("%q%v", r.because(), []span(r.ports))
	}
	if e.sides[key] == nil {
		e.sides[key] = s
	}
	return e.sides[key]
}
