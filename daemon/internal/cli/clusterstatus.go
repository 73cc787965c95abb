package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// maxRelays is how many daemons are tried as a way to the hub.
const maxRelays = 3

// clusterStatus returns a status for each node. It asks the hub through one daemon, or without a hub each daemon.
func (a *app) clusterStatus(ctx context.Context) ([]*adminv1.StatusResponse, error) {
	daemons, err := a.daemons(ctx)
	if err != nil {
		return nil, err
	}
	relays := slices.DeleteFunc(slices.Clone(daemons), func(d *daemon) bool { return !d.podReady })
	cause, hubless := errors.New("no daemon is ready to pass the call on"), false
	for _, d := range relays[:min(len(relays), maxRelays)] {
		ctx, cancel := context.WithTimeout(ctx, 3*hubv1.SurveyTimeout)
		response, err := d.ClusterStatus(ctx, &adminv1.ClusterStatusRequest{})
		cancel()
		if err == nil {
			return response.Nodes, nil
		}
		// A daemon answers so if it has no hub, or is from a release that had none.
		code := status.Code(err)
		cause, hubless = err, hubless || code == codes.FailedPrecondition || code == codes.Unimplemented
	}
	if !hubless {
		a.errOut.linef("warning: asking each node, which leaves out those without a Latch pod, since no hub answered: %v", cause)
	}
	return askEach(a, daemons, func(d *daemon) (*adminv1.StatusResponse, error) {
		status, err := d.Status(ctx, &adminv1.StatusRequest{})
		if err != nil {
			status = &adminv1.StatusResponse{Node: d.node, Unreachable: strings.TrimPrefix(err.Error(), "node "+d.node+": ")}
		}
		return status, nil
	})
}

// clusterRows has a row for each node, and below it one for each of its problems and of its pods that is not Enforced.
func clusterRows(nodes []*adminv1.StatusResponse) [][]string {
	rows := [][]string{{"NODE", "POD", "STATE", "DETAIL"}}
	for _, s := range nodes {
		state, detail := "Ready", s.Version+", "+strconv.Itoa(int(s.PodStates[model.Enforced.String()]))+" pods Enforced"
		switch {
		case s.Unreachable != "":
			state, detail = "Unreachable", s.Unreachable
		case s.Disabled:
			state = "Disabled"
		case !s.Ready:
			state = "NotReady"
		case s.Source.GetStaleSince() != nil:
			state, detail = "Stale", detail+", stale since "+timeText(s.Source.StaleSince.AsTime())
		case s.Audit:
			state = "Audit"
		}
		rows = append(rows, []string{s.Node, "-", state, detail})
		for _, problem := range slices.Concat(s.Source.GetProblems(), s.Problems) {
			rows = append(rows, []string{s.Node, "-", "Problem", problem})
		}
		for _, p := range slices.Concat(s.Pods, s.PendingPods) {
			rows = append(rows, []string{s.Node, p.Namespace + "/" + p.Name, p.State, fmt.Sprintf("%s: %s", p.Reason, p.Message)})
		}
	}
	return rows
}
