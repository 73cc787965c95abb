package analyze

import (
	"cmp"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
)

var directions = []model.Direction{model.Egress, model.Ingress}

// terms are the label keys, networks and domain names that the policies of some states mention.
type terms struct {
	clusters  []*cluster
	states    []*model.State
	labelKeys map[string]bool
	nets      map[netip.Prefix]bool
	domains   map[string]bool

	// These fill as the ends are made. outside has an external address of each family.
	membersOf map[model.Key][]*member
	interned  map[member]*member
	outside   []netip.Addr
}

func termsOf(clusters ...*cluster) *terms {
	t := &terms{
		clusters: clusters, labelKeys: map[string]bool{}, nets: map[netip.Prefix]bool{}, domains: map[string]bool{},
		membersOf: map[model.Key][]*member{}, interned: map[member]*member{},
	}
	for _, c := range clusters {
		t.states = append(t.states, c.State)
		for p := range c.Policies() {
			t.addKeys(p.Subject.Pods)
			for at := range allRulesOf(p) {
				for _, peer := range at.rule().Peers {
					t.addPeer(peer)
				}
			}
		}
	}
	return t
}

func (t *terms) addPeer(peer model.Peer) {
	switch {
	case peer.Pods != nil:
		t.addKeys(peer.Pods.Pods)
	case peer.Nodes != nil:
		t.addKeys(peer.Nodes)
	case peer.Block != nil:
		t.nets[peer.Block.Net] = true
		for _, except := range peer.Block.Except {
			t.nets[except] = true
		}
	case peer.Domain != "":
		t.domains[peer.Domain] = true
	}
}

func (t *terms) addKeys(selector labels.Selector) {
	requirements, _ := selector.Requirements()
	for _, r := range requirements {
		t.labelKeys[r.Key()] = true
	}
}

// signature is equal for two members of an end if every rule treats them alike.
func (t *terms) signature(m *member) string {
	var b strings.Builder
	fmt.Fprint(&b, t.smallestNet(m.addr))
	for _, s := range t.states {
		var set model.Labels
		if pod := s.Pod(m.pod); pod != nil {
			set = pod.Labels
			fmt.Fprint(&b, "pod", pod.HostNetwork, pod.Ports)
		} else if node := s.Node(m.node); node != nil {
			set = node.Labels
			b.WriteString("node")
		}
		for key, value := range set.All() {
			if t.labelKeys[key] {
				fmt.Fprintf(&b, "%q%q", key, value)
			}
		}
		b.WriteByte(';')
	}
	return b.String()
}

// smallestNet returns the smallest mentioned network that holds addr, else its family.
func (t *terms) smallestNet(addr netip.Addr) netip.Prefix {
	for bits := addr.BitLen(); bits > 0; bits-- {
		if net, _ := addr.Prefix(bits); t.nets[net] {
			return net
		}
	}
	return netip.PrefixFrom(addr, 0).Masked()
}

// wholeFamily returns the network of all addresses in addr's family. The zero address counts as IPv4.
func wholeFamily(addr netip.Addr) netip.Prefix {
	return netip.PrefixFrom(cmp.Or(addr, netip.IPv4Unspecified()), 0).Masked()
}

func within(inner, outer netip.Prefix) bool {
	return inner.Bits() >= outer.Bits() && outer.Contains(inner.Addr())
}

// largestWithin returns those of the sorted networks that lie in net and in no other that does.
func largestWithin(net netip.Prefix, sorted []netip.Prefix) []netip.Prefix {
	var found []netip.Prefix
	for _, other := range sorted {
		if other != net && within(other, net) && (len(found) == 0 || !within(other, found[len(found)-1])) {
			found = append(found, other)
		}
	}
	return found
}

// externalAddrIn returns an address of net that is in none of excepts and has no owner, if there is one.
func (t *terms) externalAddrIn(net netip.Prefix, excepts []netip.Prefix) netip.Addr {
	for addr := net.Addr(); net.Contains(addr); addr = addr.Next() {
		if i := slices.IndexFunc(excepts, func(except netip.Prefix) bool { return except.Contains(addr) }); i >= 0 {
			addr = explain.LastAddr(excepts[i])
		} else if !slices.ContainsFunc(t.states, func(s *model.State) bool { return s.Owner(addr) != model.Party{Addr: addr} }) {
			return addr
		}
	}
	return netip.Addr{}
}

// ruleAt is the position of a rule.
type ruleAt struct {
	policy *model.Policy
	dir    model.Direction
	index  int
}

func (at ruleAt) rule() *model.Rule { return &at.policy.Sides[at.dir].Rules[at.index] }

func (at ruleAt) path() string { return fmt.Sprintf("%s[%d]", at.dir, at.index) }

// String names the rule as explain does.
func (at ruleAt) String() string {
	text := policyName(at.policy) + " " + at.path()
	if name := at.rule().Name; name != "" {
		text += fmt.Sprintf(" %q", name)
	}
	if at.policy.Tier != model.TierNetworkPolicy {
		text += fmt.Sprintf(" (%s tier)", at.policy.Tier)
	}
	return text
}

func policyName(p *model.Policy) string { return p.ObjectID().String() }

// rulesOf yields the rules that someone has written.
func rulesOf(policies ...*model.Policy) iter.Seq[ruleAt] {
	return func(yield func(ruleAt) bool) {
		for at := range allRulesOf(policies...) {
			if !at.rule().Derived && !yield(at) {
				return
			}
		}
	}
}

func allRulesOf(policies ...*model.Policy) iter.Seq[ruleAt] {
	return func(yield func(ruleAt) bool) {
		for _, p := range policies {
			for _, dir := range directions {
				for i := range p.Sides[dir].Rules {
					if !yield(ruleAt{p, dir, i}) {
						return
					}
				}
			}
		}
	}
}

// policiesInOrder returns all policies in the order of evaluation.
func policiesInOrder(s *model.State) []*model.Policy {
	return slices.SortedFunc(s.Policies(), func(a, b *model.Policy) int {
		return cmp.Or(cmp.Compare(a.Tier, b.Tier), cmp.Compare(a.Priority, b.Priority), a.ObjectID().Compare(b.ObjectID()))
	})
}
