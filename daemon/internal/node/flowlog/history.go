package flowlog

import (
	"cmp"
	"iter"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// History keeps the latest records. Readers pull from it at their own pace, so
// none can hold the writer up: one that is overtaken loses records, and is told.
type History struct {
	mu sync.Mutex
	// Plain allowances have a ring of their own, so that ordinary traffic
	// cannot push out the denials that someone will come looking for.
	rings [2]ring
	added uint64
	// lost counts records that never got here.
	lost    uint64
	losses  []loss // the latest rises of lost
	changed chan struct{}
}

type loss struct {
	noted time.Time
	total uint64
}

// keptLosses covers an hour of losses without a break, which are noted once a second.
const keptLosses = 3600

type ring struct {
	size    uint64
	entries []entry
	next    uint64 // how many were ever added
}

// entry holds a record in wire form, a fraction of its size as a message.
type entry struct {
	order  uint64
	record []byte
}

// NewHistory returns a History of size allowances and size other records.
func NewHistory(size int) *History {
	r := ring{size: uint64(max(size, 1))}
	return &History{rings: [2]ring{r, r}, changed: make(chan struct{})}
}

// Add appends flows, and notes that lost others never arrived.
func (h *History) Add(flows []*adminv1.Flow, lost uint64) {
	if len(flows) == 0 && lost == 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.lost += lost; lost > 0 {
		h.losses = append(h.losses[max(0, len(h.losses)-keptLosses):], loss{time.Now(), h.lost})
	}
	for _, flow := range flows {
		record, err := proto.Marshal(flow)
		if err != nil {
			h.lost++
			continue
		}
		r := &h.rings[0]
		if flow.Verdict != adminv1.VerdictAllow || flow.Audit != nil {
			r = &h.rings[1]
		}
		if e := (entry{h.added, record}); r.next < r.size {
			r.entries = append(r.entries, e)
		} else {
			r.entries[r.next%r.size] = e
		}
		r.next++
		h.added++
	}
	close(h.changed)
	h.changed = make(chan struct{})
}

// Reader is one place in a History. It is not safe for concurrent use.
type Reader struct {
	history *History
	next    [2]uint64
	lost    uint64
	changed <-chan struct{}
}

// Reader returns a reader that starts at the oldest record still held.
func (h *History) Reader() *Reader {
	h.mu.Lock()
	defer h.mu.Unlock()
	r := &Reader{history: h}
	for i := range h.rings {
		r.next[i] = h.rings[i].oldest()
	}
	return r
}

func (r *ring) oldest() uint64 { return r.next - uint64(len(r.entries)) }

// Losses counts records that a Reader will never see.
type Losses struct {
	// Upstream never reached the history. Overtaken had left it before they were read.
	Upstream, Overtaken uint64
}

// Read returns the records that r has not seen, oldest first, and how many it
// never will. It does not wait.
func (r *Reader) Read() (flows iter.Seq[*adminv1.Flow], lost Losses) {
	entries, lost := r.advance()
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Compare(a.order, b.order) })
	return func(yield func(*adminv1.Flow) bool) {
		for _, e := range entries {
			flow := &adminv1.Flow{}
			if proto.Unmarshal(e.record, flow) == nil && !yield(flow) {
				return
			}
		}
	}, lost
}

func (r *Reader) advance() (entries []entry, lost Losses) {
	h := r.history
	h.mu.Lock()
	defer h.mu.Unlock()
	lost.Upstream, r.lost, r.changed = h.lost-r.lost, h.lost, h.changed
	for i := range h.rings {
		ring := &h.rings[i]
		from := max(r.next[i], ring.oldest())
		lost.Overtaken += from - r.next[i]
		for n := from; n < ring.next; n++ {
			entries = append(entries, ring.entries[n%ring.size])
		}
		r.next[i] = ring.next
	}
	return entries, lost
}

// LostSince returns how many of the upstream losses that r has read were noted after a time.
func (r *Reader) LostSince(t time.Time) uint64 {
	r.history.mu.Lock()
	defer r.history.mu.Unlock()
	for _, l := range slices.Backward(r.history.losses) {
		if !l.noted.After(t) {
			return r.lost - min(l.total, r.lost)
		}
	}
	return r.lost
}

// Changed is closed once there is news since the last Read.
func (r *Reader) Changed() <-chan struct{} { return r.changed }
