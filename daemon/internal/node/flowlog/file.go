package flowlog

import (
	"bytes"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// File is a log file of whole lines. It stays bounded, and other tools may rotate it too.
type File struct {
	Path string
	// MaxBytes is the size at which the file is renamed to Path.1, or 0 for never.
	MaxBytes int64
}

// Write appends lines. If it fails, the count covers whole lines only, and so
// does the file. It opens the file each time, to follow a rename or a deletion.
func (f File) Write(lines []byte) (int, error) {
	// A process that was killed while writing may have left a partial line.
	if err := f.trimPartialLine(); err != nil {
		return 0, err
	}
	if err := f.rotate(); err != nil {
		return 0, err
	}
	n, err := f.append(lines)
	if err != nil {
		return bytes.LastIndexByte(lines[:n], '\n') + 1, errors.Join(err, f.trimPartialLine())
	}
	return n, nil
}

func (f File) rotate() error {
	if info, err := os.Lstat(f.Path); err == nil && info.Mode().IsRegular() && f.MaxBytes > 0 && info.Size() >= f.MaxBytes {
		return os.Rename(f.Path, f.Path+".1")
	}
	return nil
}

func (f File) append(lines []byte) (int, error) {
	// O_NONBLOCK makes a named pipe without a reader an error rather than a wait.
	file, err := os.OpenFile(f.Path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|unix.O_NONBLOCK, 0o640)
	if err != nil {
		return 0, err
	}
	var n int
	err = reserve(file, len(lines))
	if err == nil {
		n, err = file.Write(lines)
	}
	return n, errors.Join(err, file.Close())
}

// reserve fails if the disk has no room for size more bytes. Otherwise each
// retry on a full disk would write part of a line and truncate it, and a
// collector that sees a file shrink reads it again from the start.
func reserve(file *os.File, size int) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	err = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, info.Size(), int64(size))
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return &fs.PathError{Op: "write", Path: file.Name(), Err: err}
	}
	return nil // not every kind of file can reserve space
}

// trimPartialLine truncates a regular file after its last newline.
func (f File) trimPartialLine() error {
	info, err := os.Stat(f.Path)
	if err != nil || !info.Mode().IsRegular() {
		return nil // append creates the file, or says why it cannot
	}
	file, err := os.Open(f.Path)
	if err != nil {
		return err
	}
	defer file.Close()
	end, block := info.Size(), make([]byte, 4096)
	for end > 0 {
		tail := block[:min(end, int64(len(block)))]
		end -= int64(len(tail))
		if _, err := file.ReadAt(tail, end); err != nil {
			return err
		}
		if i := bytes.LastIndexByte(tail, '\n'); i >= 0 {
			end += int64(i) + 1
			break
		}
	}
	if end == info.Size() {
		return nil
	}
	return os.Truncate(f.Path, end)
}
