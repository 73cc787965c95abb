package flowlog

import (
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// History keeps the latest records. Readers pull from it, so none can delay
// the writer. A reader that is overtaken loses records, and is told how many.
type History struct {
	began time.Time

	mu sync.Mutex
	// Allowed flows have a ring of their own, so that ordinary traffic cannot
	// push out the denials and audit records.
	rings [2]ring
	added uint64
	// lost counts records that never got here.
	lost    uint64
	losses  []loss // the latest increases of lost
	changed chan struct{}
}

type loss struct {
	noted time.Time
	total uint64
}

// keptLosses covers an hour of continuous losses, which are noted once a second.
const keptLosses = 3600

// The indexes of the rings.
const (
	allowedRing = iota
	otherRing
)

type ring struct {
	size    uint64
	entries []entry
	next    uint64 // how many were ever added
}

func (r *ring) oldest() uint64 { return r.next - uint64(len(r.entries)) }

func (r *ring) at(n uint64) entry { return r.entries[n%r.size] }

func (r *ring) add(e entry) {
	if r.next < r.size {
		r.entries = append(r.entries, e)
	} else {
		r.entries[r.next%r.size] = e
	}
	r.next++
}

// entry holds a record in wire form, a fraction of its size as a message.
type entry struct {
	order  uint64
	record []byte
}

func (e entry) flow() *adminv1.Flow {
	flow := &adminv1.Flow{}
	_ = proto.Unmarshal(e.record, flow) // Add encoded it
	return flow
}

// A position is a point between two records: the number of the next one in each ring.
type position [2]uint64

// NewHistory returns a History of size allowed flows and size other records.
func NewHistory(size int) *History {
	r := ring{size: uint64(max(size, 1))}
	return &History{began: time.Now(), rings: [2]ring{r, r}, changed: make(chan struct{})}
}

// Add appends flows, and notes that lost others never arrived.
func (h *History) Add(flows []*adminv1.Flow, lost uint64) {
	if len(flows) == 0 && lost == 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, flow := range flows {
		record, err := proto.Marshal(flow)
		if err != nil {
			lost++
			continue
		}
		r := &h.rings[allowedRing]
		if flow.Verdict != adminv1.VerdictAllow || flow.Audit != nil {
			r = &h.rings[otherRing]
		}
		r.add(entry{h.added, record})
		h.added++
	}
	if lost > 0 {
		h.lost += lost
		h.losses = append(h.losses[max(0, len(h.losses)-keptLosses):], loss{time.Now(), h.lost})
	}
	close(h.changed)
	h.changed = make(chan struct{})
}

// head is the newest end of a History at one moment.
type head struct {
	position position
	lost     uint64
	// changed is closed by the next Add.
	changed <-chan struct{}
}

func (h *History) head() head {
	h.mu.Lock()
	defer h.mu.Unlock()
	return head{position{h.rings[0].next, h.rings[1].next}, h.lost, h.changed}
}

// forward moves p past the next record before end, and returns that record.
// Overtaken counts the records on the way that have been overwritten.
func (h *History) forward(p *position, end position) (e entry, overtaken uint64, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var from int
	for i := range h.rings {
		r := &h.rings[i]
		held := min(max(p[i], r.oldest()), end[i])
		overtaken += held - p[i]
		p[i] = held
		if held < end[i] && (!ok || r.at(held).order < e.order) {
			e, from, ok = r.at(held), i, true
		}
	}
	if ok {
		p[from]++
	}
	return e, overtaken, ok
}

// backward moves p before the previous record, and returns that record.
func (h *History) backward(p *position) (e entry, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var from int
	for i := range h.rings {
		r := &h.rings[i]
		if p[i] > r.oldest() && (!ok || r.at(p[i]-1).order > e.order) {
			e, from, ok = r.at(p[i]-1), i, true
		}
	}
	if ok {
		p[from]--
	}
	return e, ok
}

// heldSince returns the time from which no record has been overwritten, and what set it.
// The ring of allowed flows counts only if asked for; the other has records of every verdict.
// The kernel keeps some events while no daemon runs, so there may be older records.
func (h *History) heldSince(allowed bool) (start time.Time, limit string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	start, limit = h.began, adminv1.LimitStart
	for i := range h.rings {
		if r := &h.rings[i]; (allowed || i == otherRing) && r.oldest() > 0 {
			if oldest := r.at(r.oldest()).flow().Time.AsTime(); oldest.After(start) {
				start, limit = oldest, adminv1.LimitHistory
			}
		}
	}
	return start, limit
}

// lostBy returns how many records had been noted as lost by a time.
func (h *History) lostBy(t time.Time) uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, l := range slices.Backward(h.losses) {
		if !l.noted.After(t) {
			return l.total
		}
	}
	return 0
}
