package clusterlab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// kubeletSysctls are machine-wide, and the kubelet insists on these values.
// The node sees plain files that hold them.
var kubeletSysctls = map[string]string{
	"vm/overcommit_memory":      "1",
	"vm/panic_on_oom":           "0",
	"kernel/panic":              "10",
	"kernel/panic_on_oops":      "1",
	"kernel/keys/root_maxkeys":  "1000000",
	"kernel/keys/root_maxbytes": "25000000",
}

// mountNode turns a copy of the machine's mounts into a node's: the machine's
// files are read-only, what a node keeps over a reboot is in its disk directory,
// and /run and /sys/fs/bpf start empty.
func mountNode(lab labDir, disk string, cgroups []hierarchy) error {
	// Nothing that follows may run unless this has cut the copy off from the machine.
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	overlay := fmt.Sprintf("lowerdir=/etc,upperdir=%[1]s/etc-upper,workdir=%[1]s/etc-work", disk)
	steps := []func() error{
		func() error { return bind(string(lab), string(lab)) },
		func() error { return mount("", "/", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "") },
		func() error { return mount("proc", "/proc", "proc", 0, "") },
		func() error { return bindPrograms(lab, disk) },
		func() error { return bind(filepath.Join(disk, "var"), "/var") },
		func() error { return bind(filepath.Join(disk, "opt"), "/opt") },
		func() error { return mount("overlay", "/etc", "overlay", 0, overlay) },
		func() error { return os.MkdirAll("/etc/cni", 0o755) },
		func() error { return bind(filepath.Join(disk, "cni"), "/etc/cni") },
		func() error { return mount("tmpfs", "/run", "tmpfs", 0, "mode=755") },
		func() error { return errors.Join(os.Mkdir("/run/netns", 0o755), os.Mkdir(nodeTemp, 0o755)) },
		func() error { return unix.Unmount("/sys", unix.MNT_DETACH) },
		func() error { return mount("sysfs", "/sys", "sysfs", 0, "") },
		func() error { return mount("", "/sys", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "") },
		func() error { return mount("bpf", "/sys/fs/bpf", "bpf", 0, "") },
		func() error { return mountCgroups(cgroups) },
		maskSysctls,
		// Mount propagation in pods needs shared mounts. These are new peer groups.
		func() error { return mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "") },
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

const nodeTemp = "/run/tmp"

// bindPrograms keeps the node's programs in reach if they lie under /var or /opt.
func bindPrograms(lab labDir, disk string) error {
	for _, name := range []string{"kubelet", "kube-proxy"} {
		target := filepath.Join(disk, name)
		if err := errors.Join(os.WriteFile(target, nil, 0o755), bind(lab.program(name), target)); err != nil {
			return err
		}
	}
	return nil
}

func maskSysctls() error {
	var errs []error
	for _, tree := range []string{"/proc/sys/vm", "/proc/sys/kernel", "/proc/sys/fs"} {
		errs = append(errs, bind(tree, tree), mount("", tree, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	}
	for name, value := range kubeletSysctls {
		file := filepath.Join(nodeTemp, filepath.Base(name))
		errs = append(errs, os.WriteFile(file, []byte(value), 0o644), bind(file, "/proc/sys/"+name))
	}
	return errors.Join(errs...)
}

func bind(source, target string) error { return mount(source, target, "", unix.MS_BIND, "") }

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}
