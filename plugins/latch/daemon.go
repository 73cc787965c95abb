package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/latch-policy/latch/api"
	cniv1 "github.com/latch-policy/latch/api/cni/v1"
)

// CNI error codes. Those from 100 are Latch's own.
const (
	codeNotAvailable  = 50
	codeUnenforceable = 100
	codeDaemonFailed  = 101
)

const (
	// shortTimeout bounds a call whose failure costs little.
	shortTimeout = 5 * time.Second
	retryPause   = 100 * time.Millisecond
)

// call is one request to the daemon. It must be safe to repeat.
type call func(context.Context, cniv1.CNIServiceClient) error

// callOnce makes a call once, and so fails at once if the daemon is down.
func (c *config) callOnce(f call) error {
	ctx, cancel := context.WithTimeout(context.Background(), min(c.timeout, shortTimeout))
	defer cancel()
	return c.cniError(c.attempt(ctx, f))
}

// callWithRetry repeats a call until the timeout, across restarts of the daemon.
// A kubelet would wait longer than that before it retried a failed pod.
func (c *config) callWithRetry(f call) error {
	if c.disabled() {
		return c.callOnce(f)
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.timeout)
	defer cancel()
	err := c.attempt(ctx, f)
	for transient(err) && !c.disabled() {
		time.Sleep(retryPause)
		next := c.attempt(ctx, f)
		if deadline, _ := ctx.Deadline(); transient(next) && time.Until(deadline) < retryPause {
			break // Keep the earlier error, which says more than a timeout.
		}
		err = next
	}
	return c.cniError(err)
}

// attempt dials the socket itself, to tell a missing daemon from one that is not ready.
func (c *config) attempt(ctx context.Context, f call) error {
	socket, err := new(net.Dialer).DialContext(ctx, "unix", api.CNISocket(c.runDir))
	if err != nil {
		return err
	}
	defer socket.Close()
	conn, err := grpc.NewClient("passthrough:///latchd",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return socket, nil }))
	if err != nil {
		return err
	}
	defer conn.Close()
	return f(ctx, cniv1.NewCNIServiceClient(conn))
}

func unreachable(err error) bool { return errors.As(err, new(*net.OpError)) }

func transient(err error) bool {
	return unreachable(err) || slices.Contains([]codes.Code{codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded, codes.Canceled}, status.Code(err))
}

// cniError gives a call's error its CNI code, and says what to check.
func (c *config) cniError(err error) error {
	if err == nil {
		return nil
	}
	if unreachable(err) {
		return types.NewError(types.ErrTryAgainLater, "cannot reach latchd: "+err.Error(),
			fmt.Sprintf("check that latchd runs on this node, with --run-dir %s", c.runDir))
	}
	answer := status.Convert(err)
	if transient(err) {
		return types.NewError(types.ErrTryAgainLater, "latchd cannot serve this yet: "+answer.Message(),
			`check "latchctl status" and latchd's log on this node`)
	}
	// Never code 3, after which the runtime may skip DEL, and so not release the address.
	code := uint(codeDaemonFailed)
	switch answer.Code() {
	case codes.InvalidArgument:
		code = types.ErrInvalidEnvironmentVariables
	case codes.FailedPrecondition:
		code = codeUnenforceable
	}
	return types.NewError(code, answer.Message(), "")
}

func (c *config) disabled() bool {
	_, err := os.Stat(api.DisabledFile(c.runDir))
	return err == nil
}

// unlessDisabled ignores an error while an operator has turned enforcement off.
func (c *config) unlessDisabled(err error) error {
	if err != nil && c.disabled() {
		slog.Warn("continuing, since enforcement is disabled", "file", api.DisabledFile(c.runDir), "cause", err)
		return nil
	}
	return err
}
