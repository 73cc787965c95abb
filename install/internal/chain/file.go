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

	"golang.org/x/sys/unix"
)

const (
	// tempPattern has no ending that a runtime loads.
	tempPattern = ".latch-*.tmp"
	// maxFileSize has room for the plugin's binary, and for a record of libcni's cache.
	maxFileSize = 64 << 20
	// writerPatience is how long a file that is open for writing counts as unfinished.
	writerPatience = 2 * time.Second
	// openGrace lets an open(2) that found a file just before we displaced it finish.
	openGrace = 50 * time.Millisecond
)

// errChanged means that a file's owner wrote it meanwhile, and that write stands.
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
	// To open a pipe would block.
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
	for deadline := time.Now().Add(writerPatience); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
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

// attributes are a file's mode and owner.
type attributes struct {
	mode     fs.FileMode
	uid, gid int
}

func ownedByUs(mode fs.FileMode) attributes { return attributes{mode, -1, -1} }

func (s snapshot) attributes() attributes {
	stat := s.info.Sys().(*syscall.Stat_t)
	return attributes{s.info.Mode(), int(stat.Uid), int(stat.Gid)}
}

// stage writes a temporary file beside path, and returns its name.
func stage(path string, text []byte, attrs attributes) (string, error) {
	f, err := os.CreateTemp(filepath.Dir(path), tempPattern)
	if err != nil {
		return "", fmt.Errorf("write %s: %w", path, err)
	}
	_, err = f.Write(text)
	if err := errors.Join(err, f.Chown(attrs.uid, attrs.gid), f.Chmod(attrs.mode), f.Sync(), f.Close()); err != nil {
		os.Remove(f.Name())
		return "", fmt.Errorf("write %s: %w", path, err)
	}
	return f.Name(), nil
}

// put writes a file of our own atomically, unless it is as wanted already.
func put(path string, text []byte, attrs attributes) (changed bool, err error) {
	if now, err := read(path); err == nil && bytes.Equal(now.text, text) && now.info.Mode() == attrs.mode {
		return false, nil
	}
	temp, err := stage(path, text, attrs)
	if err != nil {
		return false, err
	}
	defer os.Remove(temp)
	return true, os.Rename(temp, path)
}

// swap atomically replaces another program's file, provided it still is old.
// There is no lock that its owner would honour, so swap exchanges the two
// files, looks at what it displaced, and puts that back if it is news.
func swap(path string, old snapshot, text []byte) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	temp, err := stage(path, text, old.attributes())
	if err != nil {
		return err
	}
	defer os.Remove(temp)

	// Staging syncs the disk, which is time enough for most races.
	if now, err := read(path); err != nil || !now.equal(old) {
		return errChanged
	}
	return exchange(temp, path, old, snapshot{text, old.info})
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

// retry repeats a step for as long as it loses races, within reason.
func retry(step func() error) (err error) {
	for range 10 {
		if err = step(); !errors.Is(err, errChanged) {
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

// list returns the paths in a folder, which need not exist, in sorted order.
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
