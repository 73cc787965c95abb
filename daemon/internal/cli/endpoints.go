package cli

import (
	"cmp"
	"slices"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

func (a *app) endpointsCommand() *cobra.Command {
	var namespace string
	cmd := &cobra.Command{
		Use:   "endpoints",
		Short: "List the pods that Latch guards, and their policies",
		Example: `  latchctl endpoints
  latchctl endpoints -n shop -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			lists, err := askAll(ctx, a, func(d *daemon) (*adminv1.ListEndpointsResponse, error) {
				return d.ListEndpoints(ctx, &adminv1.ListEndpointsRequest{})
			})
			if len(lists) == 0 {
				return err
			}
			var all []*adminv1.Endpoint
			for _, list := range lists {
				all = append(all, list.Endpoints...)
			}
			all = slices.DeleteFunc(all, func(e *adminv1.Endpoint) bool { return namespace != "" && e.Namespace != namespace })
			slices.SortStableFunc(all, wire.ByName)
			if a.format == formatJSON {
				a.out.message(&adminv1.ListEndpointsResponse{Endpoints: all})
			} else {
				a.out.table(endpointRows(all))
			}
			return err
		},
	}
	cmd.Flags().StringVarP(&namespace, "namespace", "n", "", "only pods of this namespace")
	complete(cmd, "namespace", a.liveModel().namespaceNames)
	return cmd
}

func endpointRows(endpoints []*adminv1.Endpoint) [][]string {
	rows := [][]string{{"POD", "NODE", "ADDRESSES", "INTERFACES", "INGRESS", "EGRESS", "ADOPTED", "POLICIES"}}
	for _, e := range endpoints {
		var policies []string
		for _, p := range e.Policies {
			policies = append(policies, policyName(p)+pick(p.Audit, "(audit)", ""))
		}
		rows = append(rows, []string{
			e.Namespace + "/" + e.Name, cmp.Or(e.Node, "-"), listed(e.Addresses), listed(e.Interfaces),
			pick(e.IngressIsolated, "isolated", "open"), pick(e.EgressIsolated, "isolated", "open"),
			pick(e.Adopted, "yes", "no"), listed(policies),
		})
	}
	return rows
}
