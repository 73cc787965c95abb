package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

func (a *app) flowsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows",
		Short: "Show recent verdicts: new flows, denials and cuts",
		Long: `Show recent verdicts, one a line: new flows, denials and cuts.

Each pod's side is evaluated separately, so a connection between two pods has an
egress and an ingress record. --verdict audit selects the records whose verdict
will change when audit mode ends.

Standard error states the period for which the daemons have every record.`,
		Example: `  latchctl flows --verdict deny,cut --since 10m
  latchctl flows --pod shop/web --follow
  latchctl flows -n shop --verdict audit -o json`,
		Args: cobra.NoArgs,
	}
	req := &adminv1.StreamFlowsRequest{Filter: a.filterFlags(cmd, adminv1.VerdictAllow, adminv1.VerdictDeny, adminv1.VerdictCut, adminv1.FilterAudit)}
	flags := cmd.Flags()
	flags.BoolVar(&req.Follow, "follow", false, "keep printing new records")
	last := flags.Uint32("last", 0, "print only this many of the recent records (default: all)")
	since := flags.Duration("since", 0, "print only records newer than this, such as 10m")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *since < 0 {
			return fmt.Errorf("--since: %s is in the future; for the last ten minutes, say 10m", *since)
		}
		if flags.Changed("last") {
			req.Last = last
		}
		if *since != 0 {
			req.Since = durationpb.New(*since)
		}
		if req.Follow {
			return a.followFlows(cmd.Context(), req)
		}
		flows, covered, err := a.recentFlows(cmd.Context(), req)
		a.printFlows(flows)
		// With --last, the period matters only if there are too few records, or some may be missing among them.
		if req.Last == nil || len(flows) < int(*last) || len(flows) > 0 && !covered.includes(flows[0].Time.AsTime()) {
			a.errOut.coverage(covered, req)
		}
		if len(flows) == 0 && err == nil {
			a.warnOfNames(cmd.Context(), req.Filter)
		}
		return err
	}
	return cmd
}

// recentFlows returns the records of all daemons that answer, oldest first.
func (a *app) recentFlows(ctx context.Context, req *adminv1.StreamFlowsRequest) ([]*adminv1.Flow, *coverage, error) {
	covered := &coverage{}
	req.WithPeriod = true
	lists, err := askAll(ctx, a, func(d *daemon) (flows []*adminv1.Flow, err error) {
		ctx, cancel := context.WithTimeout(ctx, a.timeout)
		defer cancel()
		var period *adminv1.Period
		var lost uint64
		err = a.streamFlows(ctx, d, req, func(resp *adminv1.StreamFlowsResponse) {
			flows, period, lost = append(flows, resp.Flows...), cmp.Or(period, resp.Period), lost+resp.Lost
		})
		if err == nil {
			covered.add(d.node, period, lost)
		}
		return flows, err
	})
	flows := slices.Concat(lists...)
	slices.SortStableFunc(flows, func(x, y *adminv1.Flow) int { return x.Time.AsTime().Compare(y.Time.AsTime()) })
	if req.Last != nil {
		flows = flows[max(0, len(flows)-int(*req.Last)):]
	}
	return flows, covered, err
}

// followFlows prints records as they come, until it is interrupted or no daemon is left.
func (a *app) followFlows(ctx context.Context, req *adminv1.StreamFlowsRequest) error {
	daemons, err := a.daemons(ctx)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	req.WithPeriod = true
	covered := &coverage{}
	var followers, starting sync.WaitGroup
	var printing sync.Mutex
	errs := make([]error, len(daemons))
	starting.Add(len(daemons))
	for i, d := range daemons {
		followers.Go(func() {
			started := false
			err := a.streamFlows(ctx, d, proto.CloneOf(req), func(resp *adminv1.StreamFlowsResponse) {
				printing.Lock()
				defer printing.Unlock()
				a.printFlows(resp.Flows)
				if !started {
					started = true
					covered.add(d.node, resp.Period, resp.Lost)
					starting.Done()
				}
				if a.out.failure() != nil {
					stop()
				}
			})
			if !started {
				starting.Done()
			}
			if ctx.Err() != nil {
				return
			}
			errs[i] = err
			if len(daemons) > 1 {
				a.errOut.linef("warning: no longer following %v", err)
			}
		})
	}
	a.warnOfNames(ctx, req.Filter)
	starting.Wait()
	if req.Last == nil || *req.Last > 0 {
		a.errOut.coverage(covered, req)
	}
	followers.Wait()
	return errors.Join(errs...)
}

func (a *app) streamFlows(ctx context.Context, d *daemon, req *adminv1.StreamFlowsRequest, take func(*adminv1.StreamFlowsResponse)) error {
	stream, err := d.StreamFlows(ctx, req)
	for err == nil {
		var resp *adminv1.StreamFlowsResponse
		resp, err = stream.Recv()
		if err != nil {
			break
		}
		if resp.Lost > 0 {
			a.errOut.linef("warning: %d records were lost%s", resp.Lost, onNodeText(d.node))
		}
		take(resp)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return d.failure(err)
}

func (a *app) printFlows(flows []*adminv1.Flow) {
	for _, flow := range flows {
		switch a.format {
		case formatJSON:
			a.out.record(flow)
		case formatWide:
			a.out.linef("%s [%s -> %s]", flowLine(flow), placement(flow.Source), placement(flow.Destination))
		default:
			a.out.linef("%s", flowLine(flow))
		}
	}
}

func flowLine(f *adminv1.Flow) string {
	const stamp = "2006-01-02T15:04:05.000Z07:00"
	line := fmt.Sprintf("%s %s %-5s %-7s %s %s -> %s", f.Time.AsTime().In(time.Local).Format(stamp),
		f.Node, f.Verdict, f.Direction, f.Protocol, socketName(f.Source), socketName(f.Destination))
	if f.Service != "" {
		line += " via " + f.Service
	}
	if f.Domain != "" {
		line += " (" + f.Domain + ")"
	}
	line += ": " + because(f.Direction, &adminv1.Decision{Reason: f.Reason, Rule: f.Rule, Isolating: f.Isolating})
	if f.Audit != nil {
		line += fmt.Sprintf("; audit: would %s, %s", f.Audit.Verdict, because(f.Direction, f.Audit))
	}
	return line
}
