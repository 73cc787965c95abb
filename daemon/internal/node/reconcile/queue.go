package reconcile

import (
	"sync"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// An event is a change from the source, an edit of the sandboxes, or neither, which only wakes the loop.
type event struct {
	update *model.Update
	edit   func(*Editor)
	// adding is the namespace of a pod whose ADD waits for this event.
	adding string
	open   bool
}

// queue numbers events in the order in which they come.
type queue struct {
	wake chan struct{}

	mu     sync.Mutex
	events []event
	last   uint64
}

func (q *queue) push(e event) (number uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.events = append(q.events, e)
	q.last++
	select {
	case q.wake <- struct{}{}:
	default:
	}
	return q.last
}

// take empties the queue, and returns the number of the last event.
func (q *queue) take() ([]event, uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	events := q.events
	q.events = nil
	return events, q.last
}

func (q *queue) lastNumber() uint64 {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.last
}
