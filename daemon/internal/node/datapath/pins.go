package datapath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
)

// pinFormat names the directory of the pins. It stands for the layouts in bpf/layout.h.
const pinFormat = "v1"

var anyFormat = regexp.MustCompile(`^v[0-9]+$`)

// ErrLocked means that another process has the pinned state or the run directory.
var ErrLocked = errors.New("another latchd is running")

// pins is the directory for the present format.
type pins string

func pinsIn(dir string) pins { return pins(filepath.Join(dir, pinFormat)) }

func (p pins) mapPath(name string) string  { return filepath.Join(string(p), "maps", name) }
func (p pins) linkPath(name string) string { return filepath.Join(string(p), "links", name) }

// openPins prepares the directory for pins, and locks it against other daemons.
func (d *Datapath) openPins() error {
	dir := d.config.Dir
	if err := requireBPF(dir, !d.config.NoMount); err != nil {
		return err
	}
	if err := d.lock.Take(dir, ErrLocked); err != nil {
		return err
	}
	if err := checkFormat(dir); err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(d.pins.mapPath(""), 0o700), os.MkdirAll(d.pins.linkPath(""), 0o700))
}

// RestorePins pins again whatever has lost its pin, and counts those. The
// daemon holds every map and link open, so no packet notices.
func (d *Datapath) RestorePins() (restored int, _ error) {
	d.pinsMu.Lock()
	defer d.pinsMu.Unlock()
	if err := d.openPins(); err != nil {
		return 0, err
	}
	for name, m := range d.maps {
		pinned, err := restorePin(m, d.pins.mapPath(name))
		if err != nil {
			return restored, err
		}
		if pinned {
			restored++
		}
	}
	links, err := d.links.restore()
	return restored + links, err
}

// pinnable is a map or a link.
type pinnable interface {
	Pin(path string) error
	Unpin() error
}

// restorePin reports whether an object had to be pinned again.
func restorePin(object pinnable, path string) (bool, error) {
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	// The object remembers its last pin, and would take that to be there.
	if err := object.Unpin(); err != nil {
		return false, err
	}
	return true, repin(object, path)
}

// checkFormat refuses pins of a later release, whose programs are still enforcing.
func checkFormat(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		if anyFormat.MatchString(e.Name()) && e.Name() != pinFormat {
			return fmt.Errorf("%s has pins of format %s and this latchd knows only %s: run the release that made them, or its `latchd teardown`",
				dir, e.Name(), pinFormat)
		}
	}
	return nil
}

// nextSuffix marks a pin that is about to replace another.
const nextSuffix = "-next"

// repin pins an object over whatever is at path, in one step.
func repin(object pinnable, path string) error {
	next := path + nextSuffix
	if err := unpin(next); err != nil {
		return err
	}
	if err := object.Pin(next); err != nil {
		return fmt.Errorf("pin %s: %w", path, err)
	}
	return os.Rename(next, path)
}

func unpin(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
