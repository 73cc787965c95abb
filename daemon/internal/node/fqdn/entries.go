package fqdn

import (
	"cmp"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// A pod can have this many pairs of name and address, or its equal share of the
// node's if that is less. At three quarters of that, all but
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
	order   uint64 // higher for a later answer
}

// entries are what each pod has learned, and until when. They note what changes.
type entries struct {
	pods    map[model.PodID]*podEntries
	size    int
	order   uint64
	changed map[model.Resolution]bool
}

type podEntries struct {
	byAddr map[netip.Addr]map[string]*entry
	size   int
}

func newEntries() *entries {
	return &entries{pods: map[model.PodID]*podEntries{}, changed: map[model.Resolution]bool{}}
}

func (p *podEntries) oldestFirst() []*entry {
	list := make([]*entry, 0, p.size)
	for _, names := range p.byAddr {
		for _, e := range names {
			list = append(list, e)
		}
	}
	slices.SortFunc(list, func(a, b *entry) int { return cmp.Compare(a.order, b.order) })
	return list
}

func (es *entries) limit() int { return min(podLimit, nodeLimit/max(len(es.pods), 1)) }

func (es *entries) nearLimit(pod model.PodID) bool {
	p := es.pods[pod]
	return p != nil && p.size > es.limit()*3/4
}

func (es *entries) hasRoom(pod model.PodID, learned pair) bool {
	p := es.pods[pod]
	if p != nil && p.byAddr[learned.addr][learned.name] != nil {
		return true
	}
	return es.size < nodeLimit && (p == nil || p.size < es.limit())
}

// put reports whether the pair now lasts longer. An earlier answer's TTL is never cut short.
func (es *entries) put(pod model.PodID, learned pair, expiry time.Time) bool {
	p := es.pods[pod]
	if p == nil {
		p = &podEntries{byAddr: map[netip.Addr]map[string]*entry{}}
		es.pods[pod] = p
	}
	if p.byAddr[learned.addr] == nil {
		p.byAddr[learned.addr] = map[string]*entry{}
	}
	e := p.byAddr[learned.addr][learned.name]
	if e == nil {
		e = &entry{pair: learned, expired: true}
		p.byAddr[learned.addr][learned.name] = e
		p.size++
		es.size++
	}
	es.order++
	e.order = es.order
	if !e.expired && !expiry.After(e.expiry) {
		return false
	}
	e.expiry = expiry
	es.mark(pod, e, false)
	return true
}

func (es *entries) mark(pod model.PodID, e *entry, expired bool) {
	if e.expired != expired {
		e.expired = expired
		es.changed[model.Resolution{Pod: pod, Addr: e.addr}] = true
	}
}

func (es *entries) remove(pod model.PodID, learned pair) {
	p := es.pods[pod]
	delete(p.byAddr[learned.addr], learned.name)
	if len(p.byAddr[learned.addr]) == 0 {
		delete(p.byAddr, learned.addr)
	}
	es.size--
	p.size--
	if p.size == 0 {
		delete(es.pods, pod)
	}
	es.changed[model.Resolution{Pod: pod, Addr: learned.addr}] = true
}

// expire ends the pairs whose time has come, and the older ones of a pod near its limit.
func (es *entries) expire(now time.Time) {
	for pod, p := range es.pods {
		for _, names := range p.byAddr {
			for _, e := range names {
				if !e.expiry.After(now) {
					es.mark(pod, e, true)
				}
			}
		}
		if !es.nearLimit(pod) {
			continue
		}
		fresh := slices.DeleteFunc(p.oldestFirst(), func(e *entry) bool { return e.expired })
		for _, e := range fresh[:max(len(fresh)-es.limit()/2, 0)] {
			e.expiry = now
			es.mark(pod, e, true)
		}
	}
}

// trim removes the pods that rules does not list, and the expired pairs on which
// no open connection can depend. For an address that is in use, a pod near its limit
// keeps just enough names to match the same rules.
func (es *entries) trim(rules map[model.PodID]matcher, inUse map[model.Resolution]bool) {
	for pod, p := range es.pods {
		matching, present := rules[pod]
		nearLimit, covered := es.nearLimit(pod), map[pair]bool{}
		for _, e := range slices.Backward(p.oldestFirst()) {
			used := inUse[model.Resolution{Pod: pod, Addr: e.addr}]
			needed := used && !nearLimit
			if used && present {
				for _, domain := range matching(e.name) {
					if key := (pair{e.addr, domain}); !covered[key] {
						covered[key], needed = true, true
					}
				}
			}
			if !present || e.expired && !needed {
				es.remove(pod, e.pair)
			}
		}
	}
}

// addrs yields the addresses that a pod has learned.
func (es *entries) addrs(pod model.PodID) iter.Seq[netip.Addr] {
	return maps.Keys(cmp.Or(es.pods[pod], &podEntries{}).byAddr)
}

// names returns the names that led a pod to an address, or nil.
func (es *entries) names(pod model.PodID, addr netip.Addr) *model.Names {
	p := es.pods[pod]
	if p == nil || p.byAddr[addr] == nil {
		return nil
	}
	names := &model.Names{}
	for name, e := range p.byAddr[addr] {
		if e.expired {
			names.Expired = append(names.Expired, name)
		} else {
			names.Fresh = append(names.Fresh, name)
		}
	}
	return names
}

// takeChanges returns the names of each address that has changed, nil if it has none.
func (es *entries) takeChanges() map[model.Resolution]*model.Names {
	changes := map[model.Resolution]*model.Names{}
	for r := range es.changed {
		changes[r] = es.names(r.Pod, r.Addr)
	}
	clear(es.changed)
	return changes
}
