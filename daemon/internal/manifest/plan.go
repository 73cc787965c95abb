package manifest

import (
	"cmp"
	"fmt"
	"iter"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// plan says which version of each file is to be in force.
type plan struct {
	files []*file
	// kept holds the files whose version in force stays, each with its error if it has one.
	kept map[*file]error
	// owners has a file that defines each entry.
	owners map[entry]*file
}

// entry is what two files can disagree on: a whole object, or one label of a Namespace.
type entry struct {
	id    model.ObjectID
	label string
}

func (e entry) before(other entry) bool {
	return cmp.Or(compareIDs(e.id, other.id), cmp.Compare(e.label, other.label)) < 0
}

func (s objectSet) entries() iter.Seq[entry] {
	return func(yield func(entry) bool) {
		for id, object := range s {
			if object.Namespace == nil {
				if !yield(entry{id: id}) {
					return
				}
				continue
			}
			for label := range object.Namespace.Labels.All() {
				if !yield(entry{id, label}) {
					return
				}
			}
		}
	}
}

// lookup reports whether s has an entry, and returns its value if it is a label.
func (s objectSet) lookup(e entry) (value string, ok bool) {
	object, ok := s[e.id]
	if object.Namespace != nil {
		value, ok = object.Namespace.Labels.Lookup(e.label)
	}
	return value, ok
}

// newPlan takes the latest version of every file that has a complete and valid one.
func newPlan(files []*file) *plan {
	p := &plan{files: files, kept: map[*file]error{}}
	for _, f := range files {
		if f.err != nil || !f.openSince.IsZero() {
			p.kept[f] = f.err
		}
	}
	p.resolveConflicts()
	return p
}

func (p *plan) version(f *file) objectSet {
	if _, kept := p.kept[f]; kept {
		return f.inForce
	}
	return f.latest
}

// resolveConflicts holds back every file whose change conflicts with another
// file. The loop ends because the versions in force have no conflict.
func (p *plan) resolveConflicts() {
	for {
		conflicts := p.assignOwners()
		if len(conflicts) == 0 {
			return
		}
		for f, c := range conflicts {
			p.kept[f] = fileError(f.path, fmt.Errorf("%s: %w", c.id, conflictError(c.label, c.other.path)))
		}
	}
}

type conflict struct {
	entry
	other *file
}

// assignOwners fills owners, and returns the first conflict that each file's change causes.
func (p *plan) assignOwners() map[*file]conflict {
	p.owners = map[entry]*file{}
	conflicts := map[*file]conflict{}
	blame := func(f *file, value string, c conflict) {
		old, had := f.inForce.lookup(c.entry)
		first, blamed := conflicts[f]
		if (!had || old != value) && (!blamed || c.before(first.entry)) {
			conflicts[f] = c
		}
	}
	for _, f := range p.files {
		for e := range p.version(f).entries() {
			if other := p.owners[e]; other != nil {
				ours, _ := p.version(f).lookup(e)
				theirs, _ := p.version(other).lookup(e)
				if e.label == "" || ours != theirs {
					blame(f, ours, conflict{e, other})
					blame(other, theirs, conflict{e, f})
				}
			}
			p.owners[e] = f
		}
	}
	return conflicts
}

// deferRemovals holds back each file that lost objects only a moment ago, and
// returns when the first of them did. due reports a removal whose delay is over.
func (p *plan) deferRemovals(now time.Time, awaited bool) (oldest time.Time, due bool) {
	for _, f := range p.files {
		if p.removalDelay(f, awaited) == 0 {
			f.shrunkSince = time.Time{}
		}
	}
	// Holding one file back can remove an object that was moving between two others.
	for held := true; held; {
		held = false
		for _, f := range p.files {
			delay := p.removalDelay(f, awaited)
			if delay == 0 {
				continue
			}
			f.shrunkSince = earliest(f.shrunkSince, now)
			if now.Sub(f.shrunkSince) >= delay {
				due = true
			} else {
				p.kept[f], oldest, held = nil, earliest(oldest, f.shrunkSince), true
			}
		}
		if held {
			p.resolveConflicts()
		}
	}
	return oldest, due
}

// removalDelay returns how long to wait before removing the objects that have
// left f and that no other file defines, or zero if there are none. The wait for
// a pod is shorter while a Flush waits, since pods come and go while others start.
func (p *plan) removalDelay(f *file, awaited bool) time.Duration {
	var delay time.Duration
	for e := range f.inForce.entries() {
		_, stays := p.version(f)[e.id]
		switch {
		case stays || p.owners[e] != nil:
		case e.id.Kind == model.KindPod && awaited:
			delay = awaitedPodDelay
		default:
			return settleTime
		}
	}
	return delay
}
