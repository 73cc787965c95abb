package compile

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// One tenant's selectors can split another's pods into too many identities, or the other can
// label its pods to that end. Either way, the selectors become blind to those pods, and no third
// party loses anything. They belong to rules that accept or are audited, so that fails closed.

// blindness is that of some selectors to one namespace.
type blindness struct {
	askers map[*selector]string
	pods   int // that the namespace had
}

const auditedAsker = "audit"

// Blinded returns, by namespace, whose selectors pass its pods by.
func (c *Compiler) Blinded() map[string][]string {
	all := map[string][]string{}
	for home, b := range c.blinded {
		all[home] = slices.Compact(slices.Sorted(maps.Values(b.askers)))
	}
	return all
}

// askers names the namespaces whose enforced rules ask s, if it may become blind to home.
func (s *selector) askers(home string) string {
	var names []string
	for set, rules := range s.users {
		for _, i := range rules {
			if r := &set.rules[i]; r.row.Enforced != tables.EmptyRow.Enforced {
				names = append(names, r.origin.Policy.Namespace)
			}
		}
	}
	if slices.Contains(names, "") || slices.Contains(names, home) {
		return ""
	}
	slices.Sort(names)
	if names == nil {
		return auditedAsker
	}
	return "namespace " + strings.Join(slices.Compact(names), " and ")
}

// A splitter is the selectors that have the same askers.
type splitter struct {
	askers    string
	selectors []*selector
	answers   map[*identity]uint64 // a sum of those that select it
	ways      int                  // in which it splits the namespace
}

// blind makes others' selectors blind to a namespace, if that saves a quarter of its
// identities, and audited ones if it saves any.
func (c *Compiler) blind(state *model.State, home string, stale map[netip.Addr]bool) bool {
	answers, splitters := c.splitters(home)
	before, own := distinct(answers), maps.Clone(answers)
	for _, s := range splitters {
		s.leave(own)
	}
	enough, fewest, evicted := before*3/4, distinct(own), map[*identity]bool{}
	for _, s := range splitters {
		s.leave(answers)
		left, audited := distinct(answers), s.askers == auditedAsker
		if audited && left == before || !audited && fewest > enough {
			continue
		}
		if c.blinded[home].askers == nil {
			c.blinded[home] = blindness{map[*selector]string{}, state.Members(home).Count()}
		}
		for _, selector := range s.selectors {
			c.blinded[home].askers[selector] = s.askers
			c.effort[selector.payer] += stepsPerWrite * len(selector.identities)
		}
		for i := range s.answers {
			evicted[i] = true
		}
		if audited || left <= enough { // what audit saves may be all that is needed
			break
		}
	}
	if len(evicted) == 0 {
		return false
	}
	c.evict(evicted, stale)
	c.unbound[home], c.limitsChanged = true, true
	return true
}

// splitters returns a sum of each of home's identities, and who splits them: the first to go first.
func (c *Compiler) splitters(home string) (map[*identity]uint64, []*splitter) {
	answers, byAskers, bySelector := map[*identity]uint64{}, map[string]*splitter{}, map[*selector]*splitter{}
	for _, i := range c.identities {
		if i.home != home {
			continue
		}
		answers[i] = 0
		for _, s := range i.selectors {
			if bySelector[s] == nil {
				askers := s.askers(home)
				if byAskers[askers] == nil {
					byAskers[askers] = &splitter{askers: askers, answers: map[*identity]uint64{}}
				}
				bySelector[s] = byAskers[askers]
				bySelector[s].selectors = append(bySelector[s].selectors, s)
			}
			h := c.hasher("answer")
			h.number(s.id)
			h.namedPorts(slices.DeleteFunc(slices.Clone(i.ports), func(p model.NamedPort) bool { return !s.names(p) }))
			answer := h.sum()
			answers[i] += answer
			bySelector[s].answers[i] += answer
		}
	}
	delete(byAskers, "")
	for _, s := range byAskers {
		// Not being selected is one way more. With a single way, it tells none apart.
		if s.ways = distinct(s.answers) + min(len(answers)-len(s.answers), 1); s.ways == 1 {
			delete(byAskers, s.askers)
		} else if s.askers == auditedAsker {
			s.ways += len(answers)
		}
	}
	return answers, slices.SortedFunc(maps.Values(byAskers), func(a, b *splitter) int {
		return cmp.Or(cmp.Compare(b.ways, a.ways), cmp.Compare(len(b.selectors), len(a.selectors)), cmp.Compare(a.askers, b.askers))
	})
}

func (s *splitter) leave(answers map[*identity]uint64) {
	for i, answer := range s.answers {
		answers[i] -= answer
	}
}

func distinct(answers map[*identity]uint64) int {
	return len(slices.Compact(slices.Sorted(maps.Values(answers))))
}

// unblind lets a selector try again.
func (c *Compiler) unblind(s *selector) {
	for home, b := range c.blinded {
		if b.askers[s] != "" {
			c.unbound[home], c.limitsChanged = true, true
			if delete(b.askers, s); len(b.askers) == 0 {
				delete(c.blinded, home)
			}
		}
	}
}

// unblindShrunk lets all try again at the namespaces that have lost half their pods.
func (c *Compiler) unblindShrunk(state *model.State) {
	for home, b := range c.blinded {
		if state.Members(home).Count() <= b.pods/2 {
			c.unbound[home], c.limitsChanged = true, true
			delete(c.blinded, home)
		}
	}
}
