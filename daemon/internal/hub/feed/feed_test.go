package feed

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

// follower takes a message only when the test reads one.
type follower struct {
	grpc.ServerStream
	ctx      context.Context
	messages chan *hubv1.FollowResponse
	ended    chan error
}

func (f *follower) Context() context.Context { return f.ctx }

func (f *follower) Send(message *hubv1.FollowResponse) error {
	select {
	case f.messages <- message:
		return nil
	case <-f.ctx.Done():
		return f.ctx.Err()
	}
}

func follow(t *testing.T, s *Server, held, seen uint64) *follower {
	f := &follower{ctx: t.Context(), messages: make(chan *hubv1.FollowResponse), ended: make(chan error, 1)}
	request := &hubv1.FollowRequest{Versions: map[string]uint64{model.KindPod: held}, Seen: map[string]uint64{model.KindPod: seen}}
	go func() { f.ended <- s.Follow(request, f) }()
	return f
}

// catchUp returns the pods that come until the follower is current, with "whole" before a snapshot's.
func (f *follower) catchUp() (pods []string) {
	for message := range f.messages {
		for _, section := range must.Get(message.Expand()).Sections {
			if section.Kind == model.KindPod && section.Whole {
				pods = append(pods, "whole")
			}
			for _, object := range section.Objects {
				pods = append(pods, object.GetPod().GetName())
			}
		}
		if message.Current {
			break
		}
	}
	return pods
}

func (s *Server) addPod(t *testing.T, version uint64) {
	u, key := model.NewUpdate(), model.Key{Namespace: "shop", Name: fmt.Sprint("p", version)}
	u.Pods[key], u.Watched[model.KindPod] = &model.Pod{Key: key}, version
	must.NoError(t, s.publish(&u))
}

func newServer(t *testing.T, stale *time.Duration) *Server {
	s := New(Config{Stale: func() time.Duration { return *stale }, Rebalance: 24 * time.Hour}, prometheus.NewRegistry())
	for version := range uint64(3) {
		s.addPod(t, 10+version)
	}
	return s
}

func TestADaemonResumesOrGetsASnapshot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, new(time.Duration))
		for held, want := range map[uint64][]string{0: {"whole", "p10", "p11", "p12", "p12"}, 9: {"whole", "p10", "p11", "p12", "p12"}, 10: {"p11", "p12"}, 11: {"p12"}} {
			if got := follow(t, s, held, held).catchUp(); !slices.Equal(slices.Compact(got), slices.Compact(want)) {
				t.Errorf("from version %d it gets %v, want %v", held, got, want)
			}
		}
	})
}

func TestAReplicaThatIsOlderOrStaleRefuses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stale time.Duration
		s := newServer(t, &stale)
		if err := <-follow(t, s, 12, 13).ended; status.Code(err) != codes.FailedPrecondition {
			t.Errorf("a daemon that has seen more gets %v", err)
		}
		stale = 2 * hubv1.MaxLag
		if err := <-follow(t, s, 12, 12).ended; status.Code(err) != codes.FailedPrecondition {
			t.Errorf("a stale replica answers %v", err)
		}
	})
}

func TestASlowDaemonIsDroppedAndDelaysNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, new(time.Duration))
		slow, quick, began := follow(t, s, 12, 12), follow(t, s, 12, 12), time.Now()
		quick.catchUp()
		for version := uint64(13); version < 100; version++ {
			s.addPod(t, version)
			if got := quick.catchUp(); !slices.Equal(got, []string{fmt.Sprint("p", version)}) || time.Since(began) > 0 {
				t.Fatalf("version %d came as %v, after %s", version, got, time.Since(began))
			}
		}
		for range 2 * maxLogRecords {
			must.NoError(t, s.publish(nil))
		}
		if err := <-slow.ended; status.Code(err) != codes.ResourceExhausted || len(s.log) > maxLogRecords {
			t.Errorf("the slow one ends with %v, and the log has %d records", err, len(s.log))
		}
		if got := follow(t, s, 12, 12).catchUp(); got[0] != "whole" || !slices.Contains(got, "p99") {
			t.Errorf("it then gets %v", got)
		}
	})
}
