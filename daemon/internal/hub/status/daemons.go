package status

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/hub/trust"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/printable"
)

// maxSilence is how long a connected daemon may say nothing before it counts as away.
const maxSilence = 2*hubv1.AcknowledgeInterval + time.Second

// daemon is what one node has said in this term. That outlasts the stream, as the kernel's state does.
type daemon struct {
	versions            map[string]uint64
	unenforced, stalled *hubv1.Cause
	degraded            map[model.ObjectID]*hubv1.Cause
	heard               time.Time
	session             *session
}

// session is a daemon's latest stream.
type session struct {
	// surveys has the number of a survey that is yet to be sent to the daemon.
	surveys chan uint64
	// answers is set while a survey waits for this daemon.
	answers chan<- *adminv1.StatusResponse
}

func (d *daemon) connected() bool {
	return d != nil && d.session != nil && time.Since(d.heard) < maxSilence
}

// absence says why nothing is heard from a node.
func absence(nodeReady bool) *hubv1.Cause {
	if !nodeReady {
		return &hubv1.Cause{Reason: "NodeNotReady", Message: "the node is not ready, and no daemon there reports to the hub"}
	}
	return &hubv1.Cause{Reason: "NoDaemon", Message: "no daemon there reports to the hub: it is not running, is cut off, or is an older release"}
}

// Acknowledge implements hubv1.StatusServiceServer.
func (t *Tracker) Acknowledge(stream hubv1.StatusService_AcknowledgeServer) error {
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	node, own := trust.Node(ctx), &session{surveys: make(chan uint64, 1)}
	go func() {
		for {
			select {
			case number := <-own.surveys:
				_ = stream.Send(&hubv1.AcknowledgeResponse{Survey: number}) // Recv fails too
			case <-ctx.Done():
				return
			}
		}
	}()
	t.mu.Lock()
	d := t.daemons[node]
	if d == nil {
		d = &daemon{}
		t.daemons[node] = d
	}
	d.session = own
	t.mu.Unlock()
	for {
		message, err := stream.Recv()
		t.mu.Lock()
		switch {
		case d.session != own || t.daemons[node] != d:
			err = status.Error(codes.Aborted, "the node has a newer stream, or the hub a new leader")
		case err != nil:
			d.session = nil
		case len(message.Degraded.GetPolicies()) > hubv1.MaxDegraded:
			d.session, err = nil, status.Errorf(codes.InvalidArgument, "more than %d degraded policies", hubv1.MaxDegraded)
		default:
			t.take(node, d, message)
		}
		t.mu.Unlock()
		if err != nil {
			return err
		}
	}
}

// take is called with t.mu held.
func (t *Tracker) take(node string, d *daemon, message *hubv1.AcknowledgeRequest) {
	maps.DeleteFunc(message.Versions, func(kind string, _ uint64) bool { return !slices.Contains(model.WatchedKinds, kind) })
	d.versions, d.unenforced, d.stalled, d.heard = message.Versions, bounded(message.Unenforced), bounded(message.Stalled), time.Now()
	if message.Degraded != nil {
		d.degraded = map[model.ObjectID]*hubv1.Cause{}
		for _, p := range message.Degraded.Policies {
			d.degraded[model.ObjectID{Kind: p.Kind, Key: model.Key{Namespace: p.Namespace, Name: p.Name}}] = bounded(p.Cause)
		}
	}
	if message.Status != nil && message.Survey == t.surveys && d.session.answers != nil {
		message.Status.Node, message.Status.Unreachable = node, ""
		d.session.answers <- message.Status
		d.session.answers = nil
	}
	t.signal()
}

func bounded(c *hubv1.Cause) *hubv1.Cause {
	if c == nil {
		return nil
	}
	text := func(s string) string { return printable.Text(fmt.Sprintf("%.*s", hubv1.MaxCause, s)) }
	return &hubv1.Cause{Reason: text(c.Reason), Message: text(c.Message)}
}

// Survey implements hubv1.StatusServiceServer. Callers at the same time share one.
func (t *Tracker) Survey(context.Context, *hubv1.SurveyRequest) (*hubv1.SurveyResponse, error) {
	shared, err, _ := t.surveying.Do("", func() (any, error) { return t.survey() })
	return shared.(*hubv1.SurveyResponse), err
}

func (t *Tracker) survey() (*hubv1.SurveyResponse, error) {
	t.mu.Lock()
	if t.members == nil {
		t.mu.Unlock()
		return nil, status.Error(codes.Unavailable, "the leader has yet to list the nodes")
	}
	rows := map[string]*adminv1.StatusResponse{}
	for node, ready := range t.members() {
		rows[node] = &adminv1.StatusResponse{Node: node, Unreachable: absence(ready).Message}
	}
	t.surveys++
	answers, asked := make(chan *adminv1.StatusResponse, len(t.daemons)), 0
	for node, d := range t.daemons {
		if !d.connected() {
			continue
		}
		rows[node] = &adminv1.StatusResponse{Node: node, Unreachable: fmt.Sprintf("its daemon gave no answer in %s", hubv1.SurveyTimeout)}
		if len(d.session.surveys) == 0 {
			d.session.surveys <- t.surveys
			d.session.answers = answers
			asked++
		}
	}
	t.mu.Unlock()
	for timeout := time.After(hubv1.SurveyTimeout); asked > 0; asked-- {
		select {
		case answer := <-answers:
			rows[answer.Node] = answer
		case <-timeout:
			asked = 0
		}
	}
	response := &hubv1.SurveyResponse{}
	for _, node := range slices.Sorted(maps.Keys(rows)) {
		response.Nodes = append(response.Nodes, rows[node])
	}
	return response, nil
}
