package datapath

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

var errNoBPFFS = errors.New("is not on a BPF file system (bpffs)")

// requireBPF makes dir a directory on a BPF file system, mounting one if it must and may.
func requireBPF(dir string, mount bool) error {
	dir = filepath.Clean(dir)
	// Nothing can be made in sysfs, so there the mount goes on the directory meant for it.
	const usual = "/sys/fs/bpf"
	target := dir
	if rel, err := filepath.Rel(usual, dir); err == nil && filepath.IsLocal(rel) {
		target = usual
	}
	if err := os.MkdirAll(target, 0o700); err != nil {
		return fmt.Errorf("make the directory for pins: %w", err)
	}
	var info unix.Statfs_t
	if err := unix.Statfs(target, &info); err != nil {
		return fmt.Errorf("inspect %s: %w", target, err)
	}
	if info.Type != unix.BPF_FS_MAGIC {
		if !mount {
			return fmt.Errorf("%s %w; run `mount -t bpf bpf %s` on the node", dir, errNoBPFFS, target)
		}
		if err := unix.Mount("bpf", target, "bpf", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=0700"); err != nil {
			return fmt.Errorf("%s %w, and mounting one failed: %w; run `mount -t bpf bpf %s`", dir, errNoBPFFS, err, target)
		}
	}
	return os.MkdirAll(dir, 0o700)
}

// MountOnNode puts dir on a BPF file system from a container that shares the
// node's processes. Only a privileged container's own mounts reach the node, so
// it mounts in the namespace of process 1.
func MountOnNode(dir string) error {
	if err := requireBPF(dir, false); !errors.Is(err, errNoBPFFS) {
		return err
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	node, err := os.Open("/proc/1/ns/mnt")
	if err != nil {
		return fmt.Errorf("find the node's mounts: %w", err)
	}
	defer node.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with this goroutine
		// A thread that shares its root directory cannot change its mount namespace.
		if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(node.Fd()), unix.CLONE_NEWNS)); err != nil {
			done <- fmt.Errorf("enter the node's mount namespace: %w", err)
			return
		}
		done <- requireBPF(dir, true)
	}()
	return <-done
}
