package cli

import (
	"cmp"
	"slices"

	"github.com/spf13/cobra"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

func (a *app) endpointsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "endpoints",
		Short: "List the pods, their states and their policies",
		Long: `List the pods, their states and their policies.

STATE is Pending, Enforced, Degraded or Unenforced, and REASON says why.
INGRESS and EGRESS say what the pod's packets meet:

  open      everything passes
  filtered  a cluster policy denies some traffic, and the rest passes
  isolated  what no rule allows is denied
  partial   policy restricts the pod, but some traffic can avoid Latch`,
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
			var endpoints, pending []*adminv1.Endpoint
			for _, list := range lists {
				endpoints, pending = append(endpoints, list.Endpoints...), append(pending, list.Pending...)
			}
			endpoints, pending = sortedIn(a.namespace, endpoints), sortedIn(a.namespace, pending)
			if len(endpoints)+len(pending) == 0 {
				a.warnOfNames(ctx, &adminv1.FlowFilter{Namespace: a.namespace})
			}
			if a.format == formatJSON {
				a.out.message(&adminv1.ListEndpointsResponse{Endpoints: endpoints, Pending: pending})
			} else {
				a.out.table(a.columns(endpointRows(sortedIn(a.namespace, append(endpoints, pending...))), 2))
			}
			return err
		},
	}
	cmd.Flags().StringVarP(&a.namespace, "namespace", "n", "", "only pods of this namespace")
	complete(cmd, "namespace", a.liveModel().namespaceNames)
	return cmd
}

// sortedIn keeps the endpoints of one namespace, or with "" of all.
func sortedIn(namespace string, all []*adminv1.Endpoint) []*adminv1.Endpoint {
	all = slices.DeleteFunc(all, func(e *adminv1.Endpoint) bool { return namespace != "" && e.Namespace != namespace })
	slices.SortStableFunc(all, wire.ByName)
	return all
}

func endpointRows(endpoints []*adminv1.Endpoint) [][]string {
	rows := [][]string{{"POD", "NODE", "ADDRESSES", "INTERFACES", "INGRESS", "EGRESS", "ADOPTED", "POLICIES", "STATE", "REASON", "UID", "SANDBOX"}}
	for _, e := range endpoints {
		var policies []string
		for _, p := range e.Policies {
			policies = append(policies, policyName(p)+pick(p.Audit, "(audit)", ""))
		}
		rows = append(rows, []string{
			e.Namespace + "/" + e.Name, cmp.Or(e.Node, "-"), listed(e.Addresses), listed(e.Interfaces),
			cmp.Or(e.Ingress, "-"), cmp.Or(e.Egress, "-"),
			pick(e.Adopted, "yes", "no"), listed(policies), cmp.Or(e.State, "-"), pick(e.Reason == "", "-", e.Reason+": "+e.Message),
			cmp.Or(e.Uid, "-"), cmp.Or(e.ContainerId, "-"),
		})
	}
	return rows
}
