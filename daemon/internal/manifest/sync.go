package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// sync applies what has changed. If a change has yet to settle, it returns when the oldest began.
func (d *Dir) sync(now time.Time, awaited bool, apply func(model.Update)) (unsettled time.Time) {
	opened := d.openedSince(now)
	if err := d.scan(now); err != nil {
		d.report(now, []string{printable.Text(fmt.Sprintf("list manifests: %v", err))})
		return time.Time{}
	}
	files := slices.SortedFunc(maps.Values(d.files), func(a, b *file) int { return cmp.Compare(a.path, b.path) })
	if d.dirty {
		unsettled = d.commit(newPlan(files), now, awaited, apply)
		d.dirty = !unsettled.IsZero()
	}
	if d.dirty {
		// A file that has just been closed began to change when it was opened.
		d.heldSince = earliest(d.heldSince, earliest(unsettled, opened))
		unsettled = d.heldSince
	}
	problems := slices.Clone(d.refused)
	for _, f := range files {
		if !f.openSince.IsZero() && now.Sub(f.openSince) >= settleTime {
			problems = append(problems, fileError(f.path, errBeingWritten).Error())
		}
	}
	d.report(now, problems)
	return earliest(unsettled, d.openedSince(now))
}

// scan reads the files that changed. It looks again after a change, so that it
// does not end with some files from before a symbolic link's swap and some from after.
func (d *Dir) scan(now time.Time) error {
	for range 3 {
		var found listing
		if err := found.walk(d.dir); err != nil {
			return err
		}
		d.dirs = found.dirs
		changed := false
		absent := maps.Clone(d.files)
		var added []*file
		for _, listed := range found.files {
			delete(absent, listed.path)
			f := d.files[listed.path]
			if f == nil {
				f = &file{path: listed.path, inherited: d.objects == nil && slices.Contains(d.inherited, listed.path)}
				d.files[f.path] = f
				added = append(added, f)
			}
			refreshed := f.refresh(listed, now)
			changed = changed || refreshed
		}
		for _, f := range absent {
			f.followRename(added)
			removed := f.markGone()
			changed = changed || removed
		}
		if !changed {
			break
		}
		d.dirty = true
	}
	return nil
}

// openedSince returns when the oldest write began that is still worth waiting for, or zero.
func (d *Dir) openedSince(now time.Time) (since time.Time) {
	for _, f := range d.files {
		if now.Sub(f.openSince) < settleTime {
			since = earliest(since, f.openSince)
		}
	}
	return since
}

// earliest ignores a time that is zero.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// commit puts the files' latest versions in force, as far as it can. A removal
// waits a moment in case the objects come back, here or in another file. Other
// changes wait with the oldest removal, since they may be one edit.
func (d *Dir) commit(p *plan, now time.Time, awaited bool, apply func(model.Update)) (unsettled time.Time) {
	d.refused = nil
	for _, f := range p.files {
		if err := p.kept[f]; err != nil {
			d.refused = append(d.refused, err.Error())
		}
	}
	// At the start a refused file has no last good objects, and the kernel may still enforce them.
	if d.objects == nil && len(p.kept) > 0 {
		return time.Time{}
	}
	unsettled, due := p.deferRemovals(now, awaited)
	overdue := !d.heldSince.IsZero() && now.Sub(d.heldSince) >= 2*settleTime
	if unsettled.IsZero() || due || overdue {
		d.applyPlan(p, apply)
		d.heldSince = time.Time{}
	}
	return unsettled
}

func (d *Dir) applyPlan(p *plan, apply func(model.Update)) {
	objects := make(objectSet, len(p.owners))
	var used []string
	for _, f := range p.files {
		if _, kept := p.kept[f]; !kept {
			f.inForce, f.inherited, f.shrunkSince = f.latest, false, time.Time{}
			if f.gone {
				delete(d.files, f.path)
			}
		}
		if len(f.inForce) > 0 {
			used = append(used, f.path)
		}
		for id, object := range f.inForce {
			// The model and the file share one copy of an object that has not changed.
			if old := d.objects[id]; old.Equal(object) {
				f.inForce[id] = old
			}
			_ = objects.add(id, f.inForce[id], f.path) // A plan has no conflicts.
		}
	}
	update := model.NewUpdate()
	for id, object := range objects {
		if !d.objects[id].Equal(object) {
			update.Put(id, object)
		}
	}
	for id := range d.objects {
		if _, ok := objects[id]; !ok {
			update.Put(id, model.Object{})
		}
	}
	d.updateServices(p.files, update)
	if d.objects == nil || !update.Empty() {
		apply(update)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.objects, d.status.Synced, d.used = objects, true, used
}

// updateServices adds to u what has changed among the files' Services.
func (d *Dir) updateServices(files []*file, u model.Update) {
	var all serviceList
	for _, f := range files {
		all.add(f.services)
	}
	services := all.join()
	for _, keys := range []map[model.Key]*model.Service{services, d.services} {
		for key := range keys {
			if !reflect.DeepEqual(services[key], d.services[key]) {
				u.Services[key] = services[key]
			}
		}
	}
	d.services = services
}
