package analyze

import (
	"net/netip"
	"slices"
	"sort"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

func (e *evaluator) selectedMembers(s *model.PodSelector) (members []*boundMember) {
	for _, pod := range e.selected(s) {
		members = append(members, e.ofPod[pod]...)
	}
	return members
}

// peerSet holds the members that a peer matches, or all nodes if it selects nodes. Equal peers share one.
type peerSet struct {
	id      int
	members []*boundMember
}

func (e *evaluator) matching(peer *model.Peer) *peerSet {
	if e.peers[peer] == nil {
		text := peerText(*peer)
		if e.byText[text] == nil {
			e.byText[text] = &peerSet{len(e.byText), e.findPeers(*peer)}
		}
		e.peers[peer] = e.byText[text]
	}
	return e.peers[peer]
}

func (e *evaluator) findPeers(peer model.Peer) []*boundMember {
	candidates := e.notPods
	// Whether a network holds a member without an address depends on the subject's family.
	var subject model.Party
	switch {
	case peer.Pods != nil:
		return e.selectedMembers(peer.Pods)
	case peer.Service != nil:
		var backends []*boundMember
		for _, rule := range e.ServiceRules(*peer.Service) {
			for _, p := range rule.Peers {
				backends = append(backends, e.findPeers(p)...)
			}
		}
		return backends
	case peer.Nodes != nil:
		return slices.DeleteFunc(slices.Clone(candidates), func(b *boundMember) bool { return !b.onNode })
	case peer.Block != nil:
		subject.Addr, candidates = peer.Block.Net.Addr(), e.within(peer.Block.Net)
	}
	rule := &model.Rule{Action: model.Accept, Peers: []model.Peer{peer}}
	return slices.DeleteFunc(slices.Clone(candidates), func(b *boundMember) bool {
		return !policy.PeersMatch(e.State, policy.Query{From: subject, To: b.receiver, Domains: b.domains}, model.Egress, rule)
	})
}

// within returns the members that may be in a network.
func (e *evaluator) within(net netip.Prefix) []*boundMember {
	if net.Bits() == 0 {
		return e.byAddr
	}
	start, _ := slices.BinarySearchFunc(e.byAddr, net.Addr(), func(b *boundMember, addr netip.Addr) int { return b.addr.Compare(addr) })
	rest := e.byAddr[start:]
	return rest[:sort.Search(len(rest), func(i int) bool { return !net.Contains(rest[i].addr) })]
}
