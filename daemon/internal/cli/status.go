package cli

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

func (a *app) statusCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "status",
		Short: "Show the daemon's health",
		Long: `Show the daemon's health, and name each pod that is Degraded or Unenforced.
Exits 0 while new pods can be served.

It first waits for the changes that have reached the node, so that afterwards
they are in the kernel or listed as problems.

Without --node, kubectl latch shows the whole cluster as one table.`,
		Example: `  latchctl status
  latchctl status -o json | jq .counters`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var all []*adminv1.StatusResponse
			var err error
			ctx, wholeCluster := cmd.Context(), a.plugin && a.kube.node == ""
			if wholeCluster {
				all, err = a.clusterStatus(ctx)
			} else {
				all, err = askAll(ctx, a, func(d *daemon) (*adminv1.StatusResponse, error) { return d.Status(ctx, &adminv1.StatusRequest{}) })
			}
			switch {
			case err != nil:
			case a.format == formatJSON:
				for _, s := range all {
					a.out.message(s)
				}
			case wholeCluster:
				a.out.table(clusterRows(all))
			default:
				a.out.table(statusRows(all[0]))
			}
			return outcome(!slices.ContainsFunc(all, func(s *adminv1.StatusResponse) bool { return !s.Ready }), err)
		},
	}
}

func statusRows(s *adminv1.StatusResponse) [][]string {
	mode := "enforcing"
	switch {
	case s.Disabled:
		mode = "DISABLED: everything passes until `latchd enable`"
	case s.Audit:
		mode = "audit: what policy would deny passes, and is recorded"
	}
	freshness := pick(s.Source.GetSynced(), "in sync", "not read yet")
	if since := s.Source.GetStaleSince(); since != nil {
		freshness = "STALE since " + timeText(since.AsTime())
	}
	var counters []string
	for _, name := range slices.Sorted(maps.Keys(s.Counters)) {
		if s.Counters[name] > 0 {
			counters = append(counters, fmt.Sprintf("%s %d", name, s.Counters[name]))
		}
	}
	var states []string
	for _, state := range model.PodStates {
		if n := s.PodStates[state.String()]; n > 0 {
			states = append(states, fmt.Sprintf("%d %s", n, state))
		}
	}
	rows := [][]string{
		{"Node:", s.Node},
		{"Ready:", pick(s.Ready, "yes", "no")},
		{"Mode:", mode},
		{"Version:", s.Version},
		{"Source:", fmt.Sprintf("%s, %s", s.Source.GetName()+pick(s.Source.GetHub() != "", " through the hub at "+s.Source.GetHub(), ""), freshness)},
		{"Hooks:", fmt.Sprintf("%s on veths, %s after NAT, %d repaired", s.TcHook, s.VerdictHook, s.Repairs)},
		{"Endpoints:", fmt.Sprintf("%d, %d adopted since the daemon started", s.Endpoints, s.Adopted)},
		{"Pods:", pick(len(states) > 0, strings.Join(states, ", "), "-")},
		{"Counters:", pick(len(counters) > 0, strings.Join(counters, ", "), "all 0")},
	}
	for _, p := range s.Pods {
		rows = append(rows, []string{p.State + ":", fmt.Sprintf("%s/%s (%s): %s", p.Namespace, p.Name, p.Reason, p.Message)})
	}
	for _, problem := range slices.Concat(s.Source.GetProblems(), s.Problems) {
		rows = append(rows, []string{"Problem:", problem})
	}
	return rows
}
