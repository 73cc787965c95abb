package compile

import (
	"net/netip"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// A word is something that a rule can ask about a peer.
type word struct {
	kind wordKind
	text string
	net  netip.Prefix
}

type wordKind uint8

const (
	podLabel wordKind = iota
	namespaceLabel
	nodeLabel
	portName
	// A named port under an ipBlock depends both on who the peer is and on where.
	namedPortNet
)

// vocabulary counts the uses of each word. Identities leave out all else, so
// that pods which no rule can tell apart share one.
type vocabulary map[word]int

// replace swaps one policy's words for another's. A word is in flipped
// afterwards if it has come into use or gone out of it an odd number of times.
func (v vocabulary) replace(before, now *cluster.Policy, flipped vocabulary) {
	flip := func(w word) {
		if flipped[w]++; flipped[w] == 2 {
			delete(flipped, w)
		}
	}
	for _, w := range wordsOf(now) {
		if v[w]++; v[w] == 1 {
			flip(w)
		}
	}
	for _, w := range wordsOf(before) {
		if v[w]--; v[w] == 0 {
			delete(v, w)
			flip(w)
		}
	}
}

func wordsOf(p *cluster.Policy) []word {
	if p == nil {
		return nil
	}
	var words []word
	keys := func(kind wordKind, s labels.Selector) {
		if s == nil {
			return
		}
		requirements, _ := s.Requirements()
		for _, r := range requirements {
			words = append(words, word{kind: kind, text: r.Key()})
		}
	}
	for direction, side := range p.Sides {
		for _, r := range side.Rules {
			// Ingress resolves names on the subject, not on the peer.
			named := cluster.Direction(direction) == cluster.Egress && namesPorts(r.Ports)
			for _, port := range r.Ports {
				if named && port.Name != "" {
					words = append(words, word{kind: portName, text: port.Name})
				}
			}
			for _, peer := range r.Peers {
				keys(nodeLabel, peer.Nodes)
				if peer.Pods != nil {
					keys(podLabel, peer.Pods.Pods)
					keys(namespaceLabel, peer.Pods.Namespaces)
				}
				if peer.Block != nil && named {
					for _, net := range append([]netip.Prefix{peer.Block.Net}, peer.Block.Except...) {
						words = append(words, word{kind: namedPortNet, net: net})
					}
				}
			}
		}
	}
	return words
}

// labels returns those of set whose keys are words of the kind.
func (v vocabulary) labels(kind wordKind, set labels.Set) labels.Set {
	var kept labels.Set
	for key, value := range set {
		if v[word{kind: kind, text: key}] > 0 {
			if kept == nil {
				kept = labels.Set{}
			}
			kept[key] = value
		}
	}
	return kept
}

func (v vocabulary) ports(all []cluster.NamedPort) []cluster.NamedPort {
	var kept []cluster.NamedPort
	for _, port := range all {
		if v[word{kind: portName, text: port.Name}] > 0 {
			kept = append(kept, port)
		}
	}
	return kept
}

// net returns the longest prefix of addr that is a word, if one is.
func (v vocabulary) net(addr netip.Addr) netip.Prefix {
	for bits := addr.BitLen(); bits >= 0; bits-- {
		if net := netip.PrefixFrom(addr, bits).Masked(); v[word{kind: namedPortNet, net: net}] > 0 {
			return net
		}
	}
	return netip.Prefix{}
}

// touches reports whether any of the words applies to a party.
func (v vocabulary) touches(state *cluster.State, party cluster.Party) bool {
	switch pod := party.Pod; {
	case pod != nil:
		return v.labels(podLabel, pod.Labels) != nil ||
			v.labels(namespaceLabel, state.Namespace(pod.Namespace).Labels) != nil ||
			len(pod.Ports) > 0 && (v.ports(pod.Ports) != nil || v.net(party.Addr).IsValid())
	case party.Node != nil:
		return v.labels(nodeLabel, party.Node.Labels) != nil
	default:
		return false
	}
}
