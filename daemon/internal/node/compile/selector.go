package compile

import (
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// A query is a rule's test of a peer that its address alone does not decide.
type query struct {
	id uint64
	// Without Pods or Nodes, peer stands for the pods in its Block, or for all,
	// that declare one of portNames.
	peer model.Peer
	// portNames are those of an egress rule, in order. The peer resolves them.
	portNames []string
	// deniesNodes is set for the Nodes of a Deny rule, which match more addresses.
	deniesNodes bool
}

// selector is a query that some rule set on this node uses.
type selector struct {
	query
	users      map[*ruleSet][]int // the rules that use it
	identities map[*identity]bool // that it selects
	overflow   int                // how many addresses that it selects have tables.Overflow
	bound      bool               // the addresses' identities take it into account

	// required are the labels of which a pod must have one each.
	required []labelValues
	// namespaces, if it names any, are the only ones where it can select.
	namespaces []string

	// accounts counts its rules by namespace. Each is charged in full, as if it were the only one.
	accounts  map[string]int
	weight    int  // the steps that one test takes
	steps     int  // that finding its pods took
	uncharged int  // further steps of a search under way
	priced    bool // that search has ended
	prepaid   bool // steps has tests of later pods too
}

const (
	// A selector that the index cannot keep from later pods is charged for so many tests in advance.
	prepaidTests = 1024
	// So is each of a namespace's that a pod is tested against, if they take more steps than this.
	freeSteps, freeStepsPerLabel = 256, 32
	// A search charges a selector's accounts each time that it has taken this many steps.
	chargeInterval = 256
)

// policies returns those of the selector's rules that match.
func (s *selector) policies(match func(*rule) bool) map[model.ObjectID]bool {
	keys := map[model.ObjectID]bool{}
	for set, rules := range s.users {
		for _, i := range rules {
			if r := &set.rules[i]; match(r) {
				keys[r.origin.Policy] = true
			}
		}
	}
	return keys
}

func (q *query) selects(ns *model.Namespace, pod *model.Pod, addr netip.Addr) bool {
	if q.peer.Pods != nil {
		return q.peer.Pods.Matches(ns, pod)
	}
	if block := q.peer.Block; block != nil {
		has := func(net netip.Prefix) bool { return net.Contains(addr) }
		if !has(block.Net) || slices.ContainsFunc(block.Except, has) {
			return false
		}
	}
	return slices.ContainsFunc(pod.Ports, q.names)
}

func (q *query) names(port model.NamedPort) bool {
	_, found := slices.BinarySearch(q.portNames, port.Name)
	return found
}

// useSelector makes one of a set's rules a user of a query's selector.
func (c *Compiler) useSelector(set *ruleSet, rule int, q query) {
	s := c.selectors[q.id]
	if s == nil {
		s = &selector{query: q, users: map[*ruleSet][]int{}, identities: map[*identity]bool{}, accounts: map[string]int{}}
		s.weight = 1 + size(q.peer.Nodes)
		if pods := q.peer.Pods; pods != nil {
			s.required, s.namespaces = required(pods.Pods), namedBy(pods)
			s.weight += size(pods.Pods) + size(pods.Namespaces)
		} else if q.peer.Block != nil {
			s.weight += len(q.peer.Block.Except)
		}
		c.selectors[q.id] = s
		c.work += stepsPerWrite
	}
	if len(s.users) == 0 {
		c.unsettled[s] = true
	}
	if s.users[set] == nil {
		set.selectors = append(set.selectors, s)
	}
	s.users[set] = append(s.users[set], rule)
	set.rules[rule].usesSelector = true
	c.countUser(s, &set.rules[rule], 1)
}

func (c *Compiler) releaseSelectors(set *ruleSet) {
	for _, s := range set.selectors {
		for _, i := range s.users[set] {
			c.countUser(s, &set.rules[i], -1)
		}
		delete(s.users, set)
		if len(s.users) == 0 {
			c.unsettled[s] = true
		}
	}
}

// countUser counts a rule in or out. A cluster policy's selectors are the administrator's, and have no cap.
func (c *Compiler) countUser(s *selector, r *rule, n int) {
	namespace := r.origin.Policy.Namespace
	if namespace == cluster {
		return
	}
	first := s.accounts[namespace] == 0
	add(s.accounts, namespace, n)
	if first || s.accounts[namespace] == 0 {
		c.charge(namespace, cost{steps: n * s.steps})
	}
}

func (c *Compiler) chargeSelector(s *selector, steps int) {
	s.steps += steps
	for namespace := range s.accounts {
		c.charge(namespace, cost{steps: steps})
	}
}

// repriceSelectors has a namespace's selectors searched again, since the pods that they were charged for may have gone.
func (c *Compiler) repriceSelectors(namespace string) {
	for _, s := range c.selectors {
		if s.accounts[namespace] > 0 {
			c.chargeSelector(s, -s.steps)
			s.priced, c.unsettled[s] = false, true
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
		s.prepaid = true
		c.chargeSelector(s, prepaidTests*max(s.weight, 2))
	}
}

// chargeTests charges the namespaces whose selectors the index brought up in numbers for one pod.
func (c *Compiler) chargeTests(tested []*selector, free int) {
	steps := map[string]int{}
	for _, s := range tested {
		for namespace := range s.accounts {
			steps[namespace] += s.weight
		}
	}
	for _, s := range tested {
		for namespace := range s.accounts {
			if steps[namespace] > free {
				c.prepay(s)
			}
		}
	}
}

// settle returns the addresses of the selectors that have come into use or gone
// out of it. It gives up, and returns none, if an account is past its cap.
func (c *Compiler) settle(state *model.State) []claim {
	if len(c.unsettled) == 0 || len(c.over) > 0 {
		return nil
	}
	var searched, gone []*selector
	for s := range c.unsettled {
		switch used := len(s.users) > 0; {
		case used && !s.priced:
			c.chargeSelector(s, -s.steps)
			s.uncharged, s.prepaid = 0, false
			if s.loose() {
				c.prepay(s)
			}
			searched = append(searched, s)
		case used || !s.bound:
		// To search again for one that goes is needless if it selects none, and may be slow if it has prepaid.
		case s.peer.Nodes == nil && (s.prepaid || !s.priced || len(s.identities) == 0):
			gone = append(gone, s)
		default:
			searched = append(searched, s)
		}
	}
	found := c.search(state, searched)
	for _, s := range searched {
		c.chargeSelector(s, s.uncharged)
		s.uncharged = 0
	}
	if len(c.over) > 0 {
		return nil
	}
	found = append(found, c.selectedBy(state, gone)...)
	for s := range c.unsettled {
		used := len(s.users) > 0
		if !used {
			delete(c.selectors, s.id)
		} else if !s.bound {
			c.index.add(s)
		}
		s.bound, s.priced = used, used
	}
	c.unsettled = map[*selector]bool{}
	if c.index.size > 2*len(c.selectors) {
		c.index = newIndex()
		for _, s := range c.selectors {
			c.index.add(s)
		}
	}
	return found
}

// selectedBy returns the addresses whose identities have any of the selectors, without testing any pod.
func (c *Compiler) selectedBy(state *model.State, selectors []*selector) (found []claim) {
	wanted, namespaces, anywhere := map[*selector]bool{}, map[string]bool{}, false
	for _, s := range selectors {
		if len(s.identities)+s.overflow == 0 {
			continue
		}
		wanted[s], anywhere = true, anywhere || s.namespaces == nil
		for _, name := range s.namespaces {
			namespaces[name] = true
		}
	}
	selected := func(b binding) bool {
		return b.group != nil && slices.ContainsFunc(b.group.selectors, func(s *selector) bool { return wanted[s] })
	}
	if anywhere {
		for packed, b := range c.bindings.snapshot().all() {
			if selected(b) {
				found = append(found, claim{packed.Addr(), b.pod})
			}
		}
		return found
	}
	for name := range namespaces {
		for pod, addr := range state.Members(name).Claims() {
			if selected(c.bindings.get(name, addr)) {
				found = append(found, claim{addr, pod})
			}
		}
	}
	return found
}

// search returns the addresses that any of the selectors may select. It looks
// at a pod once at most, and only in namespaces that can have one. It keeps a
// namespace's addresses together, which makes them much quicker to bind.
func (c *Compiler) search(state *model.State, selectors []*selector) (found []claim) {
	if len(c.over) > 0 {
		return nil
	}
	index := newIndex()
	var wide []*selector
	for _, s := range selectors {
		index.add(s)
		if s.peer.Nodes == nil && s.namespaces == nil {
			wide = append(wide, s)
		}
	}
	work := func(s *selector, steps int) {
		c.work += steps
		if s.priced {
			return
		}
		s.uncharged += steps
		if s.uncharged >= chargeInterval {
			c.chargeSelector(s, s.uncharged)
			s.uncharged = 0
		}
	}
	searchIn := func(name string, members *model.Members) {
		ns := state.Namespace(name)
		for pod, addr := range members.Claims() {
			had := len(found)
			index.candidates(ns, pod, func(s *selector) {
				steps := s.weight
				if s.selects(ns, pod, addr) {
					steps += stepsPerMatch
					if len(found) == had {
						found = append(found, claim{addr, pod})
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
		searchIn(name, state.Members(name))
	}
	if wide != nil {
		// Every one is tried on every namespace, which is charged in advance.
		for _, s := range wide {
			work(s, s.weight*state.CountNamespacesWithPods())
		}
		for name, members := range state.AllMembers() {
			var ns *model.Namespace
			reaches := func(s *selector) bool {
				if !mayHave(members, s.required) {
					return false
				}
				if ns == nil {
					ns = state.Namespace(name)
				}
				return s.peer.Pods == nil || s.peer.Pods.Covers(ns)
			}
			if len(c.over) == 0 && slices.ContainsFunc(wide, reaches) && index.within[name] == nil {
				searchIn(name, members)
			}
		}
	}
	for _, s := range index.nodes {
		for node := range state.Nodes() {
			selected := s.peer.Nodes.Matches(&node.Labels)
			for addr := range node.AllAddrs() {
				// A reported address may be contested.
				if selected || s.deniesNodes && slices.Contains(node.Reported, addr) {
					found = append(found, claim{addr: addr})
				}
			}
		}
	}
	return found
}

func mayHave(members *model.Members, required []labelValues) bool {
	for _, r := range required {
		if !slices.ContainsFunc(r.values, func(value string) bool { return members.MayHave(r.key, value) }) {
			return false
		}
	}
	return true
}
