package clusterlab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// A labDir holds all the files of one lab. It is always in /tmp, because the
// nodes cover /var and /run, and because a socket's path must be short.
type labDir string

const labDirPattern = "latch-cluster-*"

func (d labDir) path(parts ...string) string {
	return filepath.Join(string(d), filepath.Join(parts...))
}
func (d labDir) program(name string) string    { return d.path("bin", name) }
func (d labDir) disk(node string) string       { return d.path(node) }
func (d labDir) kubeconfig(user string) string { return d.path(user + ".kubeconfig") }
func (d labDir) log(name string) string        { return d.path(name + ".log") }
func (d labDir) socket() string                { return d.path("keeper.sock") }

// newLabDir returns a new directory and a lock on it. The directory counts as
// abandoned once no process holds that lock.
func newLabDir(primary Primary) (labDir, *os.File, error) {
	parents, err := cgroupParents()
	if err != nil {
		return "", nil, err
	}
	path, err := os.MkdirTemp("/tmp", labDirPattern)
	if err != nil {
		return "", nil, err
	}
	dir := labDir(path)
	lock, err := lockDir(path, 0)
	if err != nil {
		return "", nil, err
	}
	return dir, lock, errors.Join(
		os.WriteFile(dir.path("cgroup-parents"), []byte(strings.Join(parents, "\n")), 0o644),
		os.WriteFile(dir.path("primary"), []byte(primary), 0o644),
		os.Mkdir(dir.path("bin"), 0o755))
}

func (d labDir) primary() (Primary, error) {
	name, err := os.ReadFile(d.path("primary"))
	return Primary(name), err
}

func lockDir(path string, flags int) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|flags); err != nil {
		file.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return file, nil
}

// cgroups returns a node's cgroup in each hierarchy.
func (d labDir) cgroups(node string) ([]string, error) {
	parents, err := os.ReadFile(d.path("cgroup-parents"))
	if err != nil {
		return nil, err
	}
	var cgroups []string
	for parent := range strings.SplitSeq(string(parents), "\n") {
		cgroups = append(cgroups, filepath.Join(parent, filepath.Base(string(d))+"-"+node))
	}
	return cgroups, nil
}

// remove deletes what outlives a lab's processes: its cgroups and its files.
func (d labDir) remove() error {
	for _, node := range nodeSpecs {
		cgroups, err := d.cgroups(node.Name)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if err := removeCgroups(cgroups); err != nil {
			return err
		}
	}
	return os.RemoveAll(string(d))
}

// removeAbandoned clears up after labs whose owner and keeper were both killed.
func removeAbandoned() error {
	marks, err := filepath.Glob(filepath.Join("/tmp", labDirPattern, "cgroup-parents"))
	errs := []error{err}
	for _, mark := range marks {
		dir := labDir(filepath.Dir(mark))
		var info unix.Stat_t
		if unix.Lstat(string(dir), &info) != nil || int(info.Uid) != os.Geteuid() {
			continue
		}
		if lock, err := lockDir(string(dir), unix.LOCK_NB); err == nil {
			errs = append(errs, dir.remove(), lock.Close())
		}
	}
	return errors.Join(errs...)
}

// startLogged starts cmd with its output appended to the named log.
func (d labDir) startLogged(cmd *exec.Cmd, name string) error {
	log, err := os.OpenFile(d.log(name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	return cmd.Start()
}
