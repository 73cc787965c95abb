package packets

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// programsOn returns the tags of the programs on both directions of a veth's host end, under tcx or clsact.
func programsOn(t *testing.T, node *lab.Node, veth netlink.Link) (tags []string) {
	t.Helper()
	var ids []ebpf.ProgramID
	must.NoError(t, node.Do(func() error {
		for _, attach := range []ebpf.AttachType{ebpf.AttachTCXIngress, ebpf.AttachTCXEgress} {
			found, err := link.QueryPrograms(link.QueryOptions{Target: veth.Attrs().Index, Attach: attach})
			if errors.Is(err, unix.EINVAL) {
				break // a kernel without tcx
			} else if err != nil {
				return err
			}
			for _, program := range found.Programs {
				ids = append(ids, program.ID)
			}
		}
		filters, err := filtersOn(veth)
		for _, filter := range filters {
			ids = append(ids, ebpf.ProgramID(filter.Id))
		}
		return err
	}))
	for _, id := range ids {
		program, err := ebpf.NewProgramFromID(id)
		must.NoError(t, err)
		info, err := program.Info()
		program.Close()
		must.NoError(t, err)
		tags = append(tags, info.Tag)
	}
	return tags
}

func filtersOn(veth netlink.Link) (found []*netlink.BpfFilter, err error) {
	for _, parent := range []uint32{netlink.HANDLE_MIN_INGRESS, netlink.HANDLE_MIN_EGRESS} {
		filters, err := netlink.FilterList(veth, parent)
		if err != nil {
			return nil, err
		}
		for _, filter := range filters {
			if bpf, ok := filter.(*netlink.BpfFilter); ok && bpf.Id != 0 {
				found = append(found, bpf)
			}
		}
	}
	return found, nil
}

// pins lists what is pinned on the node, apart from the files that a bpffs comes with.
func pins(t *testing.T, node *lab.Node) (paths []string) {
	t.Helper()
	must.NoError(t, filepath.WalkDir(node.BPFDir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !strings.HasSuffix(path, ".debug") {
			paths = append(paths, strings.TrimPrefix(path, node.BPFDir))
		}
		return err
	}))
	return paths
}

func hasLatchTable(t *testing.T, node *lab.Node) bool {
	t.Helper()
	var tables []*nftables.Table
	must.NoError(t, node.Do(func() (err error) {
		tables, err = new(nftables.Conn).ListTables()
		return err
	}))
	return slices.ContainsFunc(tables, func(table *nftables.Table) bool { return table.Name == "latch" })
}

// markRules returns the node's routing rules that match on a mark. Only Latch adds any.
func markRules(t *testing.T, node *lab.Node) (found []netlink.Rule) {
	t.Helper()
	must.NoError(t, node.Do(func() error {
		for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
			rules, err := netlink.RuleList(family)
			if err != nil {
				return err
			}
			found = append(found, slices.DeleteFunc(rules, func(r netlink.Rule) bool { return r.Mark == 0 })...)
		}
		return nil
	}))
	return found
}
