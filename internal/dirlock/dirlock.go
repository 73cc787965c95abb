// Package dirlock keeps two processes from working in one directory.
package dirlock

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Lock is a lock on a directory, which lasts until Close or the end of the
// process. The zero value holds none.
type Lock struct{ dir *os.File }

// Take locks the directory that is now at path, unless l already has that very
// one. If another process has the lock, the error wraps held.
func (l *Lock) Take(path string, held error) error {
	if l.Holds(path) {
		return nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		dir.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = held
		}
		return fmt.Errorf("lock %s: %w", path, err)
	}
	l.Close()
	l.dir = dir
	return nil
}

// Holds reports whether the locked directory is still at path.
func (l *Lock) Holds(path string) bool {
	locked, err := l.dir.Stat() // fails if there is none
	if err != nil {
		return false
	}
	now, err := os.Stat(path)
	return err == nil && os.SameFile(locked, now)
}

// Close releases the lock, if there is one.
func (l *Lock) Close() error {
	dir := l.dir
	l.dir = nil
	if dir == nil {
		return nil
	}
	return dir.Close()
}
