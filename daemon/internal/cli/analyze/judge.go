package analyze

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// ruling is one decision of one side, and all the ports that get it.
type ruling struct {
	policy.Decision
	dir   model.Direction
	ports Ports
}

func (r ruling) at() ruleAt { return ruleAt{r.Rule.Policy, r.dir, r.Rule.Index} }

// because gives the reason as a phrase.
func (r ruling) because() string {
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
// A judge makes each only once, so equal sides are the same pointer.
type side struct {
	rulings []ruling
	allowed Ports
}

// reasons returns why the side decides as it does about ports.
func (s *side) reasons(ports Ports) []string {
	var found []string
	for _, r := range s.rulings {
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

// actor is a member as one state has it.
type actor struct {
	// The sender is a twin of the receiver, since a pod's exemption from its
	// own isolation says nothing about its replicas.
	sender, receiver model.Party
	domains          []string
	policies         []*model.Policy
	namedPorts       string
	// known is by direction, then by the rules that match the peer.
	known [2]map[string]*side
	// unmatched is for the commonest peer, which no rule matches.
	unmatched [2]*side
}

// judge asks the evaluator about whole sets of ports, and remembers the answers.
type judge struct {
	state      *model.State
	afterAudit bool
	actors     map[*member]*actor
	sides      map[string]*side
}

func newJudge(s *model.State, afterAudit bool) *judge {
	// A namespace that is not described would be made up anew for every question.
	namespaces := map[string]*model.Namespace{}
	for pod := range s.Pods() {
		namespaces[pod.Namespace] = s.Namespace(pod.Namespace)
	}
	s = s.Clone()
	s.Apply(model.Update{Namespaces: namespaces})
	return &judge{s, afterAudit, map[*member]*actor{}, map[string]*side{}}
}

// actor returns nil for a member that the state does not have.
func (j *judge) actor(m *member) *actor {
	if a, known := j.actors[m]; known {
		return a
	}
	party := model.Party{Addr: m.addr, Pod: j.state.Pod(m.pod), Node: j.state.Node(m.node)}
	if m.pod.Name != "" && (party.Pod == nil || party.Pod.HostNetwork) || m.node != "" && party.Node == nil {
		j.actors[m] = nil
		return nil
	}
	a := &actor{sender: party, receiver: party, known: [2]map[string]*side{{}, {}}}
	if m.domain != "" {
		a.domains = []string{m.domain}
	}
	if party.Pod != nil {
		twin := *party.Pod
		twin.UID += "-twin"
		a.sender.Pod, a.namedPorts = &twin, fmt.Sprint(twin.Ports)
	}
	enforced, all := policy.Applying(j.state, party)
	if a.policies = enforced; j.afterAudit {
		a.policies = all
	}
	j.actors[m] = a
	return a
}

// query is forwarded so that "nodes" means any node, and not the pod's own.
func query(from, to *actor) policy.Query {
	return policy.Query{From: from.sender, To: to.receiver, Domains: to.domains, Forwarded: true}
}

// between judges a pair of members. The sides are nil if either is absent.
func (j *judge) between(pair [2]*member) (both sides, allowed Ports) {
	from, to := j.actor(pair[0]), j.actor(pair[1])
	if from == nil || to == nil {
		return both, nil
	}
	q := query(from, to)
	both[model.Egress], both[model.Ingress] = j.side(q, model.Egress, from, to), j.side(q, model.Ingress, to, to)
	return both, both.allowed()
}

func (j *judge) side(q policy.Query, dir model.Direction, subject, receiver *actor) *side {
	var matching []*model.Rule
	key := make([]byte, 0, 64)
	for p, applying := range subject.policies {
		for i := range applying.Sides[dir].Rules {
			if rule := &applying.Sides[dir].Rules[i]; policy.PeersMatch(j.state, q, dir, rule) {
				matching = append(matching, rule)
				key = binary.AppendUvarint(binary.AppendUvarint(key, uint64(p+1)), uint64(i))
			}
		}
	}
	if len(matching) == 0 {
		if subject.unmatched[dir] == nil {
			subject.unmatched[dir] = j.decide(q, dir, subject.policies, bounds(nil, nil))
		}
		return subject.unmatched[dir]
	}
	key = append(append(key, 0), receiver.namedPorts...)
	s := subject.known[dir][string(key)]
	if s == nil {
		s = j.decide(q, dir, subject.policies, bounds(matching, q.To.Pod))
		subject.known[dir][string(key)] = s
	}
	return s
}

// bounds cuts the line of ports wherever one of the rules may begin or cease to match.
func bounds(rules []*model.Rule, receiver *model.Pod) []int {
	cuts := []int{0, lineEnd}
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

// decide asks the evaluator about one port of each stretch between cuts.
func (j *judge) decide(q policy.Query, dir model.Direction, policies []*model.Policy, cuts []int) *side {
	s := &side{}
	for i, start := range cuts[:len(cuts)-1] {
		q.Protocol, q.Port = portAt(start)
		d, stretch := policy.Decide(j.state, q, dir, policies), Ports{{start, cuts[i+1]}}
		if d.Allowed {
			s.allowed = s.allowed.union(stretch)
		}
		same := slices.IndexFunc(s.rulings, func(r ruling) bool {
			return r.Reason == d.Reason && r.Rule == d.Rule && slices.Equal(r.Passed, d.Passed)
		})
		if same < 0 {
			s.rulings = append(s.rulings, ruling{d, dir, stretch})
		} else {
			s.rulings[same].ports = s.rulings[same].ports.union(stretch)
		}
	}
	key := dir.String()
	for _, r := range s.rulings {
		key += fmt.Sprintf("%q%v", r.because(), []span(r.ports))
	}
	if j.sides[key] == nil {
		j.sides[key] = s
	}
	return j.sides[key]
}
