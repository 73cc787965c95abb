package datapath

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrNoTrial means that Try could not begin, which says nothing about the kernel.
var ErrNoTrial = errors.New("cannot try the programs")

// Trial is a datapath that has shown what the kernel can do. No packet of the node's meets it.
type Trial struct {
	*Datapath
	// DNSErr is why domain-name rules would not work.
	DNSErr error
}

// Try loads the programs and attaches every hook as a daemon would, but in a network
// namespace and a BPF file system that only it can see. Both go with Close.
func Try(config Config, log *slog.Logger) (trial Trial, err error) {
	if err := config.validate(); err != nil {
		return Trial{}, fmt.Errorf("%w: %w", ErrNoTrial, err)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // for good, so that the thread ends with this goroutine
		trial, err = tryOnThisThread(config, log)
	}()
	<-done
	return trial, err
}

func tryOnThisThread(config Config, log *slog.Logger) (Trial, error) {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return Trial{}, fmt.Errorf("%w: make a network namespace (needs root, or SYS_ADMIN): %w", ErrNoTrial, err)
	}
	root, err := unattachedBPFFS()
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) {
		err = fmt.Errorf("%w: %w", ErrNoTrial, err)
	}
	if err != nil {
		return Trial{}, err
	}
	config.Dir, config.NoMount = fmt.Sprintf("/proc/self/fd/%d/trial", root.Fd()), true
	d, err := Open(config, log)
	if err != nil {
		root.Close()
		return Trial{}, err
	}
	d.open = append(d.open, root)
	if err := d.attachToNewVeth(); err != nil {
		d.Close()
		return Trial{}, err
	}
	tap, err := d.OpenDNSTap()
	if err == nil {
		tap.Close()
	}
	return Trial{d, err}, nil
}

// unattachedBPFFS returns the root of a new BPF file system that is mounted nowhere.
func unattachedBPFFS() (*os.File, error) {
	context, err := unix.Fsopen("bpf", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("open a BPF file system: %w", err)
	}
	defer unix.Close(context)
	if err := unix.FsconfigCreate(context); err != nil {
		return nil, fmt.Errorf("make a BPF file system: %w", err)
	}
	root, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("mount a BPF file system: %w", err)
	}
	return os.NewFile(uintptr(root), "bpffs"), nil
}

func (d *Datapath) attachToNewVeth() error {
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName = "node", "pod"
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("make a veth: %w", err)
	}
	if _, err := d.AttachVerdict(); err != nil {
		return err
	}
	return d.Attach(veth.Index)
}
