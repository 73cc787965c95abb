package manifest

import (
	"maps"
	"time"
)

// scan reads the files that changed. It looks again after a change, so that it
// does not end with some files from before a symbolic link's swap and some from after.
func (f *Dir) scan(now time.Time) error {
	for range 3 {
		var found listing
		if err := found.walk(f.dir); err != nil {
			return err
		}
		f.folders = found.folders
		changed := false
		absent := maps.Clone(f.files)
		for _, listed := range found.files {
			delete(absent, listed.path)
			if f.files[listed.path] == nil {
				f.files[listed.path] = &file{path: listed.path}
			}
			changed = f.files[listed.path].refresh(listed, now) || changed
		}
		for _, file := range absent {
			f.followRename(file)
			changed = file.vanish() || changed
		}
		if !changed {
			break
		}
		f.dirty = true
	}
	return nil
}

// followRename hands a broken file's last good objects on to its new name.
func (f *Dir) followRename(absent *file) {
	if absent.fault == nil {
		return
	}
	for _, file := range f.files {
		if file != absent && file.fault != nil && file.digest == absent.digest && len(file.inForce) == 0 {
			file.inForce, absent.inForce = absent.inForce, nil
			return
		}
	}
}
