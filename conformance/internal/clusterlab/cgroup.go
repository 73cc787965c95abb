package clusterlab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/must"
)

const cgroupRoot = "/sys/fs/cgroup"

// A hierarchy is one line of /proc/self/cgroup.
type hierarchy struct {
	controllers string // empty for cgroup v2
	mount       string
	own         string // the directory of the cgroup that this process is in
}

func hierarchies() ([]hierarchy, error) {
	text, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	lines := strings.Split(strings.TrimSpace(string(text)), "\n")
	var found []hierarchy
	for _, line := range lines {
		fields := strings.SplitN(line, ":", 3)
		subdir := strings.TrimPrefix(fields[1], "name=")
		if subdir == "" && len(lines) > 1 {
			subdir = "unified"
		}
		mount := filepath.Join(cgroupRoot, subdir)
		if _, err := os.Stat(filepath.Join(mount, "cgroup.procs")); err == nil {
			found = append(found, hierarchy{fields[1], mount, filepath.Join(mount, fields[2])})
		}
	}
	return found, nil
}

func (h hierarchy) isOnlyV2() bool { return h.mount == cgroupRoot }

// cgroupParents returns, for each hierarchy, the directory in which to make a
// node's cgroup. Under v1 that is the caller's own. Under v2 a cgroup with
// processes cannot hand controllers down, so it is the nearest one that does.
func cgroupParents() ([]string, error) {
	all, err := hierarchies()
	if err != nil {
		return nil, err
	}
	var parents []string
	for _, h := range all {
		parent := h.own
		for h.isOnlyV2() && !handsDown(parent, "cpu", "memory", "pids") {
			if parent == cgroupRoot {
				return nil, errors.New("no cgroup above this process enables the cpu, memory and pids controllers")
			}
			parent = filepath.Dir(parent)
		}
		parents = append(parents, parent)
	}
	return parents, nil
}

func handsDown(cgroup string, controllers ...string) bool {
	enabled, _ := os.ReadFile(filepath.Join(cgroup, "cgroup.subtree_control"))
	return !slices.ContainsFunc(controllers, func(name string) bool {
		return !slices.Contains(strings.Fields(string(enabled)), name)
	})
}

// confine makes the cgroups and moves process pid into them.
func confine(cgroups []string, pid int) error {
	for _, cgroup := range cgroups {
		if err := os.Mkdir(cgroup, 0o755); err != nil {
			return err
		}
		// A whole node would otherwise compete for the CPU as one process.
		settings := map[string][]byte{"cpu.shares": []byte("2048"), "cpu.weight": []byte("200")}
		// A new v1 cpuset is empty.
		for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
			if inherited, err := os.ReadFile(filepath.Join(filepath.Dir(cgroup), name)); err == nil {
				settings[name] = inherited
			}
		}
		for name, value := range settings {
			if _, err := os.Stat(filepath.Join(cgroup, name)); err != nil {
				continue
			}
			if err := os.WriteFile(filepath.Join(cgroup, name), value, 0); err != nil {
				return err
			}
		}
		if err := os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0); err != nil {
			return err
		}
	}
	return nil
}

// mountCgroups shows the node its own cgroups as the root of each hierarchy.
func mountCgroups(all []hierarchy) error {
	if len(all) == 1 && all[0].isOnlyV2() {
		// The root must hold no process if the kubelet is to enable controllers below it.
		daemons := filepath.Join(cgroupRoot, "daemons")
		return errors.Join(
			mount("cgroup2", cgroupRoot, "cgroup2", 0, ""),
			os.Mkdir(daemons, 0o755),
			os.WriteFile(filepath.Join(daemons, "cgroup.procs"), []byte("1"), 0))
	}
	errs := []error{mount("tmpfs", cgroupRoot, "tmpfs", 0, "")}
	for _, h := range all {
		kind, options := "cgroup", h.controllers
		if h.controllers == "" {
			kind = "cgroup2"
		} else if strings.HasPrefix(h.controllers, "name=") {
			options = "none," + options
		}
		errs = append(errs, os.Mkdir(h.mount, 0o755), mount(kind, h.mount, kind, 0, options))
	}
	return errors.Join(errs...)
}

// removeCgroups removes each tree, waiting for processes that are on their way out.
func removeCgroups(cgroups []string) error {
	for _, cgroup := range cgroups {
		var err error
		_ = must.Poll(time.Minute, func() error {
			err = removeCgroup(cgroup)
			if errors.Is(err, unix.EBUSY) {
				return err
			}
			return nil
		})
		if err != nil {
			return fmt.Errorf("remove cgroup: %w", err)
		}
	}
	return nil
}

func removeCgroup(cgroup string) error {
	entries, _ := os.ReadDir(cgroup)
	for _, entry := range entries {
		if entry.IsDir() {
			if err := removeCgroup(filepath.Join(cgroup, entry.Name())); err != nil {
				return err
			}
		}
	}
	if err := unix.Rmdir(cgroup); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return &fs.PathError{Op: "rmdir", Path: cgroup, Err: err}
	}
	return nil
}
