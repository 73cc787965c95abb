package chain

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/preflight"
)

// Preflight reports what Install would meet, and changes nothing. It returns the
// name of the network that would be chained, or "" if there is none.
func (n Node) Preflight(r *preflight.Report) (network string) {
	add := func(level preflight.Level, message, remedy string) { r.Add(preflight.Primary, level, message, remedy) }
	plans, err := n.plans()
	switch {
	case errors.Is(err, fs.ErrPermission):
		r.Fail(preflight.Primary, err)
		return ""
	case errors.Is(err, ErrNoNetwork):
		add(preflight.Warning, err.Error(), "Install the primary CNI plugin, or name the runtime's directory with --conf-dir (paths.cniConf in the chart).")
		return ""
	case err != nil:
		add(preflight.Blocker, err.Error(), "Correct that, or have the primary CNI plugin write its file again.")
		return ""
	}
	first, last := plans[0], plans[len(plans)-1]
	r.Seen[preflight.Primary] = fmt.Sprintf("%s: %s", last.source, strings.Join(last.kinds, ", "))
	for _, p := range plans {
		if p.refusal != nil {
			add(preflight.Blocker, p.refusal.Error(), "Use that plugin's own policy engine, and keep Latch off this node with nodeSelector.")
			return ""
		}
	}
	if first.owner == multus {
		preflightMultus(r, plans)
	}
	if len(last.kinds) > 0 {
		if _, err := os.Stat(filepath.Join(n.BinDir, last.kinds[0])); errors.Is(err, fs.ErrNotExist) {
			add(preflight.Warning, fmt.Sprintf("%s lacks the plugin %q, so the runtime may not find Latch there either, and no pod would start", n.BinDir, last.kinds[0]),
				"Name the runtime's directory with --bin-dir (paths.cniBin in the chart).")
		}
	}
	var info unix.Statfs_t
	if unix.Statfs(n.ConfDir, &info) == nil && (info.Type == unix.TMPFS_MAGIC || info.Type == unix.RAMFS_MAGIC) {
		add(preflight.Warning, n.ConfDir+" is in memory, so after a reboot pods can start before Latch is chained",
			"Keep the directory on disk, or give pods the readiness gate latch/Enforced.")
	}
	return networkName(first.old.text)
}

func preflightMultus(r *preflight.Report, plans []plan) {
	const remedy = "Restart Multus's pod on this node once Latch is installed, and let it choose its default network by itself."
	theirs, last := plans[0].source, plans[len(plans)-1]
	if checkMultus(plans) != nil {
		r.Add(preflight.Primary, preflight.Unenforced, theirs+": Multus does not run the primary's present list with Latch's entry", remedy)
		return
	}
	for _, d := range delegations(plans[0].old.text) {
		if filepath.Base(d.ClusterNetwork) == filepath.Base(last.source) {
			r.Add(preflight.Primary, preflight.Warning, fmt.Sprintf("%s: Multus reads %s, not Latch's copy, so a pod can start without policy when the primary rewrites it", theirs, last.source), remedy)
		}
	}
}
