package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/hubclient"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

// startingCluster is an API server in memory, whose watches never answer.
type startingCluster struct {
	daemons, pods int
	// code answers reads of the DaemonSet until the time recovers.
	code     int
	recovers time.Time
	// These count the watches of all pods.
	begun, ended atomic.Int64
}

func (c *startingCluster) RoundTrip(r *http.Request) (*http.Response, error) {
	w, resource := httptest.NewRecorder(), path.Base(r.URL.Path)
	w.Header().Set("Content-Type", "application/json")
	switch {
	case resource == hubv1.DaemonSet && time.Now().Before(c.recovers):
		w.WriteHeader(c.code)
	case resource == hubv1.DaemonSet:
		fmt.Fprintf(w, `{"status": {"numberUnavailable": %d}}`, c.daemons)
	case resource == "pods" && r.URL.Query().Get("limit") == "1":
		fmt.Fprintf(w, `{"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadataList", "metadata": {"remainingItemCount": %d}}`, c.pods)
	default:
		if resource == "pods" && r.Context().Err() == nil {
			c.begun.Add(1)
			defer c.ended.Add(1)
		}
		<-r.Context().Done()
		return nil, r.Context().Err()
	}
	return w.Result(), nil
}

// startDaemon runs one whose streams send what script returns for each message after the first. Without a script there is no replica.
func (c *startingCluster) startDaemon(t *testing.T, script func() (*hubv1.FollowResponse, error)) *Source {
	config, log := &rest.Config{Host: "http://unused.invalid", Transport: c}, slog.New(slog.DiscardHandler)
	k := must.Get(New(config, "here", must.Get(hubclient.New(hubclient.Config{Address: "latch-hub.latch.svc:1"}, config, "here", log)), log))
	t.Cleanup(start(t.Context(), func(ctx context.Context) {
		k.followHub(ctx, func(ctx context.Context, _ string) (*feed, error) {
			f := newFeed(k, model.WatchedKinds...)
			if script == nil {
				return f, errors.New("no replica")
			}
			f.address, f.ctx, f.silence, f.close = "replica", ctx, time.NewTimer(time.Hour), func() {}
			f.held, f.stream = []*hubv1.FollowResponse{{}}, scriptedStream{ctx: ctx, script: script}
			return f, nil
		})
	}))
	return k
}

type scriptedStream struct {
	hubv1.FeedService_FollowClient
	ctx    context.Context
	script func() (*hubv1.FollowResponse, error)
}

func (s scriptedStream) Recv() (*hubv1.FollowResponse, error) {
	if !sleep(s.ctx, time.Second) {
		return nil, s.ctx.Err()
	}
	return s.script()
}

func TestStartingDaemonsFallBackAtALimitedRate(t *testing.T) {
	for _, code := range []int{0, http.StatusTooManyRequests, http.StatusGatewayTimeout} {
		synctest.Test(t, func(t *testing.T) {
			const each = 20 // daemons in an interval, on average
			c := &startingCluster{daemons: 100, pods: 150_000, code: code}
			if code != 0 {
				c.recovers = time.Now().Add(2 * hubPatience)
			}
			for range c.daemons {
				c.startDaemon(t, nil)
			}
			for range c.daemons/each + 1 {
				before := c.begun.Load()
				time.Sleep(time.Duration(each*c.pods) * time.Second / fallbackRate)
				if n := c.begun.Load() - before; n > each*5/2 {
					t.Errorf("code %d: %d daemons listed in the time for %d", code, n, each)
				}
			}
			if n := c.begun.Load(); n != int64(c.daemons) {
				t.Errorf("code %d: %d of %d daemons fell back", code, n, c.daemons)
			}
		})
	}
}

func TestADaemonThatCannotReadADaemonSetStillFallsBack(t *testing.T) {
	for _, code := range []int{http.StatusNotFound, http.StatusForbidden} {
		synctest.Test(t, func(t *testing.T) {
			c := &startingCluster{code: code, recovers: time.Now().Add(time.Hour)}
			c.startDaemon(t, nil)
			time.Sleep(2 * hubPatience)
			if c.begun.Load() != 1 {
				t.Errorf("code %d: the daemon has not fallen back", code)
			}
		})
	}
}

func TestOnlyACurrentStreamEndsTheFallback(t *testing.T) {
	namespace := &hubv1.Section{Kind: model.KindNamespace, Version: 7, Whole: true}
	for name, failure := range map[string]error{"stalls": errSilent, "does not decode": nil} {
		synctest.Test(t, func(t *testing.T) {
			var sound atomic.Bool
			c, sent := &startingCluster{}, 0
			k := c.startDaemon(t, func() (*hubv1.FollowResponse, error) {
				if !sound.Load() {
					return &hubv1.FollowResponse{Batch: []byte("garbage"), Current: true}, failure
				}
				sent++
				if sent > 1 {
					return &hubv1.FollowResponse{Current: true}, nil
				}
				return &hubv1.FollowResponse{Batch: must.Get((&hubv1.Batch{Sections: []*hubv1.Section{namespace}}).Compress())}, nil
			})
			time.Sleep(time.Minute)
			if begun, ended := c.begun.Load(), c.ended.Load(); begun != 1 || ended != 0 {
				t.Errorf("beside a replica that %s, %d watches began and %d ended", name, begun, ended)
			}
			sound.Store(true)
			time.Sleep(time.Minute)
			if status := k.Status(); c.begun.Load() != c.ended.Load() || status.Hub == "" || k.position().Versions[namespace.Kind] != namespace.Version {
				t.Errorf("the daemon has not returned to the hub with all that it sent: %+v", status)
			}
		})
	}
}

func TestASlowSnapshotCausesNoFallback(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, done := &startingCluster{}, time.Now().Add(10*hubPatience)
		c.startDaemon(t, func() (*hubv1.FollowResponse, error) {
			return &hubv1.FollowResponse{Current: time.Now().After(done)}, nil
		})
		time.Sleep(20 * hubPatience)
		if c.begun.Load() != 0 {
			t.Error("the daemon fell back")
		}
	})
}
