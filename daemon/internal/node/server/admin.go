package server

import (
	"context"
	"errors"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// Admin holds the parts of the daemon that operators can look into.
type Admin struct {
	Node, Version string
	Manager       *endpoint.Manager
	Datapath      *datapath.Datapath
	Source        model.Source
}

type adminService struct {
	adminv1.UnimplementedAdminServiceServer
	Admin
	flows *flowlog.Recorder
}

// RegisterAdmin offers the service that latchctl calls, with reflection and health.
func RegisterAdmin(g *grpc.Server, a Admin, flows *flowlog.Recorder) {
	adminv1.RegisterAdminServiceServer(g, &adminService{Admin: a, flows: flows})
	registerHealth(g, a.Manager)
	reflection.Register(g)
}

// flush applies what the source has pending, so that answers follow edits.
func (a Admin) flush(ctx context.Context) error {
	if err := a.Manager.Flush(ctx); err != nil {
		return status.Errorf(codes.Unavailable, "apply pending changes: %v", err)
	}
	return nil
}

// synced is flush for calls that mean nothing without the cluster.
func (a Admin) synced(ctx context.Context) error {
	if err := a.flush(ctx); err != nil {
		return err
	}
	if s := a.Source.Status(); !s.Synced {
		return status.Errorf(codes.Unavailable, "latchd has not read the cluster from %s yet; see its status", s.Name)
	}
	return nil
}

func (s *adminService) Status(ctx context.Context, _ *adminv1.StatusRequest) (*adminv1.StatusResponse, error) {
	if err := s.flush(ctx); err != nil {
		return nil, err
	}
	return s.status()
}

func (a Admin) status() (*adminv1.StatusResponse, error) {
	counts, err := a.Datapath.Counters()
	if err != nil {
		return nil, err
	}
	tc, verdict := a.Datapath.Hooks()
	ready, manager, src := a.Manager.Ready() == nil, a.Manager.Status(), a.Source.Status()
	resp := &adminv1.StatusResponse{
		Ready: ready, Node: a.Node, Version: a.Version,
		Source: &adminv1.SourceStatus{Name: src.Name, Synced: src.Synced, Problems: validText(src.Problems)},
		TcHook: string(tc), VerdictHook: string(verdict), Disabled: a.Datapath.Disabled(),
		Endpoints: uint32(manager.Endpoints), Adopted: uint32(manager.Adopted), Repairs: uint32(manager.Repairs),
		Problems: validText(manager.Problems), Counters: map[string]uint64{},
	}
	if !src.StaleSince.IsZero() {
		resp.Source.StaleSince = timestamppb.New(src.StaleSince)
	}
	for outcome, n := range counts {
		resp.Counters[datapath.Outcome(outcome).String()] = n
	}
	a.Manager.View(func(state *model.State) { resp.Audit = state.AuditAll })
	return resp, nil
}

// validText mends lines that quote a file's name or bytes: one that is not
// UTF-8 would fail the whole message.
func validText(lines []string) []string {
	valid := make([]string, len(lines))
	for i, line := range lines {
		valid[i] = strings.ToValidUTF8(line, "\uFFFD")
	}
	return valid
}

func (s *adminService) ListEndpoints(ctx context.Context, _ *adminv1.ListEndpointsRequest) (*adminv1.ListEndpointsResponse, error) {
	if err := s.flush(ctx); err != nil {
		return nil, err
	}
	return &adminv1.ListEndpointsResponse{Endpoints: s.endpoints()}, nil
}

func (a Admin) endpoints() []*adminv1.Endpoint {
	var all []*adminv1.Endpoint
	for _, e := range a.Manager.Endpoints() {
		m := &adminv1.Endpoint{
			Namespace: e.Pod.Namespace, Name: e.Pod.Name, Uid: e.Pod.UID, Node: a.Node,
			ContainerId: e.ContainerID, Addresses: wire.Addrs(e.Addrs), Adopted: e.Adopted,
		}
		for _, i := range e.Interfaces {
			m.Interfaces = append(m.Interfaces, i.Name)
		}
		a.Manager.View(func(state *model.State) {
			enforced, selecting := policy.Applying(state, model.Party{Pod: e.Pod})
			for _, p := range enforced {
				m.IngressIsolated = m.IngressIsolated || p.Sides[model.Ingress].Isolates
				m.EgressIsolated = m.EgressIsolated || p.Sides[model.Egress].Isolates
			}
			m.Policies = wire.PolicyRefs(state, selecting)
		})
		all = append(all, m)
	}
	slices.SortStableFunc(all, wire.ByName)
	return all
}

func (s *adminService) ListMaps(context.Context, *adminv1.ListMapsRequest) (*adminv1.ListMapsResponse, error) {
	infos, err := s.Datapath.Maps()
	resp := &adminv1.ListMapsResponse{Node: s.Node}
	for _, info := range infos {
		resp.Maps = append(resp.Maps, &adminv1.Map{Name: info.Name, Entries: uint32(info.Entries), Capacity: uint32(info.Capacity)})
	}
	return resp, err
}

func (s *adminService) Verify(ctx context.Context, _ *adminv1.VerifyRequest) (*adminv1.VerifyResponse, error) {
	if err := s.synced(ctx); err != nil {
		return nil, err
	}
	differences, err := s.Manager.Verify()
	if errors.Is(err, endpoint.ErrNotReady) {
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	return &adminv1.VerifyResponse{Node: s.Node, Differences: validText(differences)}, err
}

func (s *adminService) GetModel(ctx context.Context, _ *adminv1.GetModelRequest) (*adminv1.GetModelResponse, error) {
	if err := s.synced(ctx); err != nil {
		return nil, err
	}
	var clone *model.State
	s.Manager.View(func(state *model.State) { clone = state.Clone() })
	return &adminv1.GetModelResponse{Model: wire.Model(clone)}, nil
}
