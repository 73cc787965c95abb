package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/latch-policy/latch/internal/preflight"
)

func (a *app) preflightCommand() *cobra.Command {
	var (
		confDir, binDir string
		installing      bool
	)
	forLatchd := map[string]string{
		"node-name":  "this node's name, to check its pods",
		"kubeconfig": "read the pods from the cluster that this file names",
		"manifests":  "read the pods from this directory",
	}
	cmd := &cobra.Command{
		Use:   "preflight [-- LATCHD_FLAG...]",
		Short: "Say whether policy can be enforced on this node",
		Long: `Say whether policy can be enforced on this node. It needs root and no daemon, and
changes nothing. latchd and latch-install must be in its directory, or on the PATH.

It checks the kernel, the primary CNI plugin, the runtime, other policy agents, other
programs on the veths, and the running pods. Each finding has a remedy and a level:

  blocker     Latch cannot work here, and is not installed
  unenforced  some traffic would avoid Latch
  warning     policy would be enforced, but something needs attention

Exits 1 on a finding of the first two levels, and 2 if a check could not run.`,
		Example: `  latchctl preflight --node-name node1 --kubeconfig /etc/kubernetes/admin.conf
  latchctl preflight -o json -- --tc-hook=clsact`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
				return fmt.Errorf("unexpected argument %q: flags for latchd go after --", args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, latchdFlags []string) error {
			if a.plugin {
				return errors.New("preflight runs on a node: for a whole cluster, install the chart with --set preflight.only=true")
			}
			// Once the plugin is installed, new pods wait for the daemon, so no check may keep it from starting.
			if _, err := os.Stat(filepath.Join(binDir, "latch")); installing && err == nil {
				a.out.linef("Latch is installed on this node already.")
				return nil
			}
			for name := range forLatchd {
				if flag := cmd.Flags().Lookup(name); flag.Changed {
					latchdFlags = append(latchdFlags, "--"+name+"="+flag.Value.String())
				}
			}
			r := preflight.NewReport()
			addReport(cmd.Context(), r, "latch-install", "--conf-dir="+confDir, "--bin-dir="+binDir, "--run-dir="+a.runDir)
			addReport(cmd.Context(), r, "latchd", append([]string{"--run-dir=" + a.runDir, "--timeout=" + a.timeout.String()}, latchdFlags...)...)
			err := a.printPreflight(r)
			if installing {
				for _, failure := range r.Errors {
					a.errOut.lines("warning: " + failure)
				}
				return outcome(!r.Has(preflight.Blocker), nil)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&confDir, "conf-dir", "/etc/cni/net.d", "the runtime's CNI configuration directory")
	cmd.Flags().StringVar(&binDir, "bin-dir", "/opt/cni/bin", "the runtime's CNI binary directory")
	cmd.Flags().BoolVar(&installing, "installing", false, "fail only on a blocker, and check nothing if Latch is installed already")
	for name, usage := range forLatchd {
		cmd.Flags().String(name, "", usage)
	}
	return cmd
}

// addReport has another of Latch's programs make its checks.
func addReport(ctx context.Context, r *preflight.Report, program string, flags ...string) {
	path := program
	if self, err := os.Executable(); err == nil {
		if sibling, err := exec.LookPath(filepath.Join(filepath.Dir(self), program)); err == nil {
			path = sibling
		}
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, append([]string{"preflight"}, flags...)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	var part preflight.Report
	if err == nil {
		err = json.Unmarshal(out, &part)
	}
	if err != nil {
		r.Errors = append(r.Errors, strings.TrimSpace(fmt.Sprintf("run %s: %v\n%s", program, err, &stderr)))
	}
	maps.Copy(r.Seen, part.Seen)
	r.Findings, r.Errors = append(r.Findings, part.Findings...), append(r.Errors, part.Errors...)
}

// printPreflight returns the error that gives the exit code.
func (a *app) printPreflight(r *preflight.Report) error {
	slices.SortStableFunc(r.Findings, func(a, b preflight.Finding) int {
		return cmp.Compare(slices.Index(preflight.Levels, a.Level), slices.Index(preflight.Levels, b.Level))
	})
	enforceable, conclusion := false, "Policy can be enforced on this node."
	switch {
	case r.Has(preflight.Blocker):
		conclusion = "Policy cannot be enforced on this node."
	case r.Has(preflight.Unenforced):
		conclusion = "Latch can be installed on this node, but some traffic would avoid it."
	case len(r.Errors) > 0:
		conclusion = "Some checks could not run."
	default:
		enforceable = true
	}
	if a.format == formatJSON {
		a.out.document(struct {
			Enforceable bool `json:"enforceable"`
			*preflight.Report
		}{enforceable, r})
	} else {
		a.out.table(preflightRows(r))
		a.out.linef("%s", conclusion)
	}
	if len(r.Errors) > 0 {
		return errors.New(strings.Join(r.Errors, "\n"))
	}
	return outcome(enforceable, nil)
}

func preflightRows(r *preflight.Report) (rows [][]string) {
	for _, check := range preflight.Checks {
		before := len(rows)
		for _, f := range r.Findings {
			if f.Check == check {
				rows = append(rows, []string{string(check), string(f.Level), f.Message}, []string{"", "", "Remedy: " + f.Remedy})
			}
		}
		seen := cmp.Or(r.Seen[check], preflight.NotChecked)
		if len(rows) == before {
			rows = append(rows, []string{string(check), pick(strings.HasPrefix(seen, preflight.NotChecked), "-", "ok"), seen})
		}
	}
	return rows
}
