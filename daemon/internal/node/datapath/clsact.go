package datapath

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// clsact attaches by tc filters, which last as long as the interface.
type clsact struct{}

// Our filters go by their handle, and come before all others.
const (
	filterHandle   = 0x1a7c
	spareHandle    = filterHandle + 1 // stands in while the filter moves
	filterPriority = 1
)

func (clsact) kind() Hook { return Clsact }

func device(ifindex int) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: ifindex}}
}

func parent(fromPod bool) uint32 {
	if fromPod {
		return netlink.HANDLE_MIN_INGRESS
	}
	return netlink.HANDLE_MIN_EGRESS
}

// filtersOn returns the filters that one side's packets meet, in order. There are none if they cannot be listed.
func filtersOn(ifindex int, fromPod bool) []netlink.Filter {
	filters, _ := netlink.FilterList(device(ifindex), parent(fromPod))
	return slices.DeleteFunc(filters, func(f netlink.Filter) bool { return f.Attrs().Chain != nil && *f.Attrs().Chain != 0 })
}

// ours returns our filter with a handle, or nil.
func ours(filters []netlink.Filter, handle uint32) *netlink.BpfFilter {
	for _, f := range filters {
		if bpf, ok := f.(*netlink.BpfFilter); ok && bpf.Handle == handle && bpf.Priority == filterPriority {
			return bpf
		}
	}
	return nil
}

// putFilter keeps the place of a filter that it replaces. A new one runs first within its priority.
func putFilter(ifindex int, s side, handle uint32) error {
	return netlink.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: ifindex, Parent: parent(s.fromPod), Handle: handle, Priority: filterPriority, Protocol: unix.ETH_P_ALL,
		},
		Fd: s.program.FD(), Name: "latch", DirectAction: true,
	})
}

func removeFilter(ifindex int, fromPod bool, handle uint32) error {
	f := ours(filtersOn(ifindex, fromPod), handle)
	if f == nil {
		return nil
	}
	err := netlink.FilterDel(&netlink.BpfFilter{FilterAttrs: f.FilterAttrs, Fd: -1})
	if err != nil && ours(filtersOn(ifindex, fromPod), handle) != nil {
		return fmt.Errorf("remove the filter from interface %d: %w", ifindex, err)
	}
	return nil
}

func (c clsact) attach(ifindex int, s side) error {
	filters := filtersOn(ifindex, s.fromPod)
	if ours(filters, spareHandle) != nil {
		return c.goFirst(ifindex, s) // which a daemon has left unfinished
	}
	old := ours(filters, filterHandle)
	if old != nil && old.Id == int(s.id) {
		return nil
	}
	if old == nil {
		if err := makeRoom(ifindex, s.fromPod); err != nil {
			return err
		}
	}
	return putFilter(ifindex, s, filterHandle)
}

func (clsact) goFirst(ifindex int, s side) error {
	if err := putFilter(ifindex, s, spareHandle); err != nil {
		return err
	}
	if err := removeFilter(ifindex, s.fromPod, filterHandle); err != nil {
		return err
	}
	if err := putFilter(ifindex, s, filterHandle); err != nil {
		return err
	}
	return removeFilter(ifindex, s.fromPod, spareHandle)
}

func clsactQdisc(ifindex int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: ifindex, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0)}}
}

// makeRoom gives an interface a clsact qdisc with the first priority free. The
// bandwidth plugin leaves an ingress qdisc, which cannot stand beside one, and
// a filter at that priority; its filters are moved along.
func makeRoom(ifindex int, fromPod bool) error {
	err := netlink.QdiscAdd(clsactQdisc(ifindex))
	if !errors.Is(err, unix.EEXIST) {
		return err
	}
	qdiscs, err := netlink.QdiscList(device(ifindex))
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return err
	}
	ingress := slices.IndexFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Type() == "ingress" })
	fromPod = fromPod || ingress >= 0
	filters, err := netlink.FilterList(device(ifindex), parent(fromPod))
	if err != nil {
		return err
	}
	if ingress < 0 {
		// Filters of one kind and protocol can share a priority, and the newest runs first.
		if i := slices.IndexFunc(filters, inTheWay); i >= 0 {
			return fmt.Errorf("a %s filter has tc priority %d, which Latch needs in order to run first", filters[i].Type(), filterPriority)
		}
		return nil
	}

	for _, f := range filters {
		if _, movable := f.(*netlink.U32); !movable {
			return fmt.Errorf("an ingress qdisc is in the way of clsact, and its %s filter cannot be moved", f.Type())
		}
	}
	if err := errors.Join(netlink.QdiscDel(qdiscs[ingress]), netlink.QdiscAdd(clsactQdisc(ifindex))); err != nil {
		return fmt.Errorf("replace the ingress qdisc: %w", err)
	}
	for _, f := range filters {
		attrs := f.Attrs()
		attrs.Parent, attrs.Handle, attrs.Priority = parent(true), 0, attrs.Priority+1
		moved := f.(*netlink.U32)
		moved.RedirIndex = 0 // a shorthand for one of its actions, which would be added twice
		for _, action := range moved.Actions {
			action.Attrs().Index = 0
		}
		if err := netlink.FilterAdd(moved); err != nil {
			return fmt.Errorf("move a filter from the ingress qdisc: %w", err)
		}
	}
	return nil
}

func inTheWay(f netlink.Filter) bool {
	return f.Attrs().Priority == filterPriority && (f.Type() != "bpf" || f.Attrs().Protocol != unix.ETH_P_ALL)
}

func (clsact) current(ifindex int, s side) bool {
	f := ours(filtersOn(ifindex, s.fromPod), filterHandle)
	return f != nil && f.Id == int(s.id)
}

func (clsact) present(ifindex int, s side) bool {
	filters := filtersOn(ifindex, s.fromPod)
	return ours(filters, filterHandle) != nil || ours(filters, spareHandle) != nil
}

// detach leaves the qdisc: deleting one stops the interface for a moment.
func (c clsact) detach(ifindex int) error {
	var errs []error
	for _, fromPod := range []bool{true, false} {
		if c.present(ifindex, side{fromPod: fromPod}) {
			errs = append(errs, removeFilter(ifindex, fromPod, filterHandle), removeFilter(ifindex, fromPod, spareHandle))
		}
	}
	return errors.Join(errs...)
}
