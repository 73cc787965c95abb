package flowlog

import (
	"context"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// batchBytes is the encoded size at which a batch of records ends, and so
// bounds what a stalled reader holds. gRPC gives a message of more than 32 KiB
// a buffer of 1 MiB.
const batchBytes = 16 << 10

// reader is a position in a History. It holds no records between reads.
type reader struct {
	history *History
	selects func(*adminv1.Flow) bool
	next    position
}

// read returns the next batch of selected records before end, oldest first, and
// how many records were overwritten unread. An empty batch means that r is at end.
func (r *reader) read(end position) (flows []*adminv1.Flow, overtaken uint64) {
	for size := 0; size < batchBytes; {
		e, missed, ok := r.history.forward(&r.next, end)
		overtaken += missed
		if !ok {
			break
		}
		if flow := e.flow(); r.selects(flow) {
			flows = append(flows, flow)
			size += len(e.record)
		}
	}
	return flows, overtaken
}

// rewind moves r back over at most limit selected records. It returns the time
// from which r will then see every selected record that the history holds,
// and whether there are older ones.
func (r *reader) rewind(limit uint32) (start time.Time, more bool) {
	oldestHeld, oldestSelected := time.Now(), time.Now()
	for p := r.next; ; {
		e, ok := r.history.backward(&p)
		if !ok {
			return oldestHeld, false
		}
		flow := e.flow()
		oldestHeld = flow.Time.AsTime()
		if !r.selects(flow) {
			continue
		}
		if limit == 0 {
			return oldestSelected, true
		}
		limit--
		r.next, oldestSelected = p, oldestHeld
	}
}

// Query is a StreamFlowsRequest that has been checked.
type Query struct {
	filter *wire.Filter
	since  time.Time
	last   uint32
	follow bool
	// allowed is set if the filter selects plain allowed flows.
	allowed    bool
	withPeriod bool
}

// NewQuery checks req. Its "since" counts back from this call.
func NewQuery(req *adminv1.StreamFlowsRequest) (Query, error) {
	filter, err := wire.NewFilter(req.Filter)
	if err != nil {
		return Query{}, err
	}
	q := Query{filter: filter, last: math.MaxUint32, follow: req.Follow, withPeriod: req.WithPeriod}
	verdicts := req.Filter.GetVerdicts()
	q.allowed = len(verdicts) == 0 || slices.Contains(verdicts, adminv1.VerdictAllow)
	if req.Since != nil {
		q.since = time.Now().Add(-req.Since.AsDuration())
	}
	if req.Last != nil {
		q.last = *req.Last
	}
	return q, nil
}

func (q Query) selects(flow *adminv1.Flow) bool {
	return q.filter.Flow(flow) && !flow.Time.AsTime().Before(q.since)
}

func (h *History) period(q Query) *adminv1.Period {
	start, limit := h.heldSince(q.allowed)
	if q.since.After(start) {
		start, limit = q.since, adminv1.LimitSince
	}
	return &adminv1.Period{Start: timestamppb.New(start), End: timestamppb.Now(), Limit: limit}
}

// Stream sends the records that q selects, oldest first, with counts of those
// that were lost. If q follows, it goes on until ctx ends or send fails.
func (h *History) Stream(ctx context.Context, q Query, send func(*adminv1.StreamFlowsResponse) error) error {
	end := h.head()
	r := reader{history: h, selects: q.selects, next: end.position}
	start, more := r.rewind(q.last)
	period := h.period(q)
	if !more && period.Start.AsTime().Before(start) {
		start = period.Start.AsTime()
	}
	if !q.withPeriod {
		period = nil
	}
	// Losses from before the period that the answer covers are left out.
	reported := min(end.lost, max(h.lostBy(start), h.lostBy(q.since)))
	for {
		flows, overtaken := r.read(end.position)
		lost := overtaken + end.lost - reported
		reported = end.lost
		if len(flows) > 0 || lost > 0 || period != nil {
			if err := send(&adminv1.StreamFlowsResponse{Flows: flows, Lost: lost, Period: period}); err != nil {
				return err
			}
			period = nil
			continue
		}
		if !q.follow {
			return nil
		}
		select {
		case <-end.changed:
			end = h.head()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
