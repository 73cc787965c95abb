// Package server offers the daemon's parts over gRPC and HTTP.
package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
)

// Serve offers g's services on a unix socket that only its owner can open, until ctx ends.
func Serve(ctx context.Context, g *grpc.Server, path string) error {
	listener, err := listen(path)
	if err != nil {
		return fmt.Errorf("listen on %s: %w", path, err)
	}
	// Calls under way are cut off: their clients must cope with a killed daemon anyway.
	defer g.Stop()
	defer context.AfterFunc(ctx, g.Stop)()
	if err := g.Serve(ownerOnly{listener}); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// ownerOnly hangs up on other users, in case the socket's mode has been loosened.
type ownerOnly struct{ net.Listener }

func (l ownerOnly) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil || fromOwner(conn.(*net.UnixConn)) {
			return conn, err
		}
		conn.Close()
	}
}

func fromOwner(conn *net.UnixConn) (is bool) {
	raw, err := conn.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		is = err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid())
	}) == nil && is
}

func listen(path string) (net.Listener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// The file gets the socket's mode, so there is no moment at which others could connect.
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		var failed error
		err := c.Control(func(fd uintptr) { failed = unix.Fchmod(int(fd), 0o600) })
		return errors.Join(err, failed)
	}}
	return config.Listen(context.Background(), "unix", path)
}
