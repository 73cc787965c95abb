package fqdn

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// A pod can have this many pairs of name and address, or its equal share of the
// node's if that is less. At three quarters of that it is crowded, and all but
// the newest half expire. The kernel has room for the node's twice, since a
// change of policy writes new rows beside the old.
const (
	podLimit  = 4096
	nodeLimit = 65536
)

type pair struct {
	addr netip.Addr
	name string
}

type entry struct {
	pair
	expiry  time.Time
	expired bool
	heard   uint64 // higher for a later answer
}

// book is what each pod has learned, and until when. It notes what changes.
type book struct {
	pods    map[model.PodID]*page
	size    int
	heard   uint64
	changed map[model.Resolution]bool
}

type page struct {
	entries map[netip.Addr]map[string]*entry
	size    int
}

func newBook() *book {
	return &book{pods: map[model.PodID]*page{}, changed: map[model.Resolution]bool{}}
}

func (p *page) oldestFirst() []*entry {
	list := make([]*entry, 0, p.size)
	for _, names := range p.entries {
		for _, e := range names {
			list = append(list, e)
		}
	}
	slices.SortFunc(list, func(a, b *entry) int { return cmp.Compare(a.heard, b.heard) })
	return list
}

func (b *book) limit() int { return min(podLimit, nodeLimit/max(len(b.pods), 1)) }

func (b *book) crowded(pod model.PodID) bool {
	p := b.pods[pod]
	return p != nil && p.size > b.limit()*3/4
}

func (b *book) hasRoom(pod model.PodID, learned pair) bool {
	p := b.pods[pod]
	if p != nil && p.entries[learned.addr][learned.name] != nil {
		return true
	}
	return b.size < nodeLimit && (p == nil || p.size < b.limit())
}

// put reports whether the pair now lasts longer. An earlier answer's TTL is never cut short.
func (b *book) put(pod model.PodID, learned pair, expiry time.Time) bool {
	p := b.pods[pod]
	if p == nil {
		p = &page{entries: map[netip.Addr]map[string]*entry{}}
		b.pods[pod] = p
	}
	if p.entries[learned.addr] == nil {
		p.entries[learned.addr] = map[string]*entry{}
	}
	e := p.entries[learned.addr][learned.name]
	if e == nil {
		e = &entry{pair: learned, expired: true}
		p.entries[learned.addr][learned.name] = e
		p.size++
		b.size++
	}
	b.heard++
	e.heard = b.heard
	if !e.expired && !expiry.After(e.expiry) {
		return false
	}
	e.expiry = expiry
	b.mark(pod, e, false)
	return true
}

func (b *book) mark(pod model.PodID, e *entry, expired bool) {
	if e.expired != expired {
		e.expired = expired
		b.changed[model.Resolution{Pod: pod, Addr: e.addr}] = true
	}
}

func (b *book) remove(pod model.PodID, learned pair) {
	p := b.pods[pod]
	if delete(p.entries[learned.addr], learned.name); len(p.entries[learned.addr]) == 0 {
		delete(p.entries, learned.addr)
	}
	b.size--
	if p.size--; p.size == 0 {
		delete(b.pods, pod)
	}
	b.changed[model.Resolution{Pod: pod, Addr: learned.addr}] = true
}

// expire ends the pairs whose time has come, and the older ones of a crowded pod.
func (b *book) expire(now time.Time) {
	for pod, p := range b.pods {
		for _, names := range p.entries {
			for _, e := range names {
				if !e.expiry.After(now) {
					b.mark(pod, e, true)
				}
			}
		}
		if !b.crowded(pod) {
			continue
		}
		fresh := slices.DeleteFunc(p.oldestFirst(), func(e *entry) bool { return e.expired })
		for _, e := range fresh[:max(len(fresh)-b.limit()/2, 0)] {
			e.expiry = now
			b.mark(pod, e, true)
		}
	}
}

// trim removes the pods that rules does not list, and the expired pairs on which
// no open connection can rest. For an address that is in use, a crowded pod
// keeps just enough names to match the same rules.
func (b *book) trim(rules map[model.PodID][]model.Peer, inUse map[model.Resolution]bool) {
	for pod, p := range b.pods {
		peers, present := rules[pod]
		crowded, covered := b.crowded(pod), map[pair]bool{}
		for _, e := range slices.Backward(p.oldestFirst()) {
			used := inUse[model.Resolution{Pod: pod, Addr: e.addr}]
			needed := used && !crowded
			for _, peer := range peers {
				if key := (pair{e.addr, peer.Domain}); used && !covered[key] && peer.MatchesDomain(e.name) {
					covered[key], needed = true, true
				}
			}
			if !present || e.expired && !needed {
				b.remove(pod, e.pair)
			}
		}
	}
}

// takeChanges returns the names of each address that has changed, nil if it has none.
func (b *book) takeChanges() map[model.Resolution]*model.Names {
	changes := map[model.Resolution]*model.Names{}
	for r := range b.changed {
		changes[r] = nil
		p := b.pods[r.Pod]
		if p == nil || p.entries[r.Addr] == nil {
			continue
		}
		names := &model.Names{}
		for name, e := range p.entries[r.Addr] {
			if e.expired {
				names.Expired = append(names.Expired, name)
			} else {
				names.Fresh = append(names.Fresh, name)
			}
		}
		changes[r] = names
	}
	clear(b.changed)
	return changes
}
