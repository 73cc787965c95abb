package manifest

import (
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// plan says which version of each file is to be in force.
type plan struct {
	// kept holds the files that stay as they are in force, each with its fault if it has one.
	kept map[*file]error
	// owners says where each object comes from.
	owners map[model.ObjectID]*file
}

func (p *plan) version(f *file) manifest {
	if _, kept := p.kept[f]; kept {
		return f.inForce
	}
	return f.latest
}

// newPlan takes the latest version of every file that has a whole and good one.
func newPlan(files []*file) *plan {
	p := &plan{kept: map[*file]error{}}
	for _, f := range files {
		if f.fault != nil || !f.openSince.IsZero() {
			p.kept[f] = f.fault
		}
	}
	p.assignOwners(files)
	return p
}

// assignOwners holds back every file that newly defines an object that another
// defines too. That ends, because the versions in force share no object.
func (p *plan) assignOwners(files []*file) {
	for clashed := true; clashed; {
		p.owners = map[model.ObjectID]*file{}
		type clash struct {
			id    model.ObjectID
			other *file
		}
		first := map[*file]clash{}
		blame := func(f, other *file, id model.ObjectID) {
			earlier, blamed := first[f]
			if _, had := f.inForce[id]; !had && (!blamed || f.latest[id].line < f.latest[earlier.id].line) {
				first[f] = clash{id, other}
			}
		}
		for _, f := range files {
			for id := range p.version(f) {
				if other := p.owners[id]; other != nil {
					blame(f, other, id)
					blame(other, f, id)
				}
				p.owners[id] = f
			}
		}
		for f, c := range first {
			p.kept[f] = duplicateError(f.path, f.latest[c.id].line, c.id, c.other.path)
		}
		clashed = len(first) > 0
	}
}

// deferRemovals holds back each file that lost objects only a moment ago, and
// returns when the first of them did. due reports a removal whose time has come.
func (p *plan) deferRemovals(files []*file, now time.Time, awaited bool) (oldest time.Time, due bool) {
	for _, f := range files {
		if p.removalDelay(f, awaited) == 0 {
			f.shrunkSince = time.Time{}
		}
	}
	// To hold one file back can strand an object that was moving between two others.
	for held := true; held; {
		held = false
		for _, f := range files {
			delay := p.removalDelay(f, awaited)
			if delay == 0 {
				continue
			}
			if f.shrunkSince = earliest(f.shrunkSince, now); now.Sub(f.shrunkSince) >= delay {
				due = true
			} else {
				p.kept[f], oldest, held = nil, earliest(oldest, f.shrunkSince), true
			}
		}
		if held {
			p.assignOwners(files)
		}
	}
	return oldest, due
}

// removalDelay returns how long to wait before believing that objects have
// left f for good, or zero if none has. Someone who waits on a removed pod is
// answered sooner, since pods come and go while others start.
func (p *plan) removalDelay(f *file, awaited bool) time.Duration {
	var delay time.Duration
	for id := range f.inForce {
		switch {
		case p.owners[id] != nil:
		case id.Kind == model.KindPod && awaited:
			delay = awaitedPodDelay
		default:
			return settleTime
		}
	}
	return delay
}
