package fqdn

import (
	"errors"
	"io/fs"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

const maxTTL = 24 * time.Hour

// expiryAfter rounds up to whole seconds, so that a name asked for without pause costs one journal line a second.
func expiryAfter(now time.Time, ttl time.Duration) time.Time {
	return now.Add(min(max(ttl, time.Second), maxTTL) + time.Second).Truncate(time.Second)
}

func earlier(a, b time.Time) time.Time { return slices.MinFunc([]time.Time{a, b}, time.Time.Compare) }

func later(a, b time.Time) time.Time { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }

// learn adds what an answer says of the names in a pod's rules, and of their known aliases.
// An address lasts for minTTL at least, and an alias for just its own TTL.
func (c *Cache) learn(pod model.PodID, answer records, minTTL time.Duration) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, matching := time.Now(), c.matcherOf(pod)
	known := c.aliases.to(pod, answer.question, matching, now)
	for _, a := range known {
		c.aliases.put(pod, a) // it has been used
	}
	// allowedAs calls add with each name in the rules that a record's owner stands for, and until when it does.
	allowedAs := func(owner string, ttl time.Duration, add func(name string, expiry time.Time)) {
		expiry := expiryAfter(now, ttl)
		if len(matching(owner)) > 0 {
			add(owner, expiry)
		}
		if owner == answer.question {
			for _, a := range known {
				add(a.name, earlier(expiry, a.expiry))
			}
		}
	}

	var lines []line
	for _, b := range answer.bindings {
		allowedAs(b.name, b.ttl, func(name string, expiry time.Time) {
			learned := pair{b.addr, name}
			if !c.entries.hasRoom(pod, learned) {
				c.refused++
				return
			}
			expiry = later(expiry, expiryAfter(now, minTTL))
			extended := c.entries.put(pod, learned, expiry)
			if extended {
				lines = append(lines, lineOf(pod, learned, expiry))
			}
		})
	}
	for _, l := range answer.links {
		allowedAs(l.name, l.ttl, func(name string, expiry time.Time) {
			a := alias{name, l.target, expiry}
			extended := c.aliases.put(pod, a)
			if extended {
				lines = append(lines, aliasLine(pod, a))
			}
		})
	}
	// A trim also keeps the journal from growing with aliases that have gone.
	shrunk := c.aliases.shrink(pod)
	if shrunk || c.entries.nearLimit(pod) {
		select {
		case c.nearLimit <- struct{}{}:
		default:
		}
	}
	err := c.journal.add(lines)
	if errors.Is(err, fs.ErrNotExist) {
		err = c.journal.rewrite(c.entries, c.aliases)
	}
	return errors.Join(c.write(), err)
}
