package podnet

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrNoNamespace means that a path or a number leads to no network namespace.
var ErrNoNamespace = errors.New("no such network namespace")

// NetnsID returns the node's number for the namespace at path, which the kernel gives it now if it has none.
func NetnsID(path string) (int, error) {
	// O_NONBLOCK, in case it is a pipe.
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return NoNetns, fmt.Errorf("%w: %s: %w; latchd must see it under that path", ErrNoNamespace, path, err)
	}
	defer unix.Close(fd)
	if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return NoNetns, fmt.Errorf("%w: %s is some other file", ErrNoNamespace, path)
	}
	const anyID = -1
	if err := netlink.SetNetNsIdByFd(fd, anyID); err != nil && !errors.Is(err, unix.EEXIST) {
		return NoNetns, fmt.Errorf("number the namespace %s: %w", path, err)
	}
	return netlink.GetNetNsIdByFd(fd)
}

// Locate returns a path for each namespace but the node's, by its number. It
// looks where runtimes mount them, and then at every process.
func Locate(dirs []string) map[int]string {
	var paths []string
	for _, dir := range dirs {
		entries, _ := os.ReadDir(dir) // most nodes have only one of them
		for _, e := range entries {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is well formed
	for _, process := range processes {
		paths = append(paths, process+"/ns/net")
	}

	var info unix.Stat_t
	_ = unix.Stat("/proc/thread-self/ns/net", &info) // without /proc, no path there is tried either
	found, seen := map[int]string{}, map[uint64]bool{info.Ino: true}
	for _, path := range paths {
		if unix.Stat(path, &info) != nil || seen[info.Ino] {
			continue
		}
		if id, err := NetnsID(path); err == nil {
			seen[info.Ino], found[id] = true, path
		}
	}
	return found
}
