package server

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
	"github.com/latch-policy/latch/daemon/internal/node/fqdn"
	"github.com/latch-policy/latch/daemon/internal/node/podstate"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// Admin holds the parts of the daemon that operators can look into. It only reads them.
type Admin struct {
	NodeName, Version string
	*endpoint.Node
	States podstate.Reader
	Names  *fqdn.Cache
	// Survey gets every node's status from the hub. It is nil without one.
	Survey func(context.Context) ([]*adminv1.StatusResponse, error)
}

type adminService struct {
	adminv1.UnimplementedAdminServiceServer
	Admin
	flows *flowlog.Recorder
	// verifying keeps readers of the whole tables to one core, and leaves the others to ADD.
	verifying sync.Mutex
}

// RegisterAdmin offers the service that latchctl calls, with reflection and health.
func RegisterAdmin(g *grpc.Server, a Admin, flows *flowlog.Recorder) {
	adminv1.RegisterAdminServiceServer(g, &adminService{Admin: a, flows: flows})
	registerHealth(g, a.Health)
	reflection.Register(g)
}

func unavailable(err error) error {
	return status.Errorf(codes.Unavailable, "wait for pending changes: %v", err)
}

// current returns a snapshot that has every change which has reached this machine.
func (a Admin) current(ctx context.Context) (*reconcile.Snapshot, error) {
	if err := a.Source.Flush(ctx); err != nil {
		return nil, unavailable(err)
	}
	s, err := a.Loop.Sync(ctx)
	if err != nil {
		return nil, unavailable(err)
	}
	return s, nil
}

// recent is current, except that it does not wait for a long commit. behind is then set.
func (a Admin) recent(ctx context.Context) (s *reconcile.Snapshot, behind bool, _ error) {
	if err := a.Source.Flush(ctx); err != nil {
		return nil, false, unavailable(err)
	}
	s, behind = a.Loop.Recent(ctx)
	return s, behind, nil
}

// loaded is recent for calls that mean nothing without the cluster.
func (a Admin) loaded(ctx context.Context) (s *reconcile.Snapshot, behind bool, _ error) {
	s, behind, err := a.recent(ctx)
	if err == nil && s.Stage == reconcile.Loading {
		err = status.Errorf(codes.Unavailable, "latchd has not read the cluster from %s yet; see its status", a.Source.Status().Name)
	}
	return s, behind, err
}

func (s *adminService) ListMaps(context.Context, *adminv1.ListMapsRequest) (*adminv1.ListMapsResponse, error) {
	infos, err := s.Datapath.Maps()
	resp := &adminv1.ListMapsResponse{Node: s.NodeName}
	for _, info := range infos {
		resp.Maps = append(resp.Maps, &adminv1.Map{Name: info.Name, Entries: uint32(info.Entries), Capacity: uint32(info.Capacity)})
	}
	return resp, err
}

func (s *adminService) GetModel(ctx context.Context, _ *adminv1.GetModelRequest) (*adminv1.GetModelResponse, error) {
	snapshot, _, err := s.loaded(ctx)
	if err != nil {
		return nil, err
	}
	state := snapshot.Model.Clone()
	state.AllServices = s.hasAllServices(state)
	for _, sandbox := range snapshot.Sandboxes {
		s.Names.Describe(state, sandbox.Pod.ID())
	}
	return &adminv1.GetModelResponse{Model: wire.Model(state)}, nil
}
