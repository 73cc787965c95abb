package manifest

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"io/fs"
	"os"
	"time"
)

// clockTick bounds how coarse a file's timestamp is. A file read that soon
// after it changed could change again and keep its timestamp.
const clockTick = 50 * time.Millisecond

// file is one manifest of a Dir.
type file struct {
	path string
	// inForce is what the model has from this file.
	inForce objectSet
	// inherited is set if the last daemon had objects from it, until its next version is in force.
	inherited bool
	// services are those of its last good version.
	services serviceList

	// latest is what the file held when last read, unless err is set.
	latest objectSet
	err    error
	digest [sha256.Size]byte
	// info is nil if the file must be read again, whatever it looks like.
	info fs.FileInfo
	gone bool

	// openSince is when the file was found open for writing, while it still is.
	openSince time.Time
	// shrunkSince is when objects went missing from it, until they leave the model.
	shrunkSince time.Time
}

// refresh reads the file if it may have changed, and reports whether it had.
func (f *file) refresh(listed listedFile, now time.Time) bool {
	if listed.err != nil {
		return f.fail(listed.err)
	}
	if f.info != nil && sameVersion(f.info, listed.info) {
		return false
	}
	f.info = nil
	text, info, err := readWhole(f.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return f.markGone()
	case errors.Is(err, errBeingWritten):
		if !f.openSince.IsZero() {
			return false
		}
		f.openSince, f.gone = now, false
		return true
	case err != nil:
		changed := f.fail(fileError(f.path, err))
		if errors.Is(err, errTooLarge) {
			f.info = info // It is not worth reading again at every poll.
		}
		return changed
	}
	wasOpen := !f.openSince.IsZero()
	f.openSince, f.gone = time.Time{}, false
	if now.Sub(changeTime(info)).Abs() > clockTick {
		f.info = info
	}
	digest := sha256.Sum256(text)
	if digest == f.digest {
		return wasOpen
	}
	f.digest = digest
	f.parse(text)
	return true
}

var errForeign = errors.New("the file no longer holds Kubernetes objects, as after a failed export: restore it or delete it")

func (f *file) parse(text []byte) {
	m, err := parseManifest(text, LoadOptions{})
	if m.foreign && (len(f.inForce) > 0 || f.inherited) {
		err = errForeign
	}
	f.latest, f.err = m.objects, nil
	if err != nil {
		f.err = fileError(f.path, err)
	} else {
		f.services = m.services
	}
}

// followRename hands a refused file's last good objects on to its new name, if that is among added.
func (f *file) followRename(added []*file) {
	if f.err == nil {
		return
	}
	for _, other := range added {
		if other.digest == f.digest && len(other.inForce) == 0 {
			other.inForce, f.inForce = f.inForce, nil
			other.err = cmp.Or(other.err, fileError(other.path, errForeign))
			return
		}
	}
}

func (f *file) fail(err error) bool {
	changed := f.err == nil || f.err.Error() != err.Error()
	*f = file{path: f.path, inForce: f.inForce, inherited: f.inherited, services: f.services, err: err}
	return changed
}

func (f *file) markGone() bool {
	changed := !f.gone
	*f = file{path: f.path, inForce: f.inForce, shrunkSince: f.shrunkSince, gone: true}
	return changed
}

func sameVersion(a, b fs.FileInfo) bool {
	return os.SameFile(a, b) && a.Size() == b.Size() && changeTime(a).Equal(changeTime(b))
}

var errBeingWritten = errors.New("still open for writing")

// readWhole reads a file that nobody is writing. Half a policy is often a
// valid one that allows more.
func readWhole(path string) ([]byte, fs.FileInfo, error) {
	in, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer in.Close()
	release, err := takeReadLease(in)
	if err != nil {
		return nil, nil, err
	}
	defer release()
	info, err := in.Stat()
	if err != nil {
		return nil, nil, err
	}
	text, err := readText(in)
	return text, info, err
}
