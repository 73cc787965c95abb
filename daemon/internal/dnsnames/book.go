package dnsnames

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// A pod can have this many pairs of name and address, or its equal share of
// the node's if that is less. From half of that on, the oldest are trimmed.
const (
	podLimit  = 4096
	nodeLimit = 60000
)

type pair struct {
	addr netip.Addr
	name string
}

// book is what each pod has learned, and until when. It notes what changes.
type book struct {
	pods    map[cluster.PodID]*page
	changed map[cluster.Resolution]bool
	checked time.Time // what had expired by then has been noted
}

type page struct {
	expiry map[netip.Addr]map[string]time.Time
	size   int
}

func newBook() *book {
	return &book{pods: map[cluster.PodID]*page{}, changed: map[cluster.Resolution]bool{}}
}

func (b *book) limit() int { return min(podLimit, nodeLimit/max(len(b.pods), 1)) }

// add reports whether there was room. An earlier answer's TTL is never cut short.
func (b *book) add(pod cluster.PodID, learned pair, expiry time.Time) bool {
	p := b.pods[pod]
	if p == nil {
		p = &page{expiry: map[netip.Addr]map[string]time.Time{}}
		b.pods[pod] = p
	}
	old, known := p.expiry[learned.addr][learned.name]
	if !known {
		if p.size >= b.limit() {
			return false
		}
		if p.size++; p.expiry[learned.addr] == nil {
			p.expiry[learned.addr] = map[string]time.Time{}
		}
	}
	if expiry.After(old) {
		p.expiry[learned.addr][learned.name] = expiry
	}
	if !old.After(b.checked) {
		b.changed[cluster.Resolution{Pod: pod, Addr: learned.addr}] = true
	}
	return true
}

// each may remove the pair that it is given.
func (b *book) each(f func(pod cluster.PodID, learned pair, expiry time.Time)) {
	for pod, p := range b.pods {
		for addr, names := range p.expiry {
			for name, expiry := range names {
				f(pod, pair{addr, name}, expiry)
			}
		}
	}
}

func (b *book) remove(pod cluster.PodID, learned pair) {
	p := b.pods[pod]
	if delete(p.expiry[learned.addr], learned.name); len(p.expiry[learned.addr]) == 0 {
		delete(p.expiry, learned.addr)
	}
	if p.size--; p.size == 0 {
		delete(b.pods, pod)
	}
	b.changed[cluster.Resolution{Pod: pod, Addr: learned.addr}] = true
}

// expire notes the pairs whose time has come.
func (b *book) expire(now time.Time) {
	b.each(func(pod cluster.PodID, learned pair, expiry time.Time) {
		if !expiry.After(now) && expiry.After(b.checked) {
			b.changed[cluster.Resolution{Pod: pod, Addr: learned.addr}] = true
		}
	})
	b.checked = now
}

func (b *book) crowded() bool {
	for _, p := range b.pods {
		if p.size > b.limit()/2 {
			return true
		}
	}
	return false
}

// trim removes the pairs that had expired by a time, and those of a crowded
// pod that expire first, but never the last for an address that is in use.
func (b *book) trim(by time.Time, inUse map[cluster.Resolution]bool) {
	type entry struct {
		pair
		expiry time.Time
	}
	entries := map[cluster.PodID][]entry{}
	b.each(func(pod cluster.PodID, learned pair, expiry time.Time) {
		entries[pod] = append(entries[pod], entry{learned, expiry})
	})
	keep := b.limit() / 2
	for pod, list := range entries {
		slices.SortFunc(list, func(x, y entry) int { return cmp.Or(x.expiry.Compare(y.expiry), x.addr.Compare(y.addr)) })
		p := b.pods[pod]
		// Unused addresses go first. Then, names that share an address with others.
		for _, used := range []bool{false, true} {
			for _, e := range list {
				if inUse[cluster.Resolution{Pod: pod, Addr: e.addr}] != used {
					continue
				}
				spare := !used || len(p.expiry[e.addr]) > 1
				if spare && p.size > keep || !used && !e.expiry.After(by) {
					b.remove(pod, e.pair)
				}
			}
		}
	}
}

// takeChanges returns the names of each address that has changed, nil if it has none.
func (b *book) takeChanges() map[cluster.Resolution]*cluster.Names {
	changes := map[cluster.Resolution]*cluster.Names{}
	for r := range b.changed {
		changes[r] = nil
		p := b.pods[r.Pod]
		if p == nil || p.expiry[r.Addr] == nil {
			continue
		}
		names := &cluster.Names{}
		for name, expiry := range p.expiry[r.Addr] {
			if expiry.After(b.checked) {
				names.Fresh = append(names.Fresh, name)
			} else {
				names.Expired = append(names.Expired, name)
			}
		}
		changes[r] = names
	}
	clear(b.changed)
	return changes
}
