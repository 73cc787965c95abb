package server

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// perMessage keeps a message under 32 KiB. gRPC gives a larger one a buffer of 1 MiB, which a stalled reader holds.
const perMessage = 64

func (s *adminService) StreamFlows(req *adminv1.StreamFlowsRequest, stream adminv1.AdminService_StreamFlowsServer) error {
	query, err := flowlog.NewQuery(req)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	return s.flows.Stream(stream.Context(), query, stream.Send)
}

func (s *adminService) CheckFilter(ctx context.Context, req *adminv1.CheckFilterRequest) (*adminv1.CheckFilterResponse, error) {
	if _, err := wire.NewFilter(req.Filter); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	snapshot, _, err := s.loaded(ctx)
	if err != nil {
		return nil, err
	}
	return &adminv1.CheckFilterResponse{Warnings: wire.CheckNames(snapshot.Model, s.NodeName, req.Filter)}, nil
}

func (s *adminService) ListConnections(req *adminv1.ListConnectionsRequest, stream adminv1.AdminService_ListConnectionsServer) error {
	filter, err := wire.NewFilter(req.Filter)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	namer := flowlog.Namer{Node: s.NodeName, Loop: s.Loop, NameOf: s.Names.NameOf}
	var batch []datapath.Flow
	var failed error
	send := func() {
		if failed == nil {
			wanted := slices.DeleteFunc(namer.Connections(batch), func(c *adminv1.Connection) bool { return !filter.Connection(c) })
			failed = stream.Send(&adminv1.ListConnectionsResponse{Connections: wanted})
		}
		batch = batch[:0]
	}
	err = s.Datapath.Flows(func(f datapath.Flow) {
		batch = append(batch, f)
		if len(batch) == perMessage {
			send()
		}
	})
	if err != nil {
		return err
	}
	send()
	return failed
}
