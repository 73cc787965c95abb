package chain

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

const (
	// tempPattern names temporary files. No runtime loads that extension.
	tempPattern = ".latch-*.tmp"
	// maxFileSize has room for the plugin's binary, and for a record of libcni's cache.
	maxFileSize = 64 << 20
	// writerTimeout is how long a file that is open for writing counts as unfinished.
	writerTimeout = 2 * time.Second
	// openGrace lets an open(2) that found a file just before we displaced it finish.
	openGrace = 50 * time.Millisecond
)

// errChanged means that a file's owner wrote it meanwhile, and that write was kept.
var errChanged = errors.New("the file keeps changing")

// snapshot is a file's content and attributes at one moment.
type snapshot struct {
	text []byte
	info fs.FileInfo
}

func (s snapshot) equal(o snapshot) bool {
	return bytes.Equal(s.text, o.text) && s.info.Mode() == o.info.Mode()
}

func read(path string) (snapshot, error) { return readAtMost(path, maxFileSize) }

// readAtMost waits for a writer to close the file, then reads it.
func readAtMost(path string, limit int64) (snapshot, error) {
	// Opening a pipe would block.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return snapshot{}, fmt.Errorf("%s: not a regular file", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return snapshot{}, err
	}
	defer f.Close()

	// The kernel refuses a read lease while anyone has the file open for
	// writing, and holds new writers back until we close it. Where there are
	// no leases, we read what there is.
	for deadline := time.Now().Add(writerTimeout); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if _, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK); !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	info, err := f.Stat()
	if err != nil {
		return snapshot{}, err
	}
	if info.Size() > limit {
		return snapshot{}, fmt.Errorf("%s: larger than %d MiB", path, limit>>20)
	}
	text, err := io.ReadAll(f)
	return snapshot{text, info}, err
}

// put writes a file of our own atomically, unless it is as wanted already.
func put(path string, text []byte, mode fs.FileMode) (changed bool, err error) {
	if now, err := read(path); err == nil && bytes.Equal(now.text, text) && now.info.Mode() == mode {
		return false, nil
	}
	// renameio.WriteFile would keep the old file's mode.
	f, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
	if err != nil {
		return false, err
	}
	defer f.Cleanup() //nolint:errcheck // removeTemps deletes what is left
	if _, err := f.Write(text); err != nil {
		return false, err
	}
	return true, f.CloseAtomicallyReplace()
}

// swap atomically replaces another program's file, provided it still equals old.
// Its owner takes no lock, so swap exchanges the two files, reads the one that
// it displaced, and puts that back if it had changed.
func swap(path string, old snapshot, text []byte) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	temp, err := os.CreateTemp(filepath.Dir(path), tempPattern)
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	owner := old.info.Sys().(*syscall.Stat_t)
	_, err = temp.Write(text)
	if err := errors.Join(err, temp.Chown(int(owner.Uid), int(owner.Gid)), temp.Chmod(old.info.Mode()), temp.Sync(), temp.Close()); err != nil {
		return err
	}

	// The sync takes long enough for most concurrent writes to show here.
	if now, err := read(path); err != nil || !now.equal(old) {
		return errChanged
	}
	return exchange(temp.Name(), path, old, snapshot{text, old.info})
}

// exchange moves incoming, which is in temp, to path, where expected should be.
func exchange(temp, path string, expected, incoming snapshot) error {
	var outcome error
	for {
		err := unix.Renameat2(unix.AT_FDCWD, temp, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE)
		switch {
		case errors.Is(err, unix.ENOENT):
			return errChanged
		case errors.Is(err, unix.EINVAL): // the file system cannot exchange
			return os.Rename(temp, path)
		case err != nil:
			return fmt.Errorf("replace %s: %w", path, err)
		}
		time.Sleep(openGrace)
		displaced, err := read(temp)
		if err != nil {
			return fmt.Errorf("replace %s: %w", path, err)
		}
		if displaced.equal(expected) {
			return outcome
		}
		expected, incoming, outcome = incoming, displaced, errChanged
	}
}

// retry repeats a step that loses a race with a file's owner, up to ten times.
func retry(step func() error) (err error) {
	for range 10 {
		err = step()
		if !errors.Is(err, errChanged) {
			break
		}
	}
	return err
}

// remove deletes a file, which need not exist.
func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// list returns the paths in a directory, which need not exist, in sorted order.
func list(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var paths []string
	for _, e := range entries {
		paths = append(paths, filepath.Join(dir, e.Name()))
	}
	return paths, err
}
