// Package fqdn learns addresses for domain-name rules from the DNS answers that
// pods receive. An answer reaches its pod after the kernel has its addresses.
// They are written without the reconcile loop, so no answer waits for a commit.
package fqdn

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/utils/lru"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Cache owns the learned addresses: in memory, in a journal and in the kernel.
type Cache struct {
	// nearLimit asks for a trim.
	nearLimit chan struct{}
	recent    recent
	held      held

	mu      sync.Mutex
	entries *entries
	aliases aliases
	journal journal
	rows    *rows
	// A pod has rows for its present rules and, during a commit, for its next ones.
	present, next map[model.PodID]*compile.Domains
	refused       int // since the last log line
}

// NewCache opens the journal at path. It writes nothing until Prepare.
func NewCache(path string, dp *datapath.Datapath) (*Cache, error) {
	c := &Cache{
		nearLimit: make(chan struct{}, 1), entries: newEntries(), aliases: aliases{}, journal: journal{path: path}, rows: newRows(dp),
		recent:  recent{pods: map[model.PodID]*lru.Cache{}},
		present: map[model.PodID]*compile.Domains{}, next: map[model.PodID]*compile.Domains{},
	}
	if err := c.journal.load(c.entries, c.aliases); err != nil {
		return nil, fmt.Errorf("read the learned names: %w", err)
	}
	c.entries.expire(time.Now())
	c.entries.takeChanges()
	c.aliases.expire(time.Now())
	return c, nil
}

// Prepare implements reconcile.Names. What it cannot write stays denied, and the next expiry reports and retries it.
func (c *Cache) Prepare(next map[model.PodID]*compile.Domains) {
	for pod, rules := range next {
		c.setRules(pod, func() { c.next[pod] = rules })
	}
	for _, pod := range c.podsIn(c.next) {
		if next[pod] == nil {
			c.setRules(pod, func() { delete(c.next, pod) })
		}
	}
}

// Commit implements reconcile.Names. The next expiry reports and retries what it cannot write.
func (c *Cache) Commit() {
	for _, pod := range slices.Concat(c.podsIn(c.present), c.podsIn(c.next)) {
		c.setRules(pod, func() {
			c.present[pod] = c.next[pod]
			if c.present[pod] == nil {
				delete(c.present, pod)
			}
		})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rows.takeOver()
	_ = c.rows.write()
}

func (c *Cache) podsIn(rules map[model.PodID]*compile.Domains) []model.PodID {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(rules))
}

// setRules lets change alter one pod's rules, and rewrites its rows. Answers wait for one pod at most.
func (c *Cache) setRules(pod model.PodID, change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.rulesOf(pod)
	change()
	after := c.rulesOf(pod)
	c.held.set(pod, len(after) > 0)
	for set, rules := range after {
		if before[set] == nil {
			for addr := range c.entries.addrs(pod) {
				c.rows.set(rules, pod, addr, c.entries.names(pod, addr))
			}
		}
	}
	for set, rules := range before {
		if after[set] == nil {
			for addr := range c.entries.addrs(pod) {
				c.rows.set(rules, pod, addr, nil)
			}
		}
	}
	_ = c.rows.write()
}

func (c *Cache) rulesOf(pod model.PodID) map[tables.RuleSet]*compile.Domains {
	all := map[tables.RuleSet]*compile.Domains{}
	for _, rules := range []*compile.Domains{c.present[pod], c.next[pod]} {
		if rules != nil {
			all[rules.RuleSet] = rules
		}
	}
	return all
}

// A matcher returns the domain names in a pod's rules that cover a name.
type matcher func(name string) []string

// The caller holds mu.
func (c *Cache) matcherOf(pod model.PodID) matcher {
	sets := c.rulesOf(pod)
	return func(name string) (domains []string) {
		for _, rules := range sets {
			domains = append(domains, rules.Matching(name)...)
		}
		return domains
	}
}

// wanted reports whether any pod here is under a domain-name rule.
func (c *Cache) wanted() bool { return len(c.podsIn(c.present)) > 0 }

// write hands the changed entries to the kernel. The caller holds mu.
func (c *Cache) write() error {
	for r, names := range c.entries.takeChanges() {
		for _, rules := range c.rulesOf(r.Pod) {
			c.rows.set(rules, r.Pod, r.Addr, names)
		}
	}
	return c.rows.write()
}

// Describe enters in a model what one pod has learned.
func (c *Cache) Describe(state *model.State, pod model.PodID) {
	c.mu.Lock()
	learned := map[netip.Addr]*model.Names{}
	for addr := range c.entries.addrs(pod) {
		learned[addr] = c.entries.names(pod, addr)
	}
	c.mu.Unlock()
	for addr, names := range learned {
		state.SetResolved(model.Resolution{Pod: pod, Addr: addr}, names)
	}
}

// Tables returns what the kernel's ReadNames should.
func (c *Cache) Tables() tables.Tables {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.rows.tables()
}

// heldAfterRules covers the answers that were already waiting when a pod's last domain-name rule went.
const heldAfterRules = 5 * time.Second

// held has the pods whose answers wait for the daemon, each with when its rules went, or zero.
type held struct{ pods sync.Map }

func (h *held) set(pod model.PodID, hasRules bool) {
	if hasRules {
		h.pods.Store(pod, time.Time{})
		return
	}
	now := time.Now()
	h.pods.Store(pod, now)
	time.AfterFunc(heldAfterRules, func() { h.pods.CompareAndDelete(pod, now) })
}

func (h *held) has(pod model.PodID) bool {
	_, found := h.pods.Load(pod)
	return found
}
