package leader

import (
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var errNotLeader = status.Error(codes.Unavailable, "this replica is not the leader")

// Only returns a registrar whose services refuse calls unless this replica leads. Their streams end with the term.
func (e *Elector) Only(server grpc.ServiceRegistrar) grpc.ServiceRegistrar { return only{e, server} }

type only struct {
	elector *Elector
	server  grpc.ServiceRegistrar
}

func (o only) RegisterService(original *grpc.ServiceDesc, impl any) {
	desc := *original
	desc.Methods, desc.Streams = slices.Clone(desc.Methods), slices.Clone(desc.Streams)
	for i, method := range desc.Methods {
		desc.Methods[i].Handler = o.unary(method.Handler)
	}
	for i, stream := range desc.Streams {
		desc.Streams[i].Handler = o.stream(stream.Handler)
	}
	o.server.RegisterService(&desc, impl)
}

func (o only) unary(handle grpc.MethodHandler) grpc.MethodHandler {
	return func(service any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
		if !o.elector.Elected() {
			return nil, errNotLeader
		}
		return handle(service, ctx, decode, intercept)
	}
}

// stream runs a handler on its own goroutine, since only returning to gRPC interrupts a handler that waits to receive.
func (o only) stream(handle grpc.StreamHandler) grpc.StreamHandler {
	return func(service any, stream grpc.ServerStream) error {
		term := o.elector.currentTerm()
		if term == nil {
			return errNotLeader
		}
		done := make(chan error, 1)
		go func() { done <- handle(service, stream) }()
		select {
		case err := <-done:
			return err
		case <-term.Done():
			return errNotLeader
		}
	}
}
