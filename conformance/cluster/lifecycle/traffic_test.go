//go:build e2e

package lifecycle

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/clusterlab"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const (
	beat = 100 * time.Millisecond
	// lossLimit is how long an answer may take before it counts as lost.
	lossLimit = 30 * time.Second
)

// traffic is the namespace lab's, between a cluster's pods.
type traffic struct{ *lab.Traffic }

func newTraffic(t *testing.T) *traffic { return &traffic{lab.NewTraffic(t)} }

func (tr *traffic) repeat(name string, pause time.Duration, round func() error) {
	lab.Repeat(tr.Traffic, []string{name}, pause, func(name string) error {
		if err := round(); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		return nil
	})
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
			tr.repeat(fmt.Sprintf("held %s from %s to %s", network, from.Name, to), beat, func() error { return clusterlab.Exchange(conn, lossLimit) })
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
	retransmits, err := (&lab.Conn{Conn: conn}).Retransmits()
	if err != nil {
		return err
	}
	if retransmits > 0 {
		return errors.New("the first SYN went unanswered")
	}
	return clusterlab.Exchange(conn, lossLimit)
}

// forbidden keeps sending datagrams to each address. An answer, however late, is a leak.
func (tr *traffic) forbidden(t *testing.T, from *clusterlab.Pod, addresses ...netip.AddrPort) {
	t.Helper()
	for _, to := range addresses {
		conn := hold(t, from, "udp", to)
		tr.repeat(fmt.Sprintf("forbidden udp from %s to %s", from.Name, to), 0, func() error {
			if err := clusterlab.Exchange(conn, beat/2); !errors.Is(err, os.ErrDeadlineExceeded) {
				return errors.Join(errors.New("it was not dropped"), err)
			}
			return nil
		})
	}
}
