package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// sync applies what has changed. If a change has yet to settle, it returns when the oldest began.
func (f *Dir) sync(now time.Time, awaited bool, apply func(model.Update)) (unsettled time.Time) {
	opened := f.openedSince(now)
	if err := f.scan(now); err != nil {
		f.report(now, []string{printable.Text(fmt.Sprintf("list manifests: %v", err))})
		return time.Time{}
	}
	files := slices.SortedFunc(maps.Values(f.files), func(a, b *file) int { return cmp.Compare(a.path, b.path) })
	if f.dirty {
		unsettled = f.commit(files, now, awaited, apply)
		if f.dirty = !unsettled.IsZero(); f.dirty {
			// A file that has just been closed began to change when it was opened.
			f.heldSince = earliest(f.heldSince, earliest(unsettled, opened))
			unsettled = f.heldSince
		}
	}
	problems := slices.Clone(f.faults)
	for _, file := range files {
		if !file.openSince.IsZero() && now.Sub(file.openSince) >= settleTime {
			problems = append(problems, fileError(file.path, errBeingWritten).Error())
		}
	}
	f.report(now, problems)
	return earliest(unsettled, f.openedSince(now))
}

// openedSince returns when the oldest write began that is still worth waiting for, or zero.
func (f *Dir) openedSince(now time.Time) (since time.Time) {
	for _, file := range f.files {
		if now.Sub(file.openSince) < settleTime {
			since = earliest(since, file.openSince)
		}
	}
	return since
}

// earliest passes over a time that is zero.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// commit puts the files' latest versions in force, as far as it can. A removal
// waits a moment in case the objects come back, here or in another file. Other
// changes wait with the oldest removal, since they may be one edit.
func (f *Dir) commit(files []*file, now time.Time, awaited bool, apply func(model.Update)) (unsettled time.Time) {
	plan := newPlan(files)
	f.faults = nil
	for _, file := range files {
		if fault := plan.kept[file]; fault != nil {
			f.faults = append(f.faults, fault.Error())
		}
	}
	if f.objects == nil && len(plan.kept) > 0 {
		return time.Time{}
	}

	unsettled, due := plan.deferRemovals(files, now, awaited)
	overdue := !f.heldSince.IsZero() && now.Sub(f.heldSince) >= 2*settleTime
	if !unsettled.IsZero() && !due && !overdue {
		return unsettled
	}
	f.enact(plan, files, apply)
	f.heldSince = time.Time{}
	return unsettled
}

func (f *Dir) enact(plan *plan, files []*file, apply func(model.Update)) {
	update := model.NewUpdate()
	objects := make(map[model.ObjectID]model.Object, len(plan.owners))
	for _, file := range files {
		if _, kept := plan.kept[file]; !kept {
			file.inForce, file.shrunkSince = file.latest, time.Time{}
			if file.gone {
				delete(f.files, file.path)
			}
		}
		for id, def := range file.inForce {
			if old := f.objects[id]; old.Equal(def.Object) {
				def.Object = old
				file.inForce[id] = def
			} else {
				update.Put(id, def.Object)
			}
			objects[id] = def.Object
		}
	}
	for id := range f.objects {
		if plan.owners[id] == nil {
			update.Put(id, model.Object{})
		}
	}
	if f.objects == nil || !update.Empty() {
		apply(update)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.objects, f.status.Synced = objects, true
}
