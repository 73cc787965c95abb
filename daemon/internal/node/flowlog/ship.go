package flowlog

import (
	"errors"
	"io"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"github.com/latch-policy/latch/daemon/internal/wire"
)

// shipBytes is about the most that one write holds.
const shipBytes = 64 << 10

// Shipper writes records as JSON lines, for a log collector. If its output is
// slow or broken it loses records, and nothing else suffers.
type Shipper struct {
	out     io.Writer
	filter  *Filter
	reader  *Reader
	log     *slog.Logger
	failing bool
	lost    atomic.Uint64
}

// NewShipper returns a Shipper of the records in h that filter selects.
func NewShipper(h *History, filter *Filter, out io.Writer, log *slog.Logger) *Shipper {
	return &Shipper{out: out, filter: filter, reader: h.Reader(), log: log}
}

// Lost counts the records that reached the history but not the output.
func (s *Shipper) Lost() uint64 { return s.lost.Load() }

// Start ships in the background. Stopping writes the last records, but does
// not wait long for an output that is stuck.
func (s *Shipper) Start() (stop func()) {
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for {
			s.ship()
			select {
			case <-s.reader.Changed():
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
		case <-time.After(2 * time.Second):
		}
	}
}

func (s *Shipper) ship() {
	flows, lost := s.reader.Read()
	s.lost.Add(lost.Overtaken)
	var lines []byte
	var count uint64
	for flow := range flows {
		if !s.filter.Flow(flow) {
			continue
		}
		line, err := wire.Line(flow)
		if err != nil {
			s.lost.Add(1)
			continue
		}
		if lines, count = append(lines, line...), count+1; len(lines) >= shipBytes {
			s.write(lines, count)
			lines, count = lines[:0], 0
		}
	}
	if count > 0 {
		s.write(lines, count)
	}
}

func (s *Shipper) write(lines []byte, count uint64) {
	if s.failing {
		// The failed write may have left half a line.
		lines = append([]byte{'\n'}, lines...)
	}
	_, err := s.out.Write(lines)
	if err != nil {
		s.lost.Add(count)
		if !s.failing {
			s.log.Error("cannot write the flow log", "error", err)
		}
	}
	s.failing = err != nil
}

// File is a log file that stays bounded, and that others may rotate too.
type File struct {
	Path string
	// MaxBytes is the size at which the file is renamed to Path.1, or 0 for never.
	MaxBytes int64
}

// Write appends p. It opens the file anew each time, which is cheap once a
// batch, and follows any renaming or deletion.
func (f File) Write(p []byte) (int, error) {
	if info, err := os.Lstat(f.Path); err == nil && info.Mode().IsRegular() && f.MaxBytes > 0 && info.Size() >= f.MaxBytes {
		if err := os.Rename(f.Path, f.Path+".1"); err != nil {
			return 0, err
		}
	}
	file, err := os.OpenFile(f.Path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o640)
	if err != nil {
		return 0, err
	}
	n, err := file.Write(p)
	return n, errors.Join(err, file.Close())
}
