// Package server offers the daemon's parts over gRPC and HTTP.
package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
)

// Socket is a gRPC server on a unix socket that only its owner can open.
type Socket struct {
	Server *grpc.Server
	path   string

	mu       sync.Mutex
	listener *net.UnixListener // nil unless Serve is running
	file     fs.FileInfo
}

// Serve offers the server's services until ctx ends.
func (s *Socket) Serve(ctx context.Context) error {
	s.mu.Lock()
	err := s.listen()
	s.mu.Unlock()
	if err != nil {
		return err
	}
	<-ctx.Done()
	s.mu.Lock()
	s.listener = nil
	s.mu.Unlock()
	// Calls under way are cut off: their clients must cope with a killed daemon anyway.
	s.Server.Stop()
	return nil
}

// Restore listens anew if the socket's file has been deleted or replaced. Open connections stay.
func (s *Socket) Restore(log *slog.Logger) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now, err := os.Lstat(s.path); s.listener == nil || err == nil && os.SameFile(now, s.file) {
		return nil
	}
	log.Warn("listening again on a socket whose file had gone", "path", s.path)
	s.listener.SetUnlinkOnClose(false)
	s.listener.Close()
	return s.listen()
}

func (s *Socket) listen() error {
	listener, err := listen(s.path)
	if err != nil {
		return fmt.Errorf("listen on %s: %w", s.path, err)
	}
	s.listener = listener.(*net.UnixListener)
	s.file, err = os.Lstat(s.path)
	go func() { _ = s.Server.Serve(ownerOnly{listener}) }() // it ends when the listener is closed
	return err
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
