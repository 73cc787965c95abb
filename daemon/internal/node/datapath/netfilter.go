package datapath

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// netfilter attaches the verdict by pinned links, which no flush of rules removes.
type netfilter struct {
	links   *links
	program *ebpf.Program
	id      ebpf.ProgramID
}

type netfilterPoint struct {
	name     string
	family   link.NetfilterProtocolFamily
	hook     link.NetfilterInetHook
	priority int32
	step     int32 // towards other priorities that will do
}

var netfilterPoints = []netfilterPoint{
	{"verdict-ipv4-postrouting", link.NetfilterProtoIPv4, link.NetfilterInetPostRouting, postroutingPriority, -1},
	{"verdict-ipv6-postrouting", link.NetfilterProtoIPv6, link.NetfilterInetPostRouting, postroutingPriority, -1},
	{"verdict-ipv4-input", link.NetfilterProtoIPv4, link.NetfilterInetLocalIn, inputPriority, 1},
	{"verdict-ipv6-input", link.NetfilterProtoIPv6, link.NetfilterInetLocalIn, inputPriority, 1},
}

func (*netfilter) kind() Hook { return Netfilter }

func (n *netfilter) attach() (missing bool, _ error) {
	for _, point := range netfilterPoints {
		absent, err := n.attachAt(point)
		if err != nil {
			return missing, fmt.Errorf("%s: %w", point.name, err)
		}
		missing = missing || absent
	}
	return missing, nil
}

// attachAt uses that two links cannot share a priority. A link cannot be
// updated, so a new one goes beside the old, and then takes over its pin.
func (n *netfilter) attachAt(point netfilterPoint) (missing bool, _ error) {
	old, err := n.links.info(point.name)
	if err != nil {
		return false, err
	}
	if old != nil && old.Program == n.id {
		// A detached link still describes itself. Only its place is free.
		err := n.link(point, old.Netfilter().Priority)
		if errors.Is(err, unix.EBUSY) {
			return false, nil
		}
		return true, err
	}
	for try := range int32(32) {
		err = n.link(point, point.priority+try*point.step)
		if !errors.Is(err, unix.EBUSY) {
			break
		}
	}
	return old == nil, err
}

func (n *netfilter) link(point netfilterPoint, priority int32) error {
	l, err := link.AttachNetfilter(link.NetfilterOptions{Program: n.program, ProtocolFamily: point.family, Hook: point.hook, Priority: priority})
	if err != nil {
		return err
	}
	return n.links.put(point.name, l)
}

func (n *netfilter) present() bool {
	return !slices.ContainsFunc(netfilterPoints, func(point netfilterPoint) bool {
		info, _ := n.links.info(point.name)
		return info == nil
	})
}

func (n *netfilter) detach() error {
	var errs []error
	for _, point := range netfilterPoints {
		errs = append(errs, n.links.drop(point.name, always), n.links.drop(point.name+nextSuffix, always))
	}
	return errors.Join(errs...)
}
