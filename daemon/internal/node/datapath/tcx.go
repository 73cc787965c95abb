package datapath

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// tcx attaches by links, which last until their interface goes.
type tcx struct{ links *links }

func probeTCX(program *ebpf.Program) error {
	_, err := link.AttachTCX(link.TCXOptions{Interface: math.MaxInt32, Program: program, Attach: ebpf.AttachTCXIngress})
	if errors.Is(err, unix.ENODEV) {
		return nil
	}
	return fmt.Errorf("tcx needs Linux 6.6: %w", err)
}

func (tcx) kind() Hook { return TCX }

func tcxName(ifindex int, fromPod bool) string {
	if fromPod {
		return fmt.Sprint("from-pod-", ifindex)
	}
	return fmt.Sprint("to-pod-", ifindex)
}

func attachedTo(info *link.Info, ifindex int) bool {
	return info != nil && info.TCX() != nil && int(info.TCX().Ifindex) == ifindex
}

// program returns what runs on one side, or zero if the link is missing or detached.
func (t tcx) program(ifindex int, s side) (ebpf.ProgramID, error) {
	info, err := t.links.info(tcxName(ifindex, s.fromPod))
	if !attachedTo(info, ifindex) {
		return 0, err
	}
	return info.Program, nil
}

func (t tcx) attach(ifindex int, s side) error {
	name := tcxName(ifindex, s.fromPod)
	id, err := t.program(ifindex, s)
	if err != nil || id == s.id {
		return err
	}
	if id != 0 {
		if err := t.links.update(name, s.program); !errors.Is(err, unix.ENOLINK) {
			return err
		}
	}
	// At the head, since a program before ours could pass a packet for good.
	options := link.TCXOptions{Interface: ifindex, Program: s.program, Attach: ebpf.AttachTCXEgress, Anchor: link.Head()}
	if s.fromPod {
		options.Attach = ebpf.AttachTCXIngress
	}
	fresh, err := link.AttachTCX(options)
	if err != nil {
		return err
	}
	return t.links.put(name, fresh)
}

func (t tcx) current(ifindex int, s side) bool {
	id, _ := t.program(ifindex, s) // a link that cannot be read counts as missing
	return id == s.id
}

func (t tcx) present(ifindex int, s side) bool {
	id, _ := t.program(ifindex, s)
	return id != 0
}

func (t tcx) detach(ifindex int) error {
	return errors.Join(t.links.drop(tcxName(ifindex, true), always), t.links.drop(tcxName(ifindex, false), always))
}

func (t tcx) dropDead(there func(int) bool) error {
	names, err := t.links.names()
	errs := []error{err}
	for _, name := range names {
		_, number, _ := strings.Cut(strings.TrimSuffix(name, nextSuffix), "-pod-")
		ifindex, err := strconv.Atoi(number)
		if err == nil && !there(ifindex) { // the others are the verdict's, or in use
			errs = append(errs, t.links.drop(name, func(info *link.Info) bool { return !attachedTo(info, ifindex) }))
		}
	}
	return errors.Join(errs...)
}
