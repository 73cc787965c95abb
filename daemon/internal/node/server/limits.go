package server

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// docs/dev/daemon.md states these.
const (
	// The largest real request is a GC, with 80 bytes for each attachment.
	maxRequest = 256 << 10
	maxHeaders = 16 << 10

	maxCNICalls     = 512
	maxAdminCalls   = 32
	maxAdminStreams = 32
)

// NewCNISocket returns the server that the plugin calls.
func NewCNISocket(path string, metrics *Metrics) *Socket {
	return newSocket(path, grpc.ChainUnaryInterceptor(metrics.timeCNI, newQuota("calls", maxCNICalls).unary))
}

// NewAdminSocket returns the server that latchctl calls.
func NewAdminSocket(path string) *Socket {
	return newSocket(path, grpc.UnaryInterceptor(newQuota("calls", maxAdminCalls).unary), grpc.StreamInterceptor(newQuota("streams", maxAdminStreams).stream))
}

func newSocket(path string, options ...grpc.ServerOption) *Socket {
	return &Socket{path: path, Server: grpc.NewServer(append(options,
		grpc.WaitForHandlers(true), // they use the datapath, which is closed next
		grpc.MaxRecvMsgSize(maxRequest), grpc.MaxHeaderListSize(maxHeaders),
		// Clients queue at this one, so it is above those that refuse.
		grpc.MaxConcurrentStreams(2*maxCNICalls),
	)...)}
}

// A quota refuses calls past a number at once.
type quota struct {
	what  string
	limit int64
	used  atomic.Int64
}

func newQuota(what string, limit int64) *quota { return &quota{what: what, limit: limit} }

func (q *quota) run(f func() error) error {
	used := q.used.Add(1)
	defer q.used.Add(-1)
	if used > q.limit {
		return status.Errorf(codes.ResourceExhausted, "latchd is already serving %d %s on this socket, which is its limit", q.limit, q.what)
	}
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
