//go:build e2e

package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/internal/must"
)

const (
	beat = 100 * time.Millisecond
	// lossLimit is how long an answer may take before it counts as lost.
	lossLimit = 30 * time.Second
)

// stream repeats an exchange in the background until it fails or is stopped.
type stream struct {
	rounds atomic.Int64
	failed atomic.Pointer[error]
}

// traffic is a set of streams.
type traffic struct {
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	streams []*stream
}

func newTraffic(t *testing.T) *traffic {
	tr := &traffic{}
	tr.ctx, tr.cancel = context.WithCancel(t.Context())
	t.Cleanup(tr.stop)
	return tr
}

func (tr *traffic) stop() {
	tr.cancel()
	tr.running.Wait()
}

func (tr *traffic) repeat(name string, pause time.Duration, round func() error) {
	s := &stream{}
	tr.streams = append(tr.streams, s)
	tr.running.Go(func() {
		for ; tr.ctx.Err() == nil; time.Sleep(pause) {
			if err := round(); err != nil {
				s.failed.Store(new(fmt.Errorf("%s, round %d: %w", name, s.rounds.Load(), err)))
				return
			}
			s.rounds.Add(1)
		}
	})
}

// check fails unless every stream completes a round that began after now.
func (tr *traffic) check(t *testing.T) {
	t.Helper()
	var total int64
	var errs []error
	marks := make([]int64, len(tr.streams))
	for i, s := range tr.streams {
		marks[i] = s.rounds.Load() + 2
	}
	for i, s := range tr.streams {
		for s.rounds.Load() < marks[i] && s.failed.Load() == nil {
			time.Sleep(beat)
		}
		if err := s.failed.Load(); err != nil {
			errs = append(errs, *err)
		}
		total += s.rounds.Load()
	}
	must.NoError(t, errors.Join(errs...))
	t.Logf("%d rounds so far in %d streams", total, len(tr.streams))
}

func hold(t *testing.T, from *clusterlab.Pod, network string, to netip.AddrPort) net.Conn {
	t.Helper()
	conn, err := from.Dial(net.Dialer{Timeout: lossLimit}, network, to)
	must.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

// allowed holds a TCP and a UDP connection to each address, and keeps making
// new ones. No datagram and no SYN may be lost.
func (tr *traffic) allowed(t *testing.T, from *clusterlab.Pod, addresses ...netip.AddrPort) {
	t.Helper()
	for _, to := range addresses {
		must.Within(t, clusterlab.Patience, func() error { return ask(from, to, silence) })
		for _, network := range []string{"tcp", "udp"} {
			conn := hold(t, from, network, to)
			tr.repeat(fmt.Sprintf("held %s from %s to %s", network, from.Name, to), beat, func() error { return exchange(conn, lossLimit) })
		}
		tr.repeat(fmt.Sprintf("new tcp from %s to %s", from.Name, to), 3*beat, func() error { return connectOnce(from, to) })
	}
}

func connectOnce(from *clusterlab.Pod, to netip.AddrPort) error {
	conn, err := from.Dial(net.Dialer{Timeout: lossLimit}, "tcp", to)
	if err != nil {
		return err
	}
	defer conn.Close()
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		return err
	}
	var info *unix.TCPInfo
	controlErr := raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) })
	if err := errors.Join(controlErr, err); err != nil {
		return err
	}
	if info.Total_retrans > 0 {
		return errors.New("the first SYN went unanswered")
	}
	return exchange(conn, lossLimit)
}

// forbidden keeps sending datagrams to each address. An answer, however late, is a leak.
func (tr *traffic) forbidden(t *testing.T, from *clusterlab.Pod, addresses ...netip.AddrPort) {
	t.Helper()
	for _, to := range addresses {
		conn := hold(t, from, "udp", to)
		tr.repeat(fmt.Sprintf("forbidden udp from %s to %s", from.Name, to), 0, func() error {
			if err := exchange(conn, beat/2); !errors.Is(err, os.ErrDeadlineExceeded) {
				return errors.Join(errors.New("it was not dropped"), err)
			}
			return nil
		})
	}
}
