package cli

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

func TestAClustersPeriodIsThatOfItsShortestNode(t *testing.T) {
	now := time.Now()
	last := func(d time.Duration, limit string) *adminv1.Period {
		return &adminv1.Period{Start: timestamppb.New(now.Add(-d)), End: timestamppb.New(now), Limit: limit}
	}
	covered := &coverage{}
	expect := func(since time.Duration, prefix, suffix string) {
		t.Helper()
		var out bytes.Buffer
		req := &adminv1.StreamFlowsRequest{}
		if since > 0 {
			req.Since = durationpb.New(since)
		}
		(&printer{w: &out}).coverage(covered, req)
		if got := strings.TrimSpace(out.String()); !strings.HasPrefix(got, prefix) || !strings.HasSuffix(got, suffix) {
			t.Errorf("got %q, want %s...%s", got, prefix, suffix)
		}
	}
	covered.add("a", last(time.Hour, adminv1.LimitSince), 0)
	expect(time.Hour, "note: the records cover "+timeText(now.Add(-time.Hour))+" to "+timeText(now), "(1h0m0s)")
	covered.add("b", last(time.Minute, adminv1.LimitStart), 0)
	covered.add("c", last(2*time.Minute, adminv1.LimitHistory), 0)
	expect(time.Hour, "warning: --since 1h0m0s reaches too far back", "(1m0s), since latchd started on node b")
	covered.add("d", last(time.Second, adminv1.LimitHistory), 7)
	covered.add("e", nil, 0)
	expect(0, "note: ", "(1s), since older ones no longer fit in --flow-history on node d; 7 were lost; latchd on node e is too old to say what period its records cover")
}
