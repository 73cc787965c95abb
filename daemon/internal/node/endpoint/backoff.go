package endpoint

import (
	"maps"
	"sync"
	"time"
)

const firstBackoff = time.Second

// backoff spaces the repairs of a sandbox whose hooks keep being displaced, so that Latch and another
// agent do not take turns in a tight loop. Two repairs come at once, and each later wait is twice
// the last, up to longestRetry. It is safe for concurrent use, and the zero value is ready.
type backoff struct {
	mu    sync.Mutex
	waits map[string]pause
}

type pause struct {
	from   time.Time
	length time.Duration
}

// waiting reports whether it is too early for another repair.
func (b *backoff) waiting(id string, now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return now.Sub(b.waits[id].from) < b.waits[id].length
}

// repaired starts the next wait. A sandbox that has been left alone for long enough starts over.
func (b *backoff) repaired(id string, now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.waits == nil {
		b.waits = map[string]pause{}
	}
	maps.DeleteFunc(b.waits, func(_ string, p pause) bool { return now.Sub(p.from) > 2*longestRetry })
	next := pause{from: now}
	if last, again := b.waits[id]; again {
		next.length = min(max(2*last.length, firstBackoff), longestRetry)
	}
	b.waits[id] = next
}
