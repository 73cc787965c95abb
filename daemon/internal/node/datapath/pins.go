package datapath

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/latch-policy/latch/internal/dirlock"
)

// pinFormat names the folder of the pins. It stands for the layouts in bpf/layout.h.
const pinFormat = "v1"

var anyFormat = regexp.MustCompile(`^v[0-9]+$`)

// ErrLocked means that another process has the pinned state or the run folder.
var ErrLocked = errors.New("another latchd is running")

// pins is the folder for the present format.
type pins string

func pinsIn(dir string) pins { return pins(filepath.Join(dir, pinFormat)) }

func (p pins) mapPath(name string) string  { return filepath.Join(string(p), "maps", name) }
func (p pins) linkPath(name string) string { return filepath.Join(string(p), "links", name) }

// openPins prepares dir and locks it until the closer is closed.
func openPins(dir string, mount bool) (pins, io.Closer, error) {
	if err := requireBPF(dir, mount); err != nil {
		return "", nil, err
	}
	lock, err := dirlock.Take(dir, ErrLocked)
	if err != nil {
		return "", nil, err
	}
	p := pinsIn(dir)
	if err = checkFormat(dir); err == nil {
		err = errors.Join(os.MkdirAll(p.mapPath(""), 0o700), os.MkdirAll(p.linkPath(""), 0o700))
	}
	if err != nil {
		lock.Close()
		return "", nil, err
	}
	return p, lock, nil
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
func repin(object interface{ Pin(string) error }, path string) error {
	next := path + nextSuffix
	if err := unpin(next); err != nil {
		return err
	}
	if err := object.Pin(next); err != nil {
		return fmt.Errorf("pin %s: %w", path, err)
	}
	return os.Rename(next, path)
}

// unpin drops a pin. The kernel frees the object later, which is much quicker than detaching.
func unpin(paths ...string) error {
	var errs []error
	for _, path := range paths {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
