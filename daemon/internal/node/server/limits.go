package server

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// docs/limits.md states these.
const (
	// The largest real request is a GC, with 80 bytes for each attachment.
	maxRequest = 256 << 10
	maxHeaders = 16 << 10

	maxCNICalls     = 512
	maxAdminCalls   = 32
	maxAdminStreams = 32

	// longestYield keeps an ADD that waits for its pod from shutting operators out.
	longestYield = 100 * time.Millisecond
)

// NewServers returns the gRPC servers for the two sockets.
func NewServers(metrics *Metrics) (cni, admin *grpc.Server) {
	cniCalls := newQuota("calls", maxCNICalls)
	adminCalls, streams := newQuota("calls", maxAdminCalls), newQuota("streams", maxAdminStreams)
	turns := &turns{first: cniCalls, yield: longestYield, turn: make(chan struct{}, 1)}
	return newServer(grpc.ChainUnaryInterceptor(metrics.timeCNI, cniCalls.unary)),
		newServer(grpc.ChainUnaryInterceptor(adminCalls.unary, turns.unary), grpc.StreamInterceptor(streams.stream))
}

func newServer(options ...grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append(options,
		grpc.WaitForHandlers(true), // they use the datapath, which is closed next
		grpc.MaxRecvMsgSize(maxRequest), grpc.MaxHeaderListSize(maxHeaders),
		// Clients queue at this one, so it is above those that refuse.
		grpc.MaxConcurrentStreams(2*maxCNICalls),
	)...)
}

// A quota refuses calls past a number at once.
type quota struct {
	what  string
	limit int64
	used  atomic.Int64
}

func newQuota(what string, limit int64) *quota { return &quota{what: what, limit: limit} }

func (q *quota) run(f func() error) error {
	if q.used.Add(1) > q.limit {
		q.used.Add(-1)
		return status.Errorf(codes.ResourceExhausted, "latchd is already serving %d %s on this socket, which is its limit", q.limit, q.what)
	}
	defer q.used.Add(-1)
	return f()
}

func (q *quota) unary(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (resp any, err error) {
	err = q.run(func() error {
		resp, err = handle(ctx, req)
		return err
	})
	return resp, err
}

func (q *quota) stream(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	return q.run(func() error { return handle(server, stream) })
}

// turns runs the admin service's calls one at a time, and after the plugin's.
// They take the manager's locks, where an ADD would queue behind them all.
type turns struct {
	first *quota
	yield time.Duration
	turn  chan struct{}
}

func (t *turns) unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if !strings.HasPrefix(info.FullMethod, "/"+adminv1.AdminService_ServiceDesc.ServiceName+"/") {
		return handle(ctx, req)
	}
	select {
	case t.turn <- struct{}{}:
		defer func() { <-t.turn }()
	case <-ctx.Done():
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	for began := time.Now(); t.first.used.Load() > 0 && time.Since(began) < t.yield; {
		time.Sleep(time.Millisecond)
	}
	return handle(ctx, req)
}
