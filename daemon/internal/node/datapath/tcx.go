package datapath

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// tcx attaches by links, which last as long as their pins.
type tcx struct{ pins pins }

func probeTCX(program *ebpf.Program) error {
	_, err := link.AttachTCX(link.TCXOptions{Interface: math.MaxInt32, Program: program, Attach: ebpf.AttachTCXIngress})
	if errors.Is(err, unix.ENODEV) {
		return nil
	}
	return fmt.Errorf("tcx needs Linux 6.6: %w", err)
}

func (tcx) kind() Hook { return TCX }

func (t tcx) path(ifindex int, fromPod bool) string {
	if fromPod {
		return t.pins.linkPath(fmt.Sprint("from-pod-", ifindex))
	}
	return t.pins.linkPath(fmt.Sprint("to-pod-", ifindex))
}

// open returns the pinned link and its program, or nil if it is missing or detached.
func (t tcx) open(ifindex int, fromPod bool) (link.Link, ebpf.ProgramID, error) {
	l, err := link.LoadPinnedLink(t.path(ifindex, fromPod), nil)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, 0, nil
	}
	if err != nil {
		return nil, 0, err
	}
	info, err := l.Info()
	if err != nil || info.TCX() == nil || int(info.TCX().Ifindex) != ifindex {
		l.Close()
		return nil, 0, err
	}
	return l, info.Program, nil
}

func (t tcx) attach(ifindex int, s side) error {
	l, id, err := t.open(ifindex, s.fromPod)
	if err != nil {
		return err
	}
	if l != nil {
		defer l.Close()
		if id == s.id {
			return nil
		}
		if err := l.Update(s.program); !errors.Is(err, unix.ENOLINK) {
			return err
		}
	}
	// At the head, since a program before ours could pass a packet for good.
	options := link.TCXOptions{Interface: ifindex, Program: s.program, Attach: ebpf.AttachTCXEgress, Anchor: link.Head()}
	if s.fromPod {
		options.Attach = ebpf.AttachTCXIngress
	}
	fresh, err := link.AttachTCX(options)
	// A link that has just lost its pin lingers until the kernel gets round to it.
	for try := 0; errors.Is(err, unix.EEXIST) && try < 100; try++ {
		time.Sleep(10 * time.Millisecond)
		fresh, err = link.AttachTCX(options)
	}
	if err != nil {
		return err
	}
	defer fresh.Close()
	if err := unpin(t.path(ifindex, s.fromPod)); err != nil {
		return err
	}
	return fresh.Pin(t.path(ifindex, s.fromPod))
}

func (t tcx) current(ifindex int, s side) bool {
	l, id, _ := t.open(ifindex, s.fromPod)
	if l == nil {
		return false
	}
	l.Close()
	return id == s.id
}

func (t tcx) present(ifindex int, s side) bool {
	l, _, _ := t.open(ifindex, s.fromPod)
	if l != nil {
		l.Close()
	}
	return l != nil
}

func (t tcx) detach(ifindex int) error {
	return unpin(t.path(ifindex, true), t.path(ifindex, false))
}

func (t tcx) dropDead(there func(int) bool) error {
	pinned, err := os.ReadDir(t.pins.linkPath(""))
	errs := []error{err}
	for _, pin := range pinned {
		side, number, _ := strings.Cut(pin.Name(), "-pod-")
		ifindex, err := strconv.Atoi(number)
		if err != nil || there(ifindex) {
			continue // the verdict's, or in use
		}
		if l, _, err := t.open(ifindex, side == "from"); l != nil {
			l.Close()
		} else if err == nil {
			errs = append(errs, unpin(t.pins.linkPath(pin.Name())))
		}
	}
	return errors.Join(errs...)
}
