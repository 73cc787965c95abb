package faults_test

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	cniv1 "github.com/latch-policy/latch/api/cni/v1"
	"github.com/latch-policy/latch/internal/must"
)

func expectRefused(t *testing.T, err error, words string) {
	t.Helper()
	if status.Code(err) != codes.ResourceExhausted || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want RESOURCE_EXHAUSTED with %q", err, words)
	}
}

// peakMiB returns the most memory that the daemon has had.
func (r *rig) peakMiB() (peak int) {
	r.t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.Daemon.Pid))
	must.NoError(r.t, err)
	_, rest, _ := strings.Cut(string(text), "VmHWM:")
	_, err = fmt.Sscan(rest, &peak)
	must.NoError(r.t, err)
	return peak >> 10
}

// start makes calls all at once, and returns their errors as they end.
func start(calls int, call func() error) <-chan error {
	ended := make(chan error, calls)
	for range calls {
		go func() { ended <- call() }()
	}
	return ended
}

func TestCallsPastTheLimitsAreRefused(t *testing.T) {
	const maxRequest, maxCNICalls, maxStreams, past, roomMiB = 256 << 10, 512, 32, 200, 64
	r := newRig(t, "--metrics-address=127.0.0.1:9847")
	waiting := r.unchained("waiting")
	must.NoError(t, waiting.RemoveObject())
	cni, admin := r.cni(), adminv1.NewAdminServiceClient(dial(t, api.AdminSocket(r.RunDir)))
	before := r.peakMiB()
	// A call that is queued rather than refused runs into this.
	ctx, cancel := context.WithTimeout(t.Context(), 2*must.Patience())
	defer cancel()

	_, err := admin.Explain(ctx, &adminv1.ExplainRequest{From: strings.Repeat("x", 2*roomMiB<<20)})
	expectRefused(t, err, fmt.Sprint(maxRequest))
	_, err = cni.Del(ctx, &cniv1.DelRequest{Network: strings.Repeat("x", maxRequest)})
	expectRefused(t, err, fmt.Sprint(maxRequest))
	_, err = cni.Del(ctx, &cniv1.DelRequest{Network: strings.Repeat("x", maxRequest-8)})
	must.NoError(t, err)

	// With every stream taken, other calls are still served.
	streams := start(maxStreams+past, func() error {
		stream, err := admin.StreamFlows(ctx, &adminv1.StreamFlowsRequest{Follow: true, Filter: &adminv1.FlowFilter{Verdicts: []string{"cut"}}})
		for err == nil {
			_, err = stream.Recv()
		}
		return err
	})
	for range past {
		expectRefused(t, <-streams, "32 streams")
	}
	must.NoError(t, r.AddPod(spec("client-2")).Delete())
	r.awaitHealth()

	// These wait for a pod that never comes, and admin calls for them.
	request := addRequest(waiting)
	adds := start(maxCNICalls+past, func() error { _, err := cni.Add(ctx, request); return err })
	for range past {
		expectRefused(t, <-adds, "512 calls")
	}
	verifies := start(past, func() error { _, err := admin.Verify(ctx, &adminv1.VerifyRequest{}); return err })
	for err = nil; err == nil && ctx.Err() == nil; {
		select {
		case err = <-verifies:
		case <-ctx.Done():
		}
	}
	expectRefused(t, err, "32 calls")

	// The plugin tries again until there is room.
	late := r.NewPod(spec("server-late"))
	added := start(1, late.Add)
	must.Become(t, "the plugin was refused", func() bool {
		page, _ := get(t, r.Host, netip.MustParseAddr("127.0.0.1"), "/metrics")
		_, rest, _ := strings.Cut(page, `latch_cni_duration_seconds_count{code="ResourceExhausted",method="Add"}`)
		var refused int
		_, _ = fmt.Sscan(rest, &refused)
		return refused > past
	})
	if len(streams)+len(adds) > 0 {
		t.Errorf("%d streams and %d calls within the limits have ended", len(streams), len(adds))
	}
	cancel()
	must.NoError(t, <-added)

	if grown := r.peakMiB() - before; grown > roomMiB {
		t.Errorf("the daemon's peak memory grew by %d MiB, want at most %d", grown, roomMiB)
	}
	r.expectRecovery("server-late")
}
