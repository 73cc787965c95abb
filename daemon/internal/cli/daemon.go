package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// daemon is a client of one latchd. It connects on its first call.
type daemon struct {
	adminv1.AdminServiceClient
	// node is empty for this machine's daemon.
	node string
	// podReady is the kubelet's view of it.
	podReady bool
	conn     *grpc.ClientConn

	mu          sync.Mutex
	unreachable error
}

// daemons returns the daemons to query: this machine's daemon, or for the plugin those
// of all nodes, or of --node.
func (a *app) daemons(ctx context.Context) ([]*daemon, error) {
	if a.plugin && len(a.opened) > 0 {
		return a.opened, nil
	}
	if a.plugin {
		return a.clusterDaemons(ctx)
	}
	d, err := a.open("", func(ctx context.Context, _ *daemon) (net.Conn, error) { return a.dialSocket(ctx) })
	return []*daemon{d}, err
}

func (a *app) dialSocket(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", api.AdminSocket(a.runDir))
	if err != nil {
		return nil, fmt.Errorf("%w (is latchd running with this --run-dir, and are you root?)", err)
	}
	return conn, nil
}

func (a *app) open(node string, dial func(context.Context, *daemon) (net.Conn, error)) (*daemon, error) {
	d := &daemon{node: node}
	conn, err := grpc.NewClient("passthrough:///latchd",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			conn, err := dial(ctx, d)
			if err != nil {
				d.setUnreachable(err)
			}
			return conn, err
		}),
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			ctx, cancel := context.WithTimeout(ctx, a.timeout)
			defer cancel()
			return d.failure(invoke(ctx, method, req, reply, cc, opts...))
		}))
	if err != nil {
		return nil, err
	}
	d.AdminServiceClient, d.conn = adminv1.NewAdminServiceClient(conn), conn
	a.opened = append(a.opened, d)
	return d, nil
}

func (a *app) close() {
	for _, d := range a.opened {
		d.conn.Close()
	}
}

// setUnreachable records why the connection failed, which gRPC would hide.
func (d *daemon) setUnreachable(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unreachable = err
}

// callError is a failed call, worded for people. It unwraps to gRPC's error.
type callError struct {
	text  string
	cause error
}

func (e *callError) Error() string { return e.text }

func (e *callError) Unwrap() error { return e.cause }

// failure rewrites the error of a call to d for people. Only streams need to call it.
func (d *daemon) failure(err error) error {
	if err == nil {
		return nil
	}
	text := status.Convert(err).Message()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.unreachable != nil {
		text = "cannot reach latchd: " + d.unreachable.Error()
	}
	if d.node != "" {
		text = fmt.Sprintf("node %s: %s", d.node, text)
	}
	return &callError{text, err}
}

// askAll makes one call to every daemon. It returns the answers in the daemons'
// order, with the errors of those that gave none.
func askAll[R any](ctx context.Context, a *app, ask func(*daemon) (R, error)) ([]R, error) {
	daemons, err := a.daemons(ctx)
	if err != nil {
		return nil, err
	}
	return askEach(a, daemons, ask)
}

func askEach[R any](a *app, daemons []*daemon, ask func(*daemon) (R, error)) ([]R, error) {
	answers, errs := make([]R, len(daemons)), make([]error, len(daemons))
	var group errgroup.Group
	group.SetLimit(16)
	var mu sync.Mutex
	done := 0
	for i, d := range daemons {
		group.Go(func() error {
			answers[i], errs[i] = ask(d)
			mu.Lock()
			defer mu.Unlock()
			done++
			if done < len(daemons) {
				a.errOut.progressf("asked %d of %d nodes", done, len(daemons))
			} else if done > 1 {
				a.errOut.progressf("")
			}
			return nil
		})
	}
	_ = group.Wait() // the errors are in errs
	var came []R
	for i, answer := range answers {
		if errs[i] == nil {
			came = append(came, answer)
		}
	}
	return came, errors.Join(errs...)
}

// outcome returns the error that gives a command its exit code.
func outcome(good bool, err error) error {
	if err == nil && !good {
		return errNegative
	}
	return err
}

func unavailable(err error) bool { return status.Code(err) == codes.Unavailable }
