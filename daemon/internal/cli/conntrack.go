package cli

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

func (a *app) conntrackCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "conntrack",
		Short: "List the connections in the kernel's flow table",
		Long: `List the connections in the kernel's flow table, oldest first.

Each pod has its own entry: egress if it opened the connection, else ingress.`,
		Example: `  latchctl conntrack --pod shop/web
  latchctl conntrack --verdict cut -o json`,
		Args: cobra.NoArgs,
	}
	filter := a.filterFlags(cmd, adminv1.VerdictAllow, adminv1.VerdictCut)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		connections, err := a.connections(cmd.Context(), filter)
		switch {
		case err != nil && len(connections) == 0:
		case a.format == formatJSON:
			a.out.message(&adminv1.ListConnectionsResponse{Connections: connections})
		default:
			a.out.table(a.columns(connectionRows(connections), 2))
		}
		if len(connections) == 0 && err == nil {
			a.warnOfNames(cmd.Context(), filter)
		}
		return err
	}
	return cmd
}

// connections returns the flow tables of all daemons that answer, oldest entry first.
func (a *app) connections(ctx context.Context, filter *adminv1.FlowFilter) ([]*adminv1.Connection, error) {
	lists, err := askAll(ctx, a, func(d *daemon) ([]*adminv1.Connection, error) { return a.connectionsOf(ctx, d, filter) })
	all := slices.Concat(lists...)
	slices.SortStableFunc(all, func(x, y *adminv1.Connection) int { return cmp.Compare(y.Age.AsDuration(), x.Age.AsDuration()) })
	return all, err
}

func (a *app) connectionsOf(ctx context.Context, d *daemon, filter *adminv1.FlowFilter) ([]*adminv1.Connection, error) {
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	var all []*adminv1.Connection
	stream, err := d.ListConnections(ctx, &adminv1.ListConnectionsRequest{Filter: filter})
	for err == nil {
		var resp *adminv1.ListConnectionsResponse
		resp, err = stream.Recv()
		all = append(all, resp.GetConnections()...)
	}
	if errors.Is(err, io.EOF) {
		return all, nil
	}
	return nil, d.failure(err)
}

func connectionRows(connections []*adminv1.Connection) [][]string {
	rows := [][]string{{"NODE", "DIRECTION", "PROTOCOL", "SOURCE", "DESTINATION", "VIA", "STATE", "AGE", "IDLE", "EXPIRES", "FROM", "TO"}}
	for _, c := range connections {
		rows = append(rows, []string{
			c.Node, c.Direction, c.Protocol, socketName(c.Source), socketName(c.Destination), cmp.Or(c.Service, "-"),
			pick(c.Cut, "cut", c.State), seconds(c.Age), seconds(c.Idle), seconds(c.ExpiresIn),
			placement(c.Source), placement(c.Destination),
		})
	}
	return rows
}

func seconds(d *durationpb.Duration) string { return d.AsDuration().Round(time.Second).String() }
