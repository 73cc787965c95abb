package podnet

import (
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Locate returns a path for each namespace that the node has a number for. It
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

	found, seen := map[int]string{}, map[uint64]bool{}
	for _, path := range paths {
		var info unix.Stat_t
		if unix.Stat(path, &info) != nil || seen[info.Ino] {
			continue
		}
		handle, err := open(path)
		if err != nil {
			continue
		}
		seen[info.Ino] = true
		if id, err := netlink.GetNetNsIdByFd(int(handle)); err == nil && id >= 0 {
			found[id] = path
		}
		handle.Close()
	}
	return found
}
