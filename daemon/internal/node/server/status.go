package server

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/podstate"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/wire"
	"github.com/latch-policy/latch/internal/printable"
)

func (s *adminService) Status(ctx context.Context, _ *adminv1.StatusRequest) (*adminv1.StatusResponse, error) {
	return s.CurrentStatus(ctx)
}

// CurrentStatus waits for the changes that have reached the node, and returns the daemon's status.
func (a Admin) CurrentStatus(ctx context.Context) (*adminv1.StatusResponse, error) {
	// Read first: a daemon that becomes ready meanwhile may have adopted pods that the snapshot lacks.
	started := a.Health.HasStarted()
	snapshot, err := a.current(ctx)
	if err != nil {
		return nil, err
	}
	resp, err := a.status(snapshot)
	if err == nil && !started {
		resp.Ready = false
	}
	return resp, err
}

func (s *adminService) ClusterStatus(ctx context.Context, _ *adminv1.ClusterStatusRequest) (*adminv1.ClusterStatusResponse, error) {
	if s.Survey == nil {
		return nil, status.Error(codes.FailedPrecondition, "latchd runs without a hub, so it knows only its own node")
	}
	nodes, err := s.Survey(ctx)
	return &adminv1.ClusterStatusResponse{Nodes: nodes}, err
}

func (a Admin) status(s *reconcile.Snapshot) (*adminv1.StatusResponse, error) {
	counts, err := a.Datapath.Counters()
	if err != nil {
		return nil, err
	}
	tc, verdict := a.Datapath.Hooks()
	source := a.Source.Status()
	resp := &adminv1.StatusResponse{
		Ready: a.Health.Ready() == nil, Node: a.NodeName, Version: a.Version,
		Source: &adminv1.SourceStatus{Name: printable.Text(source.Name), Hub: source.Hub, Synced: source.Synced, Problems: source.Problems},
		TcHook: string(tc), VerdictHook: string(verdict), Disabled: a.Datapath.Disabled(), Audit: s.Model.AuditAll,
		Adopted: uint32(a.Health.Adoptions.Load()), Repairs: uint32(a.Health.Repairs.Load()),
		Problems: a.Health.Problems(), Counters: map[string]uint64{}, PodStates: map[string]uint32{},
	}
	if !source.StaleSince.IsZero() {
		resp.Source.StaleSince = timestamppb.New(source.StaleSince)
	}
	for outcome, n := range counts {
		resp.Counters[datapath.Outcome(outcome).String()] = n
	}
	for _, sandbox := range s.Sandboxes {
		if settled(sandbox) {
			resp.Endpoints++
		}
	}
	for _, state := range model.PodStates {
		resp.PodStates[state.String()] = 0
	}
	for _, pod := range a.States.Pods(s) {
		resp.PodStates[pod.Status.State.String()]++
		named := &adminv1.PodStatus{
			Namespace: pod.Namespace, Name: pod.Name, State: pod.Status.State.String(), Reason: pod.Status.Reason, Message: pod.Status.Message,
		}
		if pod.Status.State == model.Pending {
			resp.PendingPods = append(resp.PendingPods, named)
		} else if pod.Status.State != model.Enforced {
			resp.Pods = append(resp.Pods, named)
		}
	}
	return resp, nil
}

// settled reports whether there is a sandbox, and its ADD or adoption is over.
func settled(s *reconcile.Sandbox) bool {
	return s != nil && s.Phase != reconcile.Attaching && s.Phase != reconcile.Learning
}

func (s *adminService) ListEndpoints(ctx context.Context, _ *adminv1.ListEndpointsRequest) (*adminv1.ListEndpointsResponse, error) {
	snapshot, _, err := s.recent(ctx)
	if err != nil {
		return nil, err
	}
	return s.endpoints(snapshot), nil
}

func (a Admin) endpoints(s *reconcile.Snapshot) *adminv1.ListEndpointsResponse {
	resp := &adminv1.ListEndpointsResponse{}
	for _, pod := range a.States.Sandboxes(s) {
		if settled(pod.Sandbox) {
			resp.Endpoints = append(resp.Endpoints, a.endpoint(s.Model, pod))
		} else {
			resp.Pending = append(resp.Pending, a.endpoint(s.Model, pod))
		}
	}
	return resp
}

func (a Admin) endpoint(state *model.State, pod podstate.Pod) *adminv1.Endpoint {
	enforced, selecting := policy.Applying(state, model.Party{Pod: pod.Pod})
	e := &adminv1.Endpoint{
		Namespace: pod.Namespace, Name: pod.Name, Uid: pod.UID, Node: a.NodeName, Policies: wire.PolicyRefs(state, selecting),
		State: pod.Status.State.String(), Reason: pod.Status.Reason, Message: pod.Status.Message,
	}
	sandbox := pod.Sandbox
	if sandbox == nil {
		return e
	}
	e.Addresses, e.Adopted = wire.Addrs(sandbox.Addrs()), sandbox.Adopted
	if !sandbox.Adopted {
		e.ContainerId = sandbox.ID
	}
	for _, i := range sandbox.Interfaces {
		if !i.Virtual() {
			e.Interfaces = append(e.Interfaces, i.Name)
		}
	}
	if !settled(sandbox) || a.Datapath.Disabled() {
		enforced = nil
	}
	e.Ingress, e.IngressIsolated = exposure(enforced, model.Ingress, pod.Status.State)
	e.Egress, e.EgressIsolated = exposure(enforced, model.Egress, pod.Status.State)
	return e
}

// exposure says what a pod's packets meet in one direction.
func exposure(enforced []*model.Policy, dir model.Direction, state model.PodState) (word string, isolated bool) {
	exposed := policy.Exposed(enforced, dir)
	if exposed != policy.Open && state == model.Unenforced {
		return adminv1.ExposurePartial, false
	}
	byNetworkPolicy := slices.ContainsFunc(enforced, func(p *model.Policy) bool { return p.Sides[dir].Isolates })
	words := map[policy.Exposure]string{policy.Open: adminv1.ExposureOpen, policy.Filtered: adminv1.ExposureFiltered, policy.DefaultDeny: adminv1.ExposureIsolated}
	return words[exposed], exposed == policy.DefaultDeny || byNetworkPolicy && state != model.Unenforced
}
