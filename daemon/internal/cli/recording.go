package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/cli/analyze"
	"github.com/latch-policy/latch/daemon/internal/manifest"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

// recording is the connections that suggest works from.
type recording struct {
	analyze.Recording
	// period says what time they cover.
	period string
	// incomplete is set if a file had text but no record, or a report states a loss.
	incomplete bool
}

// record gathers the connections in files, or else in the namespaces' reports, or else those that the
// daemons know of. It fails if a daemon does not answer, since its pods' traffic would be forbidden.
func (a *app) record(ctx context.Context, input *modelSource, files, namespaces []string) (_ *recording, err error) {
	r := &recording{}
	if len(files) == 0 {
		r.Reports, err = input.observed(ctx, namespaces)
	}
	switch {
	case err != nil:
		return nil, err
	case len(r.Reports) > 0:
		a.summarizeReports(r)
		return r, nil
	case slices.Contains(files, "-") && slices.Contains(input.files, "-"):
		return nil, errors.New("standard input can hold the cluster or the flows, not both")
	case len(files) > 0:
		for _, path := range files {
			if err := a.readFlows(r, path); err != nil {
				return nil, err
			}
		}
		r.period = r.Span() + "; a file does not show lost records"
		return r, nil
	case !input.live():
		return nil, errors.New("there is no daemon to ask for flows: name a file of them with --flows")
	}
	connections, err := a.connections(ctx, nil)
	if err != nil {
		return nil, err
	}
	listed := time.Now()
	flows, covered, err := a.recentFlows(ctx, &adminv1.StreamFlowsRequest{})
	for _, flow := range flows {
		err = cmp.Or(err, r.Add(flow))
	}
	for _, c := range connections {
		err = cmp.Or(err, r.AddConnection(c, listed))
	}
	r.period = covered.String() + "; open connections count too"
	return r, err
}

func (a *app) summarizeReports(r *recording) {
	shortest := slices.MaxFunc(r.Reports, func(a, b analyze.Observed) int { return a.Coverage.Since.Compare(b.Coverage.Since.Time) })
	r.period = "the TrafficReport covers " + traffic.PeriodText(shortest.Coverage)
	for _, o := range r.Reports {
		for _, gap := range traffic.Gaps(o.Coverage) {
			r.incomplete = true
			a.errOut.linef("warning: %s: %s", o.Namespace, gap)
		}
	}
}

func (a *app) readFlows(r *recording, path string) error {
	in, path, err := manifest.Open(path, a.stdin)
	if err != nil {
		return err
	}
	defer in.Close()
	log, count := &flowFile{}, 0
	err = log.read(in, func(flow *adminv1.Flow) error {
		count++
		if count%20000 == 0 {
			a.errOut.progressf("read %d records of %s", count, path)
		}
		return r.Add(flow)
	})
	a.errOut.progressf("")
	if err != nil {
		// protojson writes some spaces as no-break ones.
		cause := strings.Join(strings.Fields(fmt.Sprintf("%.300v", err)), " ")
		return fmt.Errorf("%s:%d: not a flow record as `flows -o json` prints them: %s", path, log.line, cause)
	}
	if log.messages.count > 0 {
		a.errOut.linef("note: %s: skipped latchd's own messages on %s", path, &log.messages)
	}
	if log.unreadable.count > 0 {
		a.errOut.linef("note: %s: skipped text that is no whole record on %s", path, &log.unreadable)
	}
	if count == 0 && log.unreadable.count > 0 {
		r.incomplete = true
		a.errOut.linef("warning: %s has no flow record as `flows -o json` prints them", path)
	}
	return nil
}
