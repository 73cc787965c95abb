package datapath

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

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
	if err != nil || s.runs(id) {
		return err
	}
	if id != 0 {
		if err := t.links.update(name, s.program); !errors.Is(err, unix.ENOLINK) {
			return err
		}
	}
	fresh, err := attachAtHead(ifindex, s.fromPod, s.program)
	if err != nil {
		return err
	}
	return t.links.put(name, fresh)
}

// At the head, since a program before ours could pass a packet for good.
func attachAtHead(ifindex int, fromPod bool, program *ebpf.Program) (link.Link, error) {
	return link.AttachTCX(link.TCXOptions{Interface: ifindex, Program: program, Attach: attachType(fromPod), Anchor: link.Head()})
}

func attachType(fromPod bool) ebpf.AttachType {
	if fromPod {
		return ebpf.AttachTCXIngress
	}
	return ebpf.AttachTCXEgress
}

// queryTCX finds nothing on a kernel without tcx, or if the interface has gone.
func queryTCX(ifindex int, fromPod bool) (link.QueryResult, error) {
	found, err := link.QueryPrograms(link.QueryOptions{Target: ifindex, Attach: attachType(fromPod)})
	// ENOSPC means that a program came between the count and the listing.
	for errors.Is(err, unix.ENOSPC) {
		found, err = link.QueryPrograms(link.QueryOptions{Target: ifindex, Attach: attachType(fromPod)})
	}
	switch {
	case err == nil:
		return *found, nil
	case errors.Is(err, unix.EINVAL), errors.Is(err, ebpf.ErrNotSupported), errors.Is(err, unix.ENODEV):
		return link.QueryResult{}, nil
	}
	return link.QueryResult{}, err
}

// twin is a second copy of a side's program, loaded when first needed. A link cannot be moved, and
// tcx refuses a program that it already has. So the new link gets the copy that the old one does not run.
type twin struct {
	datapath *Datapath
	spec     *ebpf.CollectionSpec
	name     string

	mu      sync.Mutex
	program *ebpf.Program
	id      atomic.Uint32
}

func (t *twin) load() (*ebpf.Program, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.program != nil {
		return t.program, nil
	}
	programs := map[string]*ebpf.Program{}
	if err := t.datapath.loadInto(programs, t.spec, t.name); err != nil {
		return nil, err
	}
	id, err := programID(programs[t.name])
	if err != nil {
		return nil, err
	}
	t.program = programs[t.name]
	t.id.Store(uint32(id))
	return t.program, nil
}

func (t tcx) goFirst(ifindex int, s side) error {
	id, err := t.program(ifindex, s)
	program := s.program
	if id == s.id {
		program, err = s.twin.load()
	}
	if err != nil {
		return err
	}
	fresh, err := attachAtHead(ifindex, s.fromPod, program)
	if err != nil {
		return err
	}
	return t.links.swap(tcxName(ifindex, s.fromPod), fresh)
}

func (t tcx) current(ifindex int, s side) bool {
	id, _ := t.program(ifindex, s) // a link that cannot be read counts as missing
	return s.runs(id)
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
