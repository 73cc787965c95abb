package datapath

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// bypassers are the CNIs that forward from a pod's veth in eBPF, by how their programs' names begin.
var bypassers = map[string]string{
	"cil_":    "Cilium",
	"cali_":   "Calico's eBPF data plane",
	"calico_": "Calico's eBPF data plane",
}

// CheckPath fails if a veth's packets would go round netfilter, where they get their verdict.
func (d *Datapath) CheckPath(ifindex int) error {
	var ids []ebpf.ProgramID
	found, err := link.QueryPrograms(link.QueryOptions{Target: ifindex, Attach: ebpf.AttachTCXIngress})
	switch {
	case err == nil:
		for _, p := range found.Programs {
			ids = append(ids, p.ID)
		}
	case errors.Is(err, unix.EINVAL), errors.Is(err, ebpf.ErrNotSupported), errors.Is(err, unix.ENODEV): // no tcx, or no veth
	default:
		return fmt.Errorf("list its programs: %w", err)
	}
	filters, _ := netlink.FilterList(device(ifindex), parent(true))
	for _, f := range filters {
		if bpf, ok := f.(*netlink.BpfFilter); ok {
			ids = append(ids, ebpf.ProgramID(bpf.Id))
		}
	}
	for _, id := range ids {
		if id == d.sides[1].id {
			continue // our own
		}
		name, err := programName(id)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("identify its program %d: %w", id, err)
		}
		for prefix, cni := range bypassers {
			if strings.HasPrefix(name, prefix) {
				return fmt.Errorf("%s (program %s) forwards its packets past netfilter, where Latch evaluates them; use that CNI's own policy engine", cni, name)
			}
		}
	}
	return nil
}

func programName(id ebpf.ProgramID) (string, error) {
	program, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return "", err
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil {
		return "", err
	}
	return info.Name, nil
}
