package datapath

import (
	"crypto/sha512"
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// CheckShaping fails if Latch's clsact qdisc keeps out Calico's limit on what a pod sends. Calico makes
// an ifb device, and then an ingress qdisc with a filter that redirects to it. That qdisc
// needs clsact's place, so the limit works only if it came first and makeRoom has moved its filter.
//
// Calico does not find a moved filter when it lifts the limit, and a redirect to
// a device that has gone drops every packet. So CheckShaping removes such a filter.
func (d *Datapath) CheckShaping(ifindex int, name string) error {
	if d.veth.kind() != Clsact {
		return nil
	}
	targets := map[int]bool{}
	for _, f := range filtersOn(ifindex, true) {
		target, redirects := redirectOf(f)
		targets[target] = true
		if !redirects || target != 0 {
			continue
		}
		err := netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: *f.Attrs(), FilterType: f.Type()})
		if err != nil && !errors.Is(err, unix.ENODEV) && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("remove from %s a filter that redirects to a deleted device: %w", name, err)
		}
	}
	ifbName := fmt.Sprintf("bwcali%x", sha512.Sum512([]byte(name)))[:unix.IFNAMSIZ-1]
	ifb, _ := netlink.LinkByName(ifbName) // nil for a pod without a limit
	if ifb == nil || targets[ifb.Attrs().Index] {
		return nil
	}
	return fmt.Errorf("its policy is enforced, but not Calico's egress bandwidth limit (%s), whose qdisc cannot stand beside Latch's on %s: "+
		"use Linux 6.6 with tcx, or the bandwidth plugin", ifbName, name)
}

// redirectOf returns the interface that a u32 filter redirects to, which is zero if that has been deleted.
func redirectOf(f netlink.Filter) (ifindex int, redirects bool) {
	if u32, ok := f.(*netlink.U32); ok {
		for _, action := range u32.Actions {
			if mirred, ok := action.(*netlink.MirredAction); ok && mirred.MirredAction == netlink.TCA_EGRESS_REDIR {
				return mirred.Ifindex, true
			}
		}
	}
	return 0, false
}
