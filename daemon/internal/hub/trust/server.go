// Package trust lets daemons verify the hub, and the hub verify daemons.
package trust

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
)

const (
	maxHeaders = 8 << 10
	// A fixed window keeps a connection's unread data to a megabyte.
	window = 128 << 10
)

type nodeKey struct{}

// Node returns the node of the daemon that made a call. A service accepts reports about that node only.
func Node(ctx context.Context) string {
	node, _ := ctx.Value(nodeKey{}).(string)
	return node
}

// withNode returns a context for which Node returns node.
func withNode(ctx context.Context, node string) context.Context {
	return context.WithValue(ctx, nodeKey{}, node)
}

// Server is a gRPC server whose services only daemons can call.
type Server struct {
	grpc        *grpc.Server
	reviewer    *Reviewer
	connections connections
	refusals    *prometheus.CounterVec
}

// NewServer returns a Server without services.
func NewServer(certificate *Certificate, reviewer *Reviewer, metrics prometheus.Registerer) *Server {
	s := &Server{reviewer: reviewer, connections: connections{byNode: map[string][]*conn{}}}
	s.grpc = grpc.NewServer(
		grpc.Creds(credentials.NewTLS(&tls.Config{
			MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true,
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate.serving.Load(), nil },
		})),
		grpc.UnaryInterceptor(s.unary), grpc.StreamInterceptor(s.stream),
		grpc.MaxRecvMsgSize(hubv1.MaxRequest), grpc.MaxHeaderListSize(maxHeaders), grpc.MaxConcurrentStreams(maxStreams),
		grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(maxStreams*window),
		grpc.ReadBufferSize(0), // TLS has one
		grpc.ConnectionTimeout(anonymousTimeout),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 15 * time.Second, Timeout: 10 * time.Second}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
	)
	s.register(certificate, promauto.With(metrics))
	return s
}

func (s *Server) register(certificate *Certificate, metrics promauto.Factory) {
	s.refusals = metrics.NewCounterVec(prometheus.CounterOpts{
		Name: "latch_hub_refused_calls_total", Help: "Calls whose token was invalid, or could not be reviewed.",
	}, []string{"reason"})
	s.refusals.WithLabelValues("invalid")
	s.refusals.WithLabelValues("unreviewed")
	gauge := func(name, help string, value func() float64) {
		metrics.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, value)
	}
	gauge("latch_hub_connected_nodes", "Nodes whose daemon is connected to this replica.", func() float64 {
		nodes, _ := s.connections.count()
		return float64(nodes)
	})
	gauge("latch_hub_anonymous_connections", "Connections that have shown no valid token yet.", func() float64 {
		_, anonymous := s.connections.count()
		return float64(anonymous)
	})
	gauge("latch_hub_certificate_published", "1 if the last check found or put this replica's certificate in the ConfigMap.", func() float64 {
		if certificate.failing.Load() || certificate.Expiry().IsZero() {
			return 0
		}
		return 1
	})
}

// RegisterService implements grpc.ServiceRegistrar.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, impl any) {
	s.grpc.RegisterService(desc, impl)
}

// Serve takes calls until ctx ends, and then cuts them off.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	defer context.AfterFunc(ctx, s.grpc.Stop)()
	if err := s.grpc.Serve(listener{l, &s.connections}); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// authenticate returns the connection of a call, once its token is accepted.
func (s *Server) authenticate(ctx context.Context) (*conn, error) {
	from, _ := peer.FromContext(ctx)
	c := from.Addr.(connAddr).conn
	token := strings.TrimPrefix(strings.Join(metadata.ValueFromIncomingContext(ctx, "authorization"), ","), "Bearer ")
	if who := c.caller.Load(); who != nil && who.token == token {
		return c, nil
	}
	node, err := s.reviewer.node(ctx, token)
	if err != nil {
		reason := "unreviewed"
		if refused(err) {
			reason = "invalid"
		}
		s.refusals.WithLabelValues(reason).Inc()
		return nil, err
	}
	first, err := s.connections.identify(c, &caller{node, token})
	if first {
		go s.closeWhenRevoked(c)
	}
	return c, err
}

// closeWhenRevoked reviews a connection's latest token again. Without an answer the connection stays.
func (s *Server) closeWhenRevoked(c *conn) {
	wait.JitterUntilWithContext(c.closed, func(ctx context.Context) {
		if _, err := s.reviewer.node(ctx, c.caller.Load().token); refused(err) {
			c.Close()
		}
	}, s.reviewer.ttl/10, 1, true)
}

// throttle delays a connection that sends too many messages.
func (c *conn) throttle(ctx context.Context) error {
	return status.FromContextError(c.messages.Wait(ctx)).Err()
}

func (s *Server) unary(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	c, err := s.authenticate(ctx)
	if err == nil {
		err = c.throttle(ctx)
	}
	if err != nil {
		return nil, err
	}
	return handle(withNode(ctx, c.caller.Load().node), request)
}

func (s *Server) stream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	c, err := s.authenticate(stream.Context())
	if err != nil {
		return err
	}
	return handle(service, daemonStream{stream, withNode(stream.Context(), c.caller.Load().node), c})
}

type daemonStream struct {
	grpc.ServerStream
	ctx  context.Context
	conn *conn
}

func (d daemonStream) Context() context.Context { return d.ctx }

func (d daemonStream) RecvMsg(m any) error {
	if err := d.conn.throttle(d.ctx); err != nil {
		return err
	}
	return d.ServerStream.RecvMsg(m)
}
