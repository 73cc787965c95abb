package server

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
)

// healthService is gRPC's own, told of the manager's readiness when it is asked.
type healthService struct {
	*health.Server
	manager *endpoint.Manager
}

func registerHealth(g *grpc.Server, manager *endpoint.Manager) {
	healthv1.RegisterHealthServer(g, healthService{health.NewServer(), manager})
}

func (h healthService) refresh() (ready bool) {
	serving := healthv1.HealthCheckResponse_NOT_SERVING
	if ready = h.manager.Ready() == nil; ready {
		serving = healthv1.HealthCheckResponse_SERVING
	}
	h.SetServingStatus("", serving)
	h.SetServingStatus(adminv1.AdminService_ServiceDesc.ServiceName, serving)
	return ready
}

func (h healthService) Check(ctx context.Context, r *healthv1.HealthCheckRequest) (*healthv1.HealthCheckResponse, error) {
	h.refresh()
	return h.Server.Check(ctx, r)
}

func (h healthService) List(ctx context.Context, r *healthv1.HealthListRequest) (*healthv1.HealthListResponse, error) {
	h.refresh()
	return h.Server.List(ctx, r)
}

func (h healthService) Watch(r *healthv1.HealthCheckRequest, stream healthv1.Health_WatchServer) error {
	h.refresh()
	go func() {
		// A daemon that is ready stays so.
		for stream.Context().Err() == nil && !h.refresh() {
			time.Sleep(100 * time.Millisecond)
		}
	}()
	return h.Server.Watch(r, stream)
}
