package chain

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"syscall"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/latch-policy/latch/internal/dirlock"
)

// keepInterval bounds the wait for a change that raises no event: to the
// binary, a drop-in, the target of a link, or a directory that is yet to be made.
const keepInterval = time.Second

// Lock keeps other installers off the node until it is closed.
func (n Node) Lock() (io.Closer, error) {
	if err := os.MkdirAll(n.BinDir, 0o755); err != nil {
		return nil, err
	}
	var lock dirlock.Lock
	return &lock, lock.Take(n.BinDir, errors.New("another latch-install is running there: stop it first"))
}

// Installed reports whether the node has had Latch before.
func (n Node) Installed() bool {
	_, err := os.Stat(n.binary())
	return err == nil
}

// Keep installs, and repairs the installation until ctx ends. It undoes
// nothing then, so that pods cannot start unenforced during a restart.
func (n Node) Keep(ctx context.Context) error {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return fmt.Errorf("watch %s: %w", n.ConfDir, err)
	}
	defer watcher.Close()
	tick := time.NewTicker(keepInterval)
	defer tick.Stop()

	var (
		installed fs.FileInfo
		reported  string
	)
	for {
		if err := errors.Join(checkMount(n.ConfDir), checkMount(n.BinDir)); err != nil {
			return err
		}
		_ = watcher.Add(n.ConfDir) // if it is missing, the next tick tries again

		installed, err = n.keepBinary(installed)
		if err == nil {
			err = n.chain()
		}
		reported = report(err, reported)

		select {
		case <-ctx.Done():
			return nil
		case <-watcher.Events:
			drain(watcher.Events)
		case <-watcher.Errors: // events were lost, and every pass looks at everything
		case <-tick.C:
		}
	}
}

// keepBinary installs the binary unless it still is the file last installed.
func (n Node) keepBinary(last fs.FileInfo) (fs.FileInfo, error) {
	now, err := os.Stat(n.binary())
	if err == nil && last != nil && os.SameFile(now, last) && now.ModTime().Equal(last.ModTime()) && now.Mode() == last.Mode() {
		return last, nil
	}
	if err := n.installBinary(); err != nil {
		return nil, err
	}
	return os.Stat(n.binary())
}

// checkMount fails if dir is a container's view of a directory that the node has
// since deleted. Only a new container sees the one that replaces it.
func checkMount(dir string) error {
	if info, err := os.Stat(dir); err == nil && info.Sys().(*syscall.Stat_t).Nlink == 0 {
		return fmt.Errorf("%s was deleted under its mount", dir)
	}
	return nil
}

// report logs a problem unless it is the last one again, and returns its text.
func report(err error, last string) string {
	switch {
	case err == nil:
		return ""
	case err.Error() == last:
	case errors.Is(err, ErrNoNetwork):
		slog.Info("waiting for the primary plugin", "reason", err)
	default:
		slog.Error("cannot chain", "error", err)
	}
	return err.Error()
}

func drain(events <-chan fsnotify.Event) {
	for {
		select {
		case <-events:
		case <-time.After(time.Millisecond):
			return
		}
	}
}
