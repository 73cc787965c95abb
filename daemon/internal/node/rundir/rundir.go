// Package rundir looks after the directory that has the daemon's sockets and records.
package rundir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/internal/dirlock"
)

// Records returns the directory of the endpoint records.
func Records(dir string) string { return filepath.Join(dir, "endpoints") }

// Names returns the file of the addresses learned from DNS.
func Names(dir string) string { return filepath.Join(dir, "names.jsonl") }

// Summaries returns the file of the connections that the hub has yet to store.
func Summaries(dir string) string { return filepath.Join(dir, "summaries.json") }

// Manifests returns the file that lists the manifests whose objects are in force.
func Manifests(dir string) string { return filepath.Join(dir, "manifests.list") }

// WriteFile replaces a file in one step, and makes its directory if need be.
func WriteFile(path string, data []byte) error {
	dir := filepath.Dir(path)
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		err = renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(dir))
	}
	// The temporary file's name differs each time, and would make each failure look new.
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		cause.Path = dir
	}
	return err
}

// Dir is a run directory that one daemon has to itself.
type Dir struct {
	Path string
	lock dirlock.Lock
}

// Claim makes the directory if it is missing, and keeps other daemons out of it until Close.
func (d *Dir) Claim() error {
	if d.lock.Holds(d.Path) {
		return nil
	}
	var info unix.Stat_t
	if err := errors.Join(os.MkdirAll(d.Path, 0o700), unix.Stat(d.Path, &info)); err != nil {
		return fmt.Errorf("make the run directory: %w", err)
	}
	if int(info.Uid) != os.Geteuid() || info.Mode&0o022 != 0 {
		return fmt.Errorf("another user could replace the sockets and records in %s (owner %d, mode %o): let only root write there",
			d.Path, info.Uid, info.Mode&0o777)
	}
	return d.lock.Take(d.Path, datapath.ErrLocked)
}

// Close lets other daemons in.
func (d *Dir) Close() error { return d.lock.Close() }

// Disabled reports whether the file is there that says that enforcement is off.
func (d *Dir) Disabled() bool {
	_, err := os.Stat(api.DisabledFile(d.Path))
	return err == nil
}

// RestoreDisabled writes that file again if it has gone while the kernel's switch is still off.
func (d *Dir) RestoreDisabled(dp *datapath.Datapath) error {
	if !dp.Disabled() || d.Disabled() {
		return nil
	}
	err := os.WriteFile(api.DisabledFile(d.Path), nil, 0o600)
	if !dp.Disabled() { // `latchd enable` has come between
		return os.RemoveAll(api.DisabledFile(d.Path))
	}
	return err
}

// SetDisabled turns enforcement off or on, with or without a daemon. The
// kernel's switch acts at once; the file tells the plugin and later daemons.
func SetDisabled(dir, bpfDir string, disabled bool) error {
	err := datapath.SetDisabled(bpfDir, disabled)
	if !disabled {
		return errors.Join(err, os.RemoveAll(api.DisabledFile(dir)))
	}
	// With no pins there may be nothing in the kernel, and pods must still start.
	return errors.Join(err, os.MkdirAll(dir, 0o700), os.WriteFile(api.DisabledFile(dir), nil, 0o600))
}

// Teardown removes every hook, pin and record. It makes the checks of a
// starting daemon, so that wrong flags cannot harm one that runs.
func Teardown(dir, bpfDir string) error {
	var lock dirlock.Lock
	defer lock.Close()
	if err := lock.Take(dir, datapath.ErrLocked); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	release, err := datapath.ClaimNode()
	if err != nil {
		return err
	}
	defer release()
	if err := datapath.Teardown(bpfDir); err != nil {
		return err
	}
	var errs []error
	for _, path := range []string{Records(dir), Names(dir), Summaries(dir), Manifests(dir), api.CNISocket(dir), api.AdminSocket(dir), api.DisabledFile(dir)} {
		errs = append(errs, os.RemoveAll(path))
	}
	return errors.Join(errs...)
}
