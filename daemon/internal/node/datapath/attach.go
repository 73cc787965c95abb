package datapath

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/dirlock"
	"github.com/latch-policy/latch/internal/nldump"
)

// ErrNoDevice means that an interface has gone.
var ErrNoDevice = errors.New("no such interface")

// vethHook is a way to run from_pod and to_pod on an interface.
type vethHook interface {
	kind() Hook
	// attach puts a program in place of any of ours.
	attach(ifindex int, side side) error
	// goFirst moves the side's program before all others of its kind, with no moment at which it does not run.
	goFirst(ifindex int, side side) error
	// current reports whether the side's program is in place.
	current(ifindex int, side side) bool
	// present reports whether any program of ours is, on that side.
	present(ifindex int, side side) bool
	detach(ifindex int) error
}

// side is one of the two programs on a veth.
type side struct {
	fromPod bool // on the interface's ingress
	program *ebpf.Program
	id      ebpf.ProgramID
	twin    *twin
}

// runs reports whether a program is the side's, or its twin.
func (s side) runs(id ebpf.ProgramID) bool {
	return id != 0 && (id == s.id || s.twin != nil && uint32(id) == s.twin.id.Load())
}

func (d *Datapath) chooseVethHook(spec *ebpf.CollectionSpec) error {
	for i, name := range []string{bpfProgLatchToPod, bpfProgLatchFromPod} {
		id, err := programID(d.programs[name])
		if err != nil {
			return err
		}
		d.sides[i] = side{name == bpfProgLatchFromPod, d.programs[name], id, &twin{datapath: d, spec: spec, name: name}}
	}
	d.veth, d.otherVeth = tcx{d.links}, clsact{}
	err := probeTCX(d.sides[0].program)
	if d.config.TCHook == TCX {
		return err
	}
	if d.config.TCHook == Auto && err != nil {
		d.logFallback(TCX, err)
	}
	if d.config.TCHook == Clsact || err != nil {
		d.veth, d.otherVeth = d.otherVeth, d.veth
	}
	return nil
}

// Attach runs this binary's programs first on a veth, which needs an entry in
// Endpoints. If one side fails, the other is still attached.
func (d *Datapath) Attach(ifindex int) error { return d.attach(ifindex, false) }

// attach puts to_pod first, to see the answers to what from_pod lets out. An older to_pod
// may need entries that only the older from_pod writes, so if it cannot be replaced, neither is.
func (d *Datapath) attach(ifindex int, replacing bool) error {
	var errs []error
	for _, s := range d.sides {
		err := d.veth.attach(ifindex, s)
		if errors.Is(err, unix.ENODEV) {
			err = ErrNoDevice
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("attach to interface %d by %s: %w", ifindex, d.veth.kind(), err))
			if replacing {
				break
			}
		}
	}
	if errs != nil {
		return errs[0]
	}
	if err := d.otherVeth.detach(ifindex); err != nil {
		return err
	}
	return cmp.Or(d.goFirst(ifindex, d.sides[0]), d.goFirst(ifindex, d.sides[1]))
}

// goFirst gives a program back the first place, if another has taken it.
func (d *Datapath) goFirst(ifindex int, s side) error {
	ahead, err := otherPrograms(ifindex, true, s)
	if len(ahead) == 0 {
		return err
	}
	if d.veth.kind() == Clsact && ahead[0].Hook == TCX {
		return fmt.Errorf("%s runs before every clsact filter: use --tc-hook=auto", ahead[0])
	}
	err = d.veth.goFirst(ifindex, s)
	if errors.Is(err, unix.ENODEV) {
		return ErrNoDevice
	}
	if err != nil {
		return fmt.Errorf("get ahead of %s: %w", ahead[0], err)
	}
	return nil
}

// Attached reports whether this binary's programs run on a veth.
func (d *Datapath) Attached(ifindex int) bool {
	return d.veth.current(ifindex, d.sides[0]) && d.veth.current(ifindex, d.sides[1])
}

// outdated reports whether a veth runs a program of an earlier latchd's.
func (d *Datapath) outdated(ifindex int) bool {
	return slices.ContainsFunc(d.sides[:], func(s side) bool {
		return d.otherVeth.present(ifindex, s) || d.veth.present(ifindex, s) && !d.veth.current(ifindex, s)
	})
}

// Hooked reports whether a veth has a program of any latchd's.
func (d *Datapath) Hooked(ifindex int) bool { return d.hookedSides(ifindex) > 0 }

func (d *Datapath) hookedSides(ifindex int) (count int) {
	for _, s := range d.sides {
		if d.veth.present(ifindex, s) || d.otherVeth.present(ifindex, s) {
			count++
		}
	}
	return count
}

// DropDeadLinks removes the pins of links whose interface has gone. It skips those that are known to be
// there. Nothing else takes a program off a veth, which would leave whatever is behind it open.
func (d *Datapath) DropDeadLinks(there func(ifindex int) bool) error {
	return tcx{d.links}.dropDead(there)
}

// Teardown removes every hook and pin. It fails while a daemon has them open.
func Teardown(dir string) error {
	// Filters and tables outlive pins, so they are looked for in any case.
	var lock dirlock.Lock
	defer lock.Close()
	err := lock.Take(dir, ErrLocked)
	if err == nil {
		err = checkFormat(dir)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// Half a datapath would drop answers to what the other half lets out.
	if err := SetDisabled(dir, true); err != nil && !errors.Is(err, errNoPins) {
		return err
	}
	links, err := nldump.Whole(netlink.LinkList)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("list interfaces: %w", err)
	}
	var errs []error
	for _, l := range links {
		index := l.Attrs().Index
		_, unpinned := os.Stat(pinsIn(dir).linkPath(tcxName(index, true)))
		if l.Attrs().MasterIndex != 0 && (unpinned == nil || clsact{}.present(index, side{fromPod: true})) {
			errs = append(errs, releaseMACs(index))
		}
		errs = append(errs, clsact{}.detach(index))
	}
	if err := errors.Join(append(errs, (&xtables{}).detach(), os.RemoveAll(string(pinsIn(dir))))...); err != nil {
		return err
	}
	_ = os.Remove(dir) // stays if it is a mount point, or holds others' pins
	return nil
}
