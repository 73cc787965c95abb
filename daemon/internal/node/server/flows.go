package server

import (
	"iter"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/flowlog"
)

// perMessage keeps a stream's messages well under gRPC's default limit.
const perMessage = 256

func (s *adminService) StreamFlows(req *adminv1.StreamFlowsRequest, stream adminv1.AdminService_StreamFlowsServer) error {
	filter, err := flowlog.NewFilter(req.Filter)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	var oldest time.Time
	if req.Since != nil {
		oldest = time.Now().Add(-req.Since.AsDuration())
	}
	reader := s.flows.Reader(stream.Context())
	for past := true; ; past = false {
		records, losses := reader.Read()
		flows := selected(records, func(f *adminv1.Flow) bool { return filter.Flow(f) && !f.Time.AsTime().Before(oldest) })
		if past {
			from := oldest
			for first := range records {
				from = slices.MaxFunc([]time.Time{oldest, first.Time.AsTime()}, time.Time.Compare)
				break
			}
			if req.Last != nil && len(flows) > int(*req.Last) {
				if flows, from = flows[len(flows)-int(*req.Last):], time.Now(); len(flows) > 0 {
					from = flows[0].Time.AsTime()
				}
			}
			// Losses from before the time that the answer covers are old news.
			losses.Upstream = reader.LostSince(from)
		}
		for lost := losses.Upstream + losses.Overtaken; len(flows) > 0 || lost > 0; lost = 0 {
			n := min(len(flows), perMessage)
			if err := stream.Send(&adminv1.StreamFlowsResponse{Flows: flows[:n], Lost: lost}); err != nil {
				return err
			}
			flows = flows[n:]
		}
		if !req.Follow {
			return nil
		}
		select {
		case <-reader.Changed():
		case <-stream.Context().Done():
			return status.FromContextError(stream.Context().Err()).Err()
		}
	}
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
	filter, err := flowlog.NewFilter(req.Filter)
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
