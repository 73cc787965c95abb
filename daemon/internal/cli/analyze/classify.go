package analyze

import (
	"fmt"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// classify singles out the pairs of one state's narrow peers. It gives members the
// same number if the rest of that state's policy cannot tell them apart.
func (g *grouping) classify(e *evaluator, narrow int) (classes [2]map[*member]int) {
	traits := [2]map[*boundMember][]byte{{}, {}}
	portNames := map[string]bool{}
	for _, dir := range directions {
		wide := widePeers(e, dir, narrow)
		for _, set := range wide.sets {
			for _, b := range set.members {
				traits[1-dir][b] = appendInts(traits[1-dir][b], -set.id-1)
			}
		}
		contents := numbering{}
		for _, p := range e.policies {
			g.singleOutNarrow(e, p, dir, wide)
			if content := wide.content(p, dir, portNames); content != nil {
				number := contents.of(content)
				for _, b := range e.subjects[p] {
					traits[dir][b] = appendInts(traits[dir][b], number)
				}
			}
		}
	}
	for _, dir := range directions {
		numbers := numbering{}
		classes[dir] = make(map[*member]int, len(e.bound))
		for m, b := range e.bound {
			key := appendFlags(append(traits[dir][b], 0), m.isPod())
			if m.onNode || m.addr.IsValid() && !m.addr.IsGlobalUnicast() {
				// These are few, and a Deny rule can match them without naming them.
				key = fmt.Append(key, m.pod, m.node, m.addr, m.domain, m.onNode)
			} else if m.isPod() && dir == model.Ingress {
				used := slices.DeleteFunc(slices.Clone(b.receiver.Pod.Ports), func(p model.NamedPort) bool { return !portNames[p.Name] })
				key = append(key, namedPortsText(used)...)
			}
			classes[dir][m] = numbers.of(key)
		}
	}
	return classes
}

func appendFlags(key []byte, flags ...bool) []byte {
	for _, flag := range flags {
		if flag {
			key = append(key, 1)
		} else {
			key = append(key, 0)
		}
	}
	return key
}

// wide holds the wide peers of one direction.
type wide struct {
	*evaluator
	sets []*peerSet
	has  map[*peerSet]bool
}

func widePeers(e *evaluator, dir model.Direction, narrow int) wide {
	w, pairs := wide{evaluator: e, has: map[*peerSet]bool{}}, map[*peerSet]int{}
	for _, p := range e.policies {
		for _, rule := range p.Sides[dir].Rules {
			for i := range rule.Peers {
				set := e.matching(&rule.Peers[i])
				pairs[set] += len(e.subjects[p]) * len(set.members)
				if pairs[set] > narrow && !w.has[set] {
					w.sets, w.has[set] = append(w.sets, set), true
				}
			}
		}
	}
	return w
}

// content spells out what is left of a policy without its narrow peers, if
// anything is. It adds the port names in that to portNames.
func (w wide) content(p *model.Policy, dir model.Direction, portNames map[string]bool) []byte {
	var key []byte
	for _, rule := range p.Sides[dir].Rules {
		var peers []int
		deniesPods, deniesNodes := false, false
		for i, peer := range rule.Peers {
			if rule.Action == model.Deny {
				deniesPods, deniesNodes = deniesPods || peer.Pods != nil, deniesNodes || peer.Nodes != nil
			}
			if set := w.matching(&rule.Peers[i]); w.has[set] {
				peers = append(peers, set.id)
			}
		}
		if len(peers) == 0 && !rule.AnyPeer && !deniesPods && !deniesNodes {
			continue
		}
		key = appendFlags(key, rule.AnyPeer, rule.AnyPort, deniesPods, deniesNodes)
		key = appendInts(appendInts(key, int(rule.Action), len(peers), len(rule.Ports), len(rule.Within)), peers...)
		for _, port := range slices.Concat(rule.Ports, rule.Within) {
			key = append(appendInts(key, int(port.Protocol), int(port.First), int(port.Last), len(port.Name)), port.Name...)
			portNames[port.Name] = true
		}
	}
	if key == nil && !p.Sides[dir].Isolates {
		return nil
	}
	return appendFlags(appendInts(key, int(p.Tier)), p.Sides[dir].Isolates)
}

func (g *grouping) singleOutNarrow(e *evaluator, p *model.Policy, dir model.Direction, w wide) {
	for _, rule := range p.Sides[dir].Rules {
		for i := range rule.Peers {
			set := e.matching(&rule.Peers[i])
			if w.has[set] || len(set.members) == 0 {
				continue
			}
			for _, subject := range e.subjects[p] {
				for _, peer := range set.members {
					if dir == model.Egress {
						g.singleOut(subject.member, peer.member)
					} else {
						g.singleOut(peer.member, subject.member)
					}
				}
			}
		}
	}
}
