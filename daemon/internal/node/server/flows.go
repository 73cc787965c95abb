package server

import (
	"iter"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// perMessage keeps a stream's messages well under gRPC's default limit.
const perMessage = 256

func (s *adminService) StreamFlows(req *adminv1.StreamFlowsRequest, stream adminv1.AdminService_StreamFlowsServer) error {
	query, err := flowlog.NewQuery(req)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	return s.flows.Stream(stream.Context(), query, stream.Send)
}

func selected[T any](all iter.Seq[T], wanted func(T) bool) (kept []T) {
	for item := range all {
		if wanted(item) {
			kept = append(kept, item)
		}
	}
	return kept
}

func (s *adminService) ListConnections(req *adminv1.ListConnectionsRequest, stream adminv1.AdminService_ListConnectionsServer) error {
	filter, err := wire.NewFilter(req.Filter)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	namer := flowlog.Namer{Node: s.Node, Manager: s.Manager}
	var batch []datapath.Flow
	var failed error
	send := func() {
		if failed == nil {
			failed = stream.Send(&adminv1.ListConnectionsResponse{Connections: selected(slices.Values(namer.Connections(batch)), filter.Connection)})
		}
		batch = batch[:0]
	}
	err = s.Datapath.Flows(func(f datapath.Flow) {
		if batch = append(batch, f); len(batch) == perMessage {
			send()
		}
	})
	if err != nil {
		return err
	}
	send()
	return failed
}
