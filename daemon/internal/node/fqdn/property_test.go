package fqdn

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/internal/must"
)

var (
	somePods    = []model.PodID{web, db, podID("cache")}
	someDomains = []string{"a.test", "*.a.test", "*.test", "b.test x.a.test"}
	someNames   = []string{"a.test", "x.a.test", "y.a.test", "b.test", "lb.example", "edge.example"}
)

// A fact is a name that led a pod to an address, or to a target.
type fact struct {
	pod          model.PodID
	name, target string
	addr         netip.Addr
}

// history does random things to a cache, and keeps a plain account of what it should then hold.
type history struct {
	*fixture
	rand          *rand.Rand
	ruleSets      []*compile.Domains
	peers         map[*compile.Domains][]model.Peer
	present, next map[model.PodID]*compile.Domains
	facts         map[fact]time.Time // until when
	// earlier has the rows of the last daemon, until this one's first commit.
	earlier *tables.Tables
}

func pick[T any](h *history, from ...T) T { return from[h.rand.IntN(len(from))] }

func TestTheKernelsRowsAreAlwaysThoseOfAFreshComputation(t *testing.T) {
	dp := openDatapath(t)
	for seed := range uint64(20) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			withCache(t, dp, func(f *fixture) {
				h := &history{fixture: f, rand: rand.New(rand.NewPCG(seed, 0)), peers: map[*compile.Domains][]model.Peer{}, facts: map[fact]time.Time{}, earlier: new(f.kernel())}
				for range 4 {
					var rules []model.Rule
					for range 1 + h.rand.IntN(3) {
						rules = append(rules, rule(pick(h, someDomains...), pick[uint16](h, 80, 443), 8080))
					}
					set := f.compile(rules...)
					h.ruleSets = append(h.ruleSets, set)
					for _, r := range rules {
						h.peers[set] = append(h.peers[set], r.Peers...)
					}
				}
				for step := range 200 {
					// A Prepare that another follows is a commit that failed.
					steps := []func(){h.prepare, h.prepare, h.commit, h.commit}
					if h.earlier == nil {
						steps = append(steps, h.answer, h.answer, h.answer, h.answer, h.answer, h.answer, h.wait, h.trimSome, h.crash)
					}
					pick(h, steps...)()
					h.check(step)
				}
				h.expectNothingLeft()
			})
		})
	}
}

func (h *history) prepare() {
	h.next = map[model.PodID]*compile.Domains{}
	for _, pod := range somePods {
		if h.rand.IntN(5) > 0 {
			h.next[pod] = pick(h, h.ruleSets...)
		}
	}
	h.Prepare(h.next)
}

func (h *history) commit() {
	h.Commit()
	h.present, h.earlier = h.next, nil
}

func (h *history) crash() {
	if h.rand.IntN(2) == 0 {
		must.NoError(h.t, os.RemoveAll(h.path))
		h.wait()
	}
	h.present, h.next, h.earlier = nil, nil, new(h.kernel())
	time.Sleep(pick(h, 0, 3*time.Second))
	h.restart()
}

func (h *history) wait() { must.NoError(h.t, h.pass(pick(h, 1, 2, 4))) }

func (h *history) rulesFor(pod model.PodID) []*compile.Domains {
	return slices.DeleteFunc([]*compile.Domains{h.present[pod], h.next[pod]}, func(d *compile.Domains) bool { return d == nil })
}

// answer gives a pod an address for a name, perhaps through a CNAME. Only names
// under .test have CNAMEs, and only one leads to each target, so that no alias hides another.
func (h *history) answer() {
	pod, name, to := pick(h, somePods...), pick(h, someNames...), addr(h.rand.IntN(4))
	ttl, aliasTTL, minTTL := pick(h, 1, 3, 20), pick(h, 2, 30), pick(h, 0, 5)
	after := func(seconds int) time.Time { return time.Now().Add(time.Duration(seconds+1) * time.Second) }
	note := func(f fact, until time.Time) {
		allowed := slices.ContainsFunc(h.rulesFor(pod), func(d *compile.Domains) bool {
			return slices.ContainsFunc(h.peers[d], func(p model.Peer) bool { return p.MatchesDomain(f.name) })
		})
		if f.addr.IsValid() {
			until = later(until, after(minTTL))
		}
		if allowed {
			h.facts[f] = later(h.facts[f], until)
		}
	}
	text := []string{fmt.Sprintf("%s. %d A %s", name, ttl, to)}
	if target, ok := map[string]string{"a.test": "lb.example", "x.a.test": "edge.example"}[name]; ok {
		text = []string{fmt.Sprintf("%s. %d CNAME %s.", name, aliasTTL, target), fmt.Sprintf("%s. %d A %s", target, ttl, to)}
		note(fact{pod: pod, name: name, target: target}, after(aliasTTL))
		ttl = min(ttl, aliasTTL)
	}
	note(fact{pod: pod, name: name, addr: to}, after(ttl))
	for f, until := range maps.Clone(h.facts) {
		if f.pod == pod && f.target == name && until.After(time.Now()) {
			note(fact{pod: pod, name: f.name, addr: to}, earlier(until, after(ttl)))
		}
	}
	must.NoError(h.t, h.hear(pod, time.Duration(minTTL)*time.Second, text...))
}

func (h *history) trimSome() {
	pods, inUse := somePods[pick(h, 0, 0, 1):], map[model.Resolution]bool{}
	for range 6 {
		inUse[model.Resolution{Pod: pick(h, somePods...), Addr: addr(h.rand.IntN(4))}] = true
	}
	must.NoError(h.t, h.trim(pods, inUse))
	maps.DeleteFunc(h.facts, func(f fact, until time.Time) bool {
		return !slices.Contains(pods, f.pod) || !until.After(time.Now()) && !inUse[model.Resolution{Pod: f.pod, Addr: f.addr}]
	})
}

// want computes the rows from nothing but the facts and the rules.
func (h *history) want() tables.Tables {
	fresh, all := map[model.Resolution][]string{}, map[model.Resolution][]string{}
	for f, until := range h.facts {
		if !f.addr.IsValid() {
			continue
		}
		r := model.Resolution{Pod: f.pod, Addr: f.addr}
		all[r] = append(all[r], f.name)
		if until.After(time.Now()) {
			fresh[r] = append(fresh[r], f.name)
		}
	}
	want := tables.New()
	table := func(rules *compile.Domains, names []string) tables.PortTable {
		id, rows := rules.Table(names)
		if id != 0 {
			maps.Copy(want.Ports, rows())
		}
		return id
	}
	for r := range all {
		for _, rules := range h.rulesFor(r.Pod) {
			value := tables.NameTables{Opening: table(rules, fresh[r]), Ongoing: table(rules, all[r])}
			if value.Ongoing != 0 {
				want.Names[tables.NameKey{RuleSet: rules.RuleSet, Owner: compile.Salt(h.dp.Salt()).Owner(r.Pod), Addr: r.Addr}] = value
			}
		}
	}
	return want
}

func (h *history) check(step int) {
	have, want := h.kernel(), h.want()
	if h.earlier == nil {
		if diff := tables.Diff(have, h.Tables()); diff.Len() > 0 {
			h.t.Fatalf("step %d: the kernel differs from the cache's own account by %+v", step, diff)
		}
	} else {
		// The last daemon's rules are still in force, so none of its rows may go.
		for key := range h.earlier.Names {
			if _, there := have.Names[key]; !there {
				h.t.Fatalf("step %d: the row %+v went before the first commit", step, key)
			}
		}
		maps.Copy(want.Ports, h.earlier.Ports)
		maps.DeleteFunc(have.Names, func(key tables.NameKey, _ tables.NameTables) bool { return want.Names[key] == tables.NameTables{} })
	}
	// A port table stays for a moment after its last use.
	maps.DeleteFunc(have.Ports, func(key tables.PortKey, _ tables.Row) bool { return want.Ports[key] == tables.Row{} })
	if diff := tables.Diff(have, want); diff.Len() > 0 {
		h.t.Fatalf("step %d: the kernel differs from a fresh computation by %+v", step, diff)
	}
}

func (h *history) expectNothingLeft() {
	h.commit()
	must.NoError(h.t, h.pass(40))
	must.NoError(h.t, h.trim(somePods, nil))
	must.NoError(h.t, h.pass(2))
	if left := h.kernel(); left.Len() > 0 {
		h.t.Errorf("the kernel still has %+v", left)
	}
	h.Prepare(nil)
	h.Commit()
	c, journal := h.Cache, must.Get(os.ReadFile(h.path))
	sizes := []int{c.entries.size, len(c.entries.pods), len(c.aliases), len(c.present), len(c.next), len(c.rows.names), len(c.rows.portTables), c.rows.portRows, len(journal)}
	if slices.ContainsFunc(sizes, func(n int) bool { return n != 0 }) {
		h.t.Errorf("the cache's sizes are still %v", sizes)
	}
}
