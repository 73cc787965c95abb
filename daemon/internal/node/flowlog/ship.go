package flowlog

import (
	"io"
	"sync/atomic"
	"time"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

const (
	// retryInterval is the longest wait before a failed write is tried again.
	retryInterval = time.Second
	// stopTimeout is how long stopping waits for an output that is stuck.
	stopTimeout = 2 * time.Second
)

// Shipper writes records as JSON lines, for a log collector. A slow or broken
// output loses records, and affects nothing else.
type Shipper struct {
	out    io.Writer
	reader reader
	report func(error)
	// unwritten is the remainder of a batch whose write failed. Writing it first
	// completes any partial line, and shows that the output works again.
	unwritten []byte
	failure   error
	lost      atomic.Uint64
}

// NewShipper returns a Shipper of the records that are added to h and that
// filter selects. It calls report with the cause when writing fails, and with
// nil when writing works again.
func NewShipper(h *History, filter *wire.Filter, out io.Writer, report func(error)) *Shipper {
	return &Shipper{out: out, reader: reader{history: h, selects: filter.Flow, next: h.head().position}, report: report}
}

// Lost counts the records that reached the history and will not reach the output.
func (s *Shipper) Lost() uint64 { return s.lost.Load() }

// Start ships in the background. Stopping writes the last records.
func (s *Shipper) Start() (stop func()) {
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		// An empty write reports a file that cannot be opened, without waiting for a record.
		s.flush()
		for {
			changed := s.ship()
			var retry <-chan time.Time
			if s.failure != nil {
				retry = time.After(retryInterval)
			}
			select {
			case <-changed:
			case <-retry:
			case <-stopping:
				s.ship()
				return
			}
		}
	}()
	return func() {
		close(stopping)
		select {
		case <-stopped:
		case <-time.After(stopTimeout):
		}
	}
}

// ship writes the records that have come so far. The channel is closed when there are more.
func (s *Shipper) ship() <-chan struct{} {
	if s.failure != nil {
		s.flush()
	}
	end := s.reader.history.head()
	for {
		flows, overtaken := s.reader.read(end.position)
		s.lost.Add(overtaken)
		switch {
		case len(flows) == 0:
			return end.changed
		case len(s.unwritten) > 0:
			s.lost.Add(uint64(len(flows)))
		default:
			s.unwritten = s.encode(flows)
			s.flush()
		}
	}
}

func (s *Shipper) encode(flows []*adminv1.Flow) (lines []byte) {
	for _, flow := range flows {
		line, err := wire.Line(flow)
		if err != nil {
			s.lost.Add(1)
			continue
		}
		lines = append(lines, line...)
	}
	return lines
}

func (s *Shipper) flush() {
	n, err := s.out.Write(s.unwritten)
	s.unwritten = s.unwritten[n:]
	if err != nil || s.failure != nil {
		s.report(err)
	}
	s.failure = err
}
