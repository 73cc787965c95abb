package survey

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/internal/nldump"
	"github.com/latch-policy/latch/internal/preflight"
)

// findPrograms has one finding for each program on the veths, however many have it.
func findPrograms(r *preflight.Report) error {
	veths, vethsErr := podnet.ListVeths()
	links, linksErr := nldump.Whole(netlink.LinkList)
	errs := []error{vethsErr, linksErr}
	programs, devices := map[string]datapath.OtherProgram{}, map[string][]string{}
	for _, l := range links {
		found, err := datapath.OtherPrograms(l.Attrs().Index)
		if err != nil {
			errs = append(errs, fmt.Errorf("interface %s: %w", l.Attrs().Name, err))
		}
		for _, p := range found {
			// A new node has no pod yet, but a data plane in eBPF is on its uplink too.
			matters := veths[l.Attrs().Index].Index != 0 || p.Bypass() != nil
			if matters && !slices.Contains(devices[p.Name], l.Attrs().Name) {
				programs[p.Name], devices[p.Name] = p, append(devices[p.Name], l.Attrs().Name)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(programs)) {
		where := devices[name][0]
		if more := len(devices[name]) - 1; more > 0 {
			where += fmt.Sprintf(" and %d more", more)
		}
		switch bypass := programs[name].Bypass(); {
		case bypass != nil:
			r.Add(preflight.Programs, preflight.Blocker, fmt.Sprintf("interface %s: %v", where, bypass),
				"Keep Latch off this node with nodeSelector, or switch that data plane off and reboot the node.")
		case slices.Contains(awsAgentPrograms, name):
			addAgent(r, "AWS's network policy agent", fmt.Sprintf("its program %s is on %s", name, where), "Turn it off, as docs/primaries.md describes.")
		default:
			r.Add(preflight.Programs, preflight.Warning, fmt.Sprintf("the program %s is on %s; Latch would run before it", name, where),
				"Check that its owner does not insist on running first: a pod is Unenforced whenever Latch is not.")
		}
	}
	err := errors.Join(errs...)
	if err == nil {
		r.Seen[preflight.Programs] = fmt.Sprintf("%d interfaces, of which %d are veths", len(links), len(veths))
	}
	return err
}
