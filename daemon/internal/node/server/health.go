package server

import (
	"context"
	"time"

	"google.golang.org/grpc"
	grpchealth "google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/node/health"
)

const watchInterval = 100 * time.Millisecond

// healthService is gRPC's own, told of the daemon's readiness when it is asked.
type healthService struct {
	*grpchealth.Server
	health *health.Health
}

func registerHealth(g *grpc.Server, h *health.Health) {
	healthv1.RegisterHealthServer(g, healthService{grpchealth.NewServer(), h})
}

func (h healthService) refresh() {
	serving := healthv1.HealthCheckResponse_NOT_SERVING
	if h.health.Ready() == nil {
		serving = healthv1.HealthCheckResponse_SERVING
	}
	h.SetServingStatus("", serving)
	h.SetServingStatus(adminv1.AdminService_ServiceDesc.ServiceName, serving)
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
		for stream.Context().Err() == nil {
			time.Sleep(watchInterval)
			h.refresh()
		}
	}()
	return h.Server.Watch(r, stream)
}
