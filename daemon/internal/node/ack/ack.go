// Package ack tells the elected hub replica which policies this node's kernel holds.
package ack

import (
	"context"
	"errors"
	"io"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/hubclient"
	"github.com/latch-policy/latch/daemon/internal/node/server"
)

const (
	// minInterval bounds the messages that a burst of changes causes.
	minInterval = 20 * time.Millisecond
	// checkInterval is how soon a change is noticed that moves no version, such as `latchd disable`.
	checkInterval = 250 * time.Millisecond
)

// Reporter is the daemon's end of the hub's StatusService.
type Reporter struct {
	Hub  *hubclient.Client
	Node server.Admin
}

type stream = hubv1.StatusService_AcknowledgeClient

// Run reports until ctx ends.
func (r Reporter) Run(ctx context.Context) { r.Hub.WithLeader(ctx, "status", r.report) }

func (r Reporter) report(ctx context.Context, conn grpc.ClientConnInterface) error {
	group, ctx := errgroup.WithContext(ctx)
	hub, err := hubv1.NewStatusServiceClient(conn).Acknowledge(ctx)
	if err != nil {
		return err
	}
	answers := make(chan *hubv1.AcknowledgeRequest)
	group.Go(func() error { return r.answerSurveys(ctx, hub, answers) })
	group.Go(func() error {
		if err := r.send(ctx, hub, answers); !errors.Is(err, io.EOF) {
			return err
		}
		return nil // Recv has the cause
	})
	return group.Wait()
}

func (r Reporter) send(ctx context.Context, hub stream, answers <-chan *hubv1.AcknowledgeRequest) error {
	check := time.NewTicker(checkInterval)
	defer check.Stop()
	var last, answer *hubv1.AcknowledgeRequest
	var sentAt time.Time
	for {
		now := r.acknowledgement()
		if answer != nil || !proto.Equal(now, last) || time.Since(sentAt) > hubv1.AcknowledgeInterval-checkInterval {
			message := proto.CloneOf(now)
			message.Status, message.Survey = answer.GetStatus(), answer.GetSurvey()
			if proto.Equal(now.Degraded, last.GetDegraded()) {
				message.Degraded = nil
			}
			if err := hub.Send(message); err != nil {
				return err
			}
			last, answer, sentAt = now, nil, time.Now()
			time.Sleep(minInterval)
		}
		select {
		case <-r.Node.Loop.VersionsChanged():
		case <-check.C:
		case answer = <-answers:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (r Reporter) answerSurveys(ctx context.Context, hub stream, answers chan<- *hubv1.AcknowledgeRequest) error {
	for {
		question, err := hub.Recv()
		if err != nil {
			return err
		}
		limited, cancel := context.WithTimeout(ctx, hubv1.SurveyTimeout)
		status, err := r.Node.CurrentStatus(limited)
		cancel()
		if err != nil {
			continue // the hub reports that there was no answer
		}
		select {
		case answers <- &hubv1.AcknowledgeRequest{Survey: question.Survey, Status: status}:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Survey returns every node's status.
func (r Reporter) Survey(ctx context.Context) ([]*adminv1.StatusResponse, error) {
	conn, err := r.Hub.Leader(ctx, "")
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	response, err := hubv1.NewStatusServiceClient(conn).Survey(ctx, &hubv1.SurveyRequest{})
	return response.GetNodes(), err
}
