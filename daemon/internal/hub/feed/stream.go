package feed

import (
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"k8s.io/apimachinery/pkg/util/wait"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

const (
	// catchUpTime is how long a daemon that is ahead of the replica waits for it.
	catchUpTime = 2 * time.Second
	// sendTimeout is how long a daemon may leave a message unread.
	sendTimeout = 15 * time.Second
)

var errTooSlow = status.Error(codes.ResourceExhausted, "this daemon has fallen too far behind")

// Follow implements hubv1.FeedServiceServer.
func (s *Server) Follow(request *hubv1.FollowRequest, stream hubv1.FeedService_FollowServer) error {
	if err := s.awaitVersions(stream.Context(), request.Seen); err != nil {
		return err
	}
	s.metrics.streams.Inc()
	defer s.metrics.streams.Dec()
	// Only returning to gRPC interrupts a send, so sends have their own goroutine.
	out := &sender{Server: s, stream: stream}
	done := make(chan error, 1)
	go func() { done <- out.run(request.Versions) }()
	check := time.NewTicker(sendTimeout / 2)
	defer check.Stop()
	for {
		select {
		case err := <-done:
			return err
		case <-check.C:
			if since := out.sendingSince.Load(); since != 0 && time.Since(time.Unix(0, since)) > sendTimeout {
				s.metrics.dropped.Inc()
				return errTooSlow
			}
		}
	}
}

func (s *Server) awaitVersions(ctx context.Context, seen map[string]uint64) error {
	ctx, cancel := context.WithTimeout(ctx, catchUpTime)
	defer cancel()
	for {
		if stale := s.config.Stale(); stale > hubv1.MaxLag {
			return status.Errorf(codes.FailedPrecondition, "it has not followed the API server for %s", stale.Round(time.Second))
		}
		s.mu.RLock()
		versions, appended := s.versions(), s.appended
		s.mu.RUnlock()
		var err error
		for _, kind := range model.WatchedKinds {
			if version, loaded := versions[kind]; !loaded || version < seen[kind] {
				err = status.Errorf(codes.FailedPrecondition, "it has the kind %s at version %d, and this daemon has seen %d", kind, version, seen[kind])
			}
		}
		if err == nil {
			return nil
		}
		select {
		case <-appended:
		case <-ctx.Done():
			return err
		}
	}
}

// sender serves one stream.
type sender struct {
	*Server
	stream hubv1.FeedService_FollowServer
	// sendingSince is in nanoseconds since 1970, or zero between sends.
	sendingSince atomic.Int64
}

func (s *sender) send(message *hubv1.FollowResponse) error {
	s.sendingSince.Store(time.Now().UnixNano())
	defer s.sendingSince.Store(0)
	s.metrics.bytes.Add(float64(len(message.Batch)))
	return s.stream.Send(message)
}

func (s *sender) run(held map[string]uint64) error {
	s.mu.Lock()
	versions := s.versions()
	whole, next := s.resume(held)
	s.mu.Unlock()
	if err := s.send(&hubv1.FollowResponse{Versions: versions}); err != nil {
		return err
	}
	for _, kind := range model.WatchedKinds {
		if whole[kind] == nil {
			continue
		}
		if err := s.sendWhole(whole[kind], next); err != nil {
			return err
		}
		s.metrics.snapshots.WithLabelValues(kind).Inc()
		delete(whole, kind) // so that a long stream does not keep the snapshot in memory
	}
	for end := time.Now().Add(wait.Jitter(s.config.Rebalance/2, 2)); ; next++ {
		r, last, err := s.await(next)
		if err != nil {
			return err
		}
		message := &hubv1.FollowResponse{Batch: r.batch, Current: last}
		if last && r.stale > 0 {
			message.Stale = durationpb.New(r.stale)
		}
		if err := s.send(message); err != nil || last && time.Now().After(end) {
			return err
		}
	}
}

func (s *sender) sendWhole(whole *snapshot, next int) error {
	var batches [][]byte
	encoded := make(chan error, 1)
	go func() {
		var err error
		batches, err = whole.batches()
		encoded <- err
	}()
	for waiting := true; waiting; {
		var err error
		select {
		case err = <-encoded:
			waiting = false
		case <-time.After(hubv1.FeedInterval):
			err = s.send(&hubv1.FollowResponse{})
		}
		if err != nil {
			return err
		}
	}
	for _, batch := range batches {
		if _, _, err := s.await(next); err != nil {
			return err
		}
		if err := s.send(&hubv1.FollowResponse{Batch: batch}); err != nil {
			return err
		}
	}
	return nil
}

// await returns a record of the log, and whether it is the last.
func (s *sender) await(number int) (r *record, last bool, _ error) {
	for {
		s.mu.RLock()
		i, appended := number-s.first, s.appended
		if i >= 0 && i < len(s.log) {
			r, last = s.log[i], i == len(s.log)-1
		}
		s.mu.RUnlock()
		switch {
		case r != nil:
			return r, last, nil
		case i < 0:
			s.metrics.dropped.Inc()
			return nil, false, errTooSlow
		}
		select {
		case <-appended:
		case <-s.stream.Context().Done():
			return nil, false, s.stream.Context().Err()
		}
	}
}
