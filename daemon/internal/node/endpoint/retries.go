package endpoint

import (
	"maps"
	"time"
)

const longestRetry = 30 * time.Second

// retries spaces the tries at something costly: each wait is as long as all
// before it together, up to longestRetry. The zero value is ready.
type retries[K comparable] struct {
	tries map[K]tries
}

type tries struct{ first, last time.Time }

// due reports whether it is time to try, and takes it that the caller then does.
func (r *retries[K]) due(key K) bool {
	now := time.Now()
	t, tried := r.tries[key]
	if tried && now.Sub(t.last) < min(t.last.Sub(t.first), longestRetry) {
		return false
	}
	if !tried {
		t.first = now
	}
	if r.tries == nil {
		r.tries = map[K]tries{}
	}
	r.tries[key] = tries{t.first, now}
	return true
}

// age returns the time from the first try to the latest.
func (r *retries[K]) age(key K) time.Duration { return r.tries[key].last.Sub(r.tries[key].first) }

// keep forgets the other keys.
func (r *retries[K]) keep(wanted func(K) bool) {
	maps.DeleteFunc(r.tries, func(key K, _ tries) bool { return !wanted(key) })
}
