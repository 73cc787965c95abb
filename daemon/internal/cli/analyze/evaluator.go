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
			if len(names) > 0 && p.Kind == r.Isolating[len(names)-1].Kind {
				names = append(names, p.String())
			} else {
				names = append(names, policyName(p))
			}
		}
		text = fmt.Sprintf("isolated for %s by %s", r.dir, strings.Join(names, ", "))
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
	*member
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
	*cluster
	// policies are those that count, in the order of evaluation.
	policies []*model.Policy
	// bound lacks the members that the state does not have.
	bound    map[*member]*boundMember
	subjects map[*model.Policy][]*boundMember
	ofPod    map[*model.Pod][]*boundMember
	// byAddr is in order of address, so those without one come first.
	byAddr, notPods []*boundMember

	order  map[*model.Policy]int
	peers  map[*model.Peer]*peerSet
	byText map[string]*peerSet
	sides  map[string]*side
}

func newEvaluator(c *cluster, ends []*End, afterAudit bool) *evaluator {
	e := &evaluator{
		cluster: c, bound: map[*member]*boundMember{}, subjects: map[*model.Policy][]*boundMember{}, ofPod: map[*model.Pod][]*boundMember{},
		order: map[*model.Policy]int{}, peers: map[*model.Peer]*peerSet{}, byText: map[string]*peerSet{}, sides: map[string]*side{},
	}
	for _, end := range ends {
		for _, m := range end.members {
			e.bind(m)
		}
		for _, b := range end.backends[c] {
			e.bind(b.member)
		}
	}
	slices.SortStableFunc(e.byAddr, func(a, b *boundMember) int { return a.addr.Compare(b.addr) })
	for i, p := range policiesInOrder(c.State) {
		if afterAudit || !c.Audited(p) {
			e.policies, e.order[p], e.subjects[p] = append(e.policies, p), i+1, e.selectedMembers(&p.Subject)
			for _, subject := range e.subjects[p] {
				subject.policies = append(subject.policies, p)
			}
		}
	}
	return e
}

func (e *evaluator) bind(m *member) {
	party := model.Party{Addr: m.addr, Pod: e.Pod(m.pod), Node: e.Node(m.node)}
	if e.bound[m] != nil || m.isPod() && (party.Pod == nil || party.Pod.HostNetwork) || m.node != "" && party.Node == nil {
		return
	}
	if m.onNode && party.Node == nil {
		party.Node = &model.Node{}
	}
	if party.Node != nil {
		party.Evidence = e.Owner(m.addr).Evidence
	}
	b := &boundMember{member: m, sender: party, receiver: party}
	if m.domain != "" {
		b.domains = []string{m.domain}
	}
	if party.Pod != nil {
		replica := *party.Pod
		replica.UID += "-replica"
		b.sender.Pod, b.namedPorts = &replica, namedPortsText(replica.Ports)
		e.ofPod[party.Pod] = append(e.ofPod[party.Pod], b)
	} else {
		e.notPods = append(e.notPods, b)
	}
	e.bound[m], e.byAddr = b, append(e.byAddr, b)
}

func namedPortsText(ports []model.NamedPort) string {
	var text []byte
	for _, p := range ports {
		text = appendInts(append(append(text, p.Name...), 0), int(p.Protocol), int(p.Port))
	}
	return string(text)
}

// appendInts adds to a map key.
func appendInts(key []byte, numbers ...int) []byte {
	for _, n := range numbers {
		key = binary.AppendVarint(key, int64(n))
	}
	return key
}

// query sets Forwarded so that "nodes" means any node, and not the pod's own.
func query(from, to *boundMember) policy.Query {
	return policy.Query{From: from.sender, To: to.receiver, Domains: to.domains, Forwarded: true}
}

// between evaluates a pair of members. The sides are nil if either is absent.
func (e *evaluator) between(pair [2]*member) (both sides, allowed Ports) {
	from, to := e.bound[pair[0]], e.bound[pair[1]]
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
			if rule := &applying.Sides[dir].Rules[i]; policy.PeersMatch(e.State, q, dir, rule) {
				matching = append(matching, rule)
				key = appendInts(key, p+1, i)
			}
		}
	}
	if len(matching) == 0 {
		if subject.unmatched[dir] == nil {
			subject.unmatched[dir] = e.decide(q, dir, subject.policies, bounds(nil, nil))
		}
		return subject.unmatched[dir]
	}
	if slices.ContainsFunc(matching, namesPorts) {
		key = append(append(key, 0), receiver.namedPorts...)
	}
	s := subject.known[dir][string(key)]
	if s == nil {
		s = e.decide(q, dir, subject.policies, bounds(matching, q.To.Pod))
		if subject.known[dir] == nil {
			subject.known[dir] = map[string]*side{}
		}
		subject.known[dir][string(key)] = s
	}
	return s
}

func namesPorts(rule *model.Rule) bool {
	named := func(p model.Port) bool { return p.Name != "" }
	return slices.ContainsFunc(rule.Ports, named) || slices.ContainsFunc(rule.Within, named)
}

// bounds returns the points at which one of the rules may start or stop matching.
func bounds(rules []*model.Rule, receiver *model.Pod) []int {
	cuts := []int{0, pointCount}
	for _, rule := range rules {
		for _, p := range append(slices.Clip(rule.Ports), rule.Within...) {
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
		d, ports := policy.Decide(e.State, q, dir, policies), Ports{{start, cuts[i+1]}}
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
	key := e.keyOf(s)
	if e.sides[key] == nil {
		e.sides[key] = s
	}
	return e.sides[key]
}

func (e *evaluator) keyOf(s *side) string {
	key := make([]byte, 0, 128)
	for _, r := range s.decisions {
		key = appendInts(key, int(r.dir), int(r.Reason), e.order[r.Rule.Policy], r.Rule.Index, len(r.Isolating), len(r.Passed), len(r.ports))
		for _, p := range r.Isolating {
			key = appendInts(key, e.order[p])
		}
		for _, passed := range r.Passed {
			key = appendInts(key, e.order[passed.Policy], passed.Index)
		}
		for _, ports := range r.ports {
			key = appendInts(key, ports.start, ports.end)
		}
	}
	return string(key)
}
