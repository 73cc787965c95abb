package compile

import (
	"maps"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// A question is something that a rule asks about a peer, and that its address alone does not answer.
type question struct {
	id uint64
	// Without Pods or Nodes, peer stands for the pods in its Block, or for all,
	// that declare one of portNames.
	peer model.Peer
	// portNames are those of an egress rule, in order. The peer resolves them.
	portNames []string
}

// selector is a question that some rule set on this node asks.
type selector struct {
	question
	users      map[*ruleSet][]int // the rules that ask it
	identities map[*identity]bool // that answer yes
	bound      bool               // the addresses' identities take it into account

	// required are the labels of which a pod must have one each.
	required []labelValues
	// namespaces, if it names any, are the only ones where it can select.
	namespaces []string
	weight     int    // the steps that one test takes
	steps      int    // that finding its pods took
	prepaid    bool   // steps has tests of later pods too
	payer      string // the namespace that those count against
}

func (q *question) selects(ns *model.Namespace, pod *model.Pod, addr netip.Addr) bool {
	if q.peer.Pods != nil {
		return q.peer.Pods.Matches(ns, pod.Labels)
	}
	if block := q.peer.Block; block != nil {
		has := func(net netip.Prefix) bool { return net.Contains(addr) }
		if !has(block.Net) || slices.ContainsFunc(block.Except, has) {
			return false
		}
	}
	return slices.ContainsFunc(pod.Ports, q.names)
}

func (q *question) names(port model.NamedPort) bool {
	_, found := slices.BinarySearch(q.portNames, port.Name)
	return found
}

func isEveryPod(peer model.Peer) bool {
	s := peer.Pods
	return s != nil && s.Namespace == "" && s.Namespaces.Empty() && s.Pods.Empty()
}

// ask makes one of a set's rules a user of a question's selector.
func (c *Compiler) ask(set *ruleSet, rule int, q question) {
	s := c.selectors[q.id]
	if s == nil {
		s = &selector{question: q, users: map[*ruleSet][]int{}, identities: map[*identity]bool{}, weight: 1 + size(q.peer.Nodes)}
		if pods := q.peer.Pods; pods != nil {
			s.required, s.namespaces = required(pods.Pods), namedBy(pods)
			s.weight += size(pods.Pods) + size(pods.Namespaces)
		} else if q.peer.Block != nil {
			s.weight += len(q.peer.Block.Except)
		}
		c.selectors[q.id] = s
	}
	if len(s.users) == 0 {
		s.payer, c.unsettled[s] = set.rules[rule].origin.Policy.Namespace, true
		c.charge(s.payer, cost{steps: s.steps})
	}
	if s.users[set] == nil {
		set.selectors = append(set.selectors, s)
		c.unblind(s)
	}
	s.users[set] = append(s.users[set], rule)
}

func (c *Compiler) stopAsking(set *ruleSet) {
	for _, s := range set.selectors {
		if delete(s.users, set); len(s.users) == 0 {
			c.charge(s.payer, cost{steps: -s.steps})
			c.unsettled[s] = true
		}
	}
}

// size is about how many comparisons a label selector makes.
func size(s labels.Selector) (n int) {
	if s == nil {
		return 0
	}
	requirements, _ := s.Requirements()
	for _, r := range requirements {
		n += 1 + len(r.ValuesUnsorted())/8
	}
	return n
}

func (c *Compiler) prepay(s *selector) {
	if !s.prepaid {
		price := prepaidTests * max(s.weight, 2)
		s.steps, s.prepaid = s.steps+price, true
		c.charge(s.payer, cost{steps: price})
	}
}

// chargeTests makes those pay whose selectors the index brought up in numbers for one pod.
func (c *Compiler) chargeTests(tested []*selector, free int) {
	steps := map[string]int{}
	for _, s := range tested {
		steps[s.payer] += s.weight
	}
	for _, s := range tested {
		if steps[s.payer] > free {
			c.prepay(s)
		}
	}
}

// settle returns the addresses that answer a selector which has come into
// use or gone out of it. It gives up if that takes a namespace past its share.
func (c *Compiler) settle(state *model.State) (found []netip.Addr, ok bool) {
	if len(c.unsettled) == 0 {
		return nil, len(c.over) == 0
	}
	var flipped, gone []*selector
	for s := range c.unsettled {
		used := len(s.users) > 0
		// To search again for one that goes is needless if it selects none, and may be slow if it has prepaid.
		if !used && s.bound && s.peer.Nodes == nil && (s.prepaid || len(s.identities) == 0) {
			gone = append(gone, s)
		} else if used != s.bound {
			flipped = append(flipped, s)
		}
		if used && !s.bound {
			c.charge(s.payer, cost{steps: -s.steps})
			if s.steps, s.prepaid = 0, false; s.loose() {
				c.prepay(s)
			}
		}
	}
	if found = c.search(state, flipped); len(c.over) > 0 {
		return nil, false
	}
	found = append(found, c.leftBy(state, gone)...)
	for s := range c.unsettled {
		if s.bound = len(s.users) > 0; !s.bound {
			delete(c.selectors, s.id)
			c.unblind(s)
		}
	}
	c.unsettled = map[*selector]bool{}
	for _, s := range flipped {
		if s.bound {
			c.index.add(s)
		}
	}
	if c.index.size > 2*len(c.selectors) {
		c.index = newIndex()
		for _, s := range c.selectors {
			c.index.add(s)
		}
	}
	return found, true
}

// leftBy returns the addresses that selectors which go may have selected, without testing any pod.
func (c *Compiler) leftBy(state *model.State, gone []*selector) (found []netip.Addr) {
	for namespace, unknown := range c.waiting {
		ns := state.Namespace(namespace)
		if slices.ContainsFunc(gone, func(s *selector) bool { return s.peer.Pods == nil || s.peer.Pods.Covers(ns) }) {
			found = slices.AppendSeq(found, maps.Keys(unknown))
		}
	}
	obsolete, homes, anywhere := map[*identity]bool{}, map[string]bool{}, false
	for _, s := range gone {
		if len(s.identities) == 0 {
			continue
		}
		maps.Copy(obsolete, s.identities)
		anywhere = anywhere || s.namespaces == nil
		for _, name := range s.namespaces {
			homes[name] = true
		}
	}
	if anywhere {
		return append(found, c.boundTo(obsolete)...)
	}
	for name := range homes {
		for _, addr := range state.Members(name).Claims() {
			if obsolete[c.identities[c.bindings[model.Pack(addr)].Identity]] {
				found = append(found, addr)
			}
		}
	}
	return found
}

// search returns the addresses that any of the selectors may select. It looks
// at a pod once at most, and only in namespaces that can have one. It keeps a
// namespace's addresses together, which makes them much quicker to bind.
func (c *Compiler) search(state *model.State, selectors []*selector) (found []netip.Addr) {
	if len(c.over) > 0 {
		return nil
	}
	index := newIndex()
	var wide []*selector
	for _, s := range selectors {
		if index.add(s); s.peer.Nodes == nil && s.namespaces == nil {
			wide = append(wide, s)
		}
	}
	work := func(s *selector, steps int) {
		if !s.bound {
			s.steps += steps
			c.charge(s.payer, cost{steps: steps})
		}
	}
	visit := func(name string, residents *model.Members) {
		ns := state.Namespace(name)
		for pod, addr := range residents.Claims() {
			had := len(found)
			index.candidates(ns, pod, func(s *selector) {
				steps := s.weight
				if s.selects(ns, pod, addr) {
					if steps += stepsPerMatch; len(found) == had {
						found = append(found, addr)
						c.effort[s.payer] += stepsPerWrite
					}
				}
				work(s, steps)
			})
			if len(c.over) > 0 {
				return
			}
		}
	}
	for name := range index.within {
		visit(name, state.Members(name))
	}
	if wide != nil {
		// Every one is tried on every namespace, which is paid for beforehand.
		for _, s := range wide {
			work(s, s.weight*state.CountNamespacesWithPods())
		}
		for name, residents := range state.AllMembers() {
			var ns *model.Namespace
			reaches := func(s *selector) bool {
				if !mayHave(residents, s.required) {
					return false
				}
				if ns == nil {
					ns = state.Namespace(name)
				}
				return s.peer.Pods == nil || s.peer.Pods.Covers(ns)
			}
			if len(c.over) == 0 && slices.ContainsFunc(wide, reaches) && index.within[name] == nil {
				visit(name, residents)
			}
		}
	}
	for _, s := range index.nodes {
		for node := range state.Nodes() {
			if s.peer.Nodes.Matches(node.Labels) {
				found = append(found, node.Addrs...)
			}
		}
	}
	return found
}

func mayHave(residents *model.Members, required []labelValues) bool {
	for _, r := range required {
		if !slices.ContainsFunc(r.values, func(value string) bool { return residents.MayHave(r.key, value) }) {
			return false
		}
	}
	return true
}
