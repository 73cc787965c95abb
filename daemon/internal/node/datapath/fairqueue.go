package datapath

import (
	"cmp"
	"slices"
	"time"
)

// maxQueuedBytes is what one tenant's frames may take while they wait.
const maxQueuedBytes = 1 << 20

// fairQueue serves next the tenant whose frames have taken the least time, so that none can delay another by more than a frame.
type fairQueue struct {
	tenants []*tenantQueue // those that have frames
	// now is what the tenant last served had spent before. A newcomer starts from there.
	now time.Duration
}

type tenantQueue struct {
	name   string
	frames [][]byte
	bytes  int
	spent  time.Duration
}

// push copies a frame, or returns false if its tenant has no room.
func (q *fairQueue) push(tenant string, frame []byte) bool {
	i := slices.IndexFunc(q.tenants, func(t *tenantQueue) bool { return t.name == tenant })
	if i < 0 {
		i, q.tenants = len(q.tenants), append(q.tenants, &tenantQueue{name: tenant, spent: q.now})
	}
	t := q.tenants[i]
	if t.bytes+len(frame) > maxQueuedBytes {
		return false
	}
	t.frames, t.bytes = append(t.frames, slices.Clone(frame)), t.bytes+len(frame)
	return true
}

func (q *fairQueue) empty() bool { return len(q.tenants) == 0 }

// serve hands the next frame to f, which returns how long it took. The queue must not be empty.
func (q *fairQueue) serve(f func(frame []byte) time.Duration) {
	t := slices.MinFunc(q.tenants, func(a, b *tenantQueue) int { return cmp.Compare(a.spent, b.spent) })
	frame := t.frames[0]
	t.frames, t.bytes, q.now = t.frames[1:], t.bytes-len(frame), t.spent
	t.spent += f(frame)
	if len(t.frames) == 0 {
		q.tenants = slices.DeleteFunc(q.tenants, func(other *tenantQueue) bool { return other == t })
	}
}
