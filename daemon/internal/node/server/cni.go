package server

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	cniv1 "github.com/latch-policy/latch/api/cni/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
)

const (
	// An ADD gives up this long before its caller does, in order to say why.
	answerMargin = 300 * time.Millisecond
	// It waits no longer than this for a caller without a deadline.
	longestWait = 2 * time.Minute
)

type cniService struct {
	cniv1.UnimplementedCNIServiceServer
	manager *endpoint.Manager
	log     *slog.Logger
}

// RegisterCNI offers the service that the plugin calls.
func RegisterCNI(g *grpc.Server, manager *endpoint.Manager, log *slog.Logger) {
	cniv1.RegisterCNIServiceServer(g, &cniService{manager: manager, log: log})
}

func attachment(network string, a *cniv1.Attachment) endpoint.Attachment {
	return endpoint.Attachment{Network: network, ContainerID: a.GetContainerId(), Ifname: a.GetIfname()}
}

func (s *cniService) Add(ctx context.Context, r *cniv1.AddRequest) (*cniv1.AddResponse, error) {
	at := attachment(r.GetNetwork(), r.GetAttachment())
	pod := model.PodID{Key: model.Key{Namespace: r.GetPodNamespace(), Name: r.GetPodName()}, UID: r.GetPodUid()}
	if at.ContainerID == "" || at.Ifname == "" || r.GetNetns() == "" || pod.Namespace == "" || pod.Name == "" {
		return nil, status.Error(codes.InvalidArgument, "ADD needs a container, an interface, a network namespace, and the pod's namespace and name")
	}
	wait := longestWait
	if deadline, ok := ctx.Deadline(); ok {
		wait = max(time.Until(deadline)-answerMargin, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	if err := s.manager.Add(ctx, at, r.GetNetns(), pod); err != nil {
		s.log.Warn("ADD failed", "pod", pod.Key, "container", at.ContainerID, "error", err)
		return nil, cniStatus(err)
	}
	s.log.Debug("ADD", "pod", pod.Key, "container", at.ContainerID)
	return &cniv1.AddResponse{}, nil
}

func (s *cniService) Del(_ context.Context, r *cniv1.DelRequest) (*cniv1.DelResponse, error) {
	return &cniv1.DelResponse{}, cniStatus(s.manager.Del(attachment(r.GetNetwork(), r.GetAttachment())))
}

func (s *cniService) Check(_ context.Context, r *cniv1.CheckRequest) (*cniv1.CheckResponse, error) {
	return &cniv1.CheckResponse{}, cniStatus(s.manager.Check(attachment(r.GetNetwork(), r.GetAttachment()), r.GetNetns()))
}

func (s *cniService) GC(_ context.Context, r *cniv1.GCRequest) (*cniv1.GCResponse, error) {
	var valid []endpoint.Attachment
	for _, a := range r.GetValidAttachments() {
		valid = append(valid, attachment(r.GetNetwork(), a))
	}
	return &cniv1.GCResponse{}, cniStatus(s.manager.GC(r.GetNetwork(), valid))
}

func (s *cniService) Status(context.Context, *cniv1.StatusRequest) (*cniv1.StatusResponse, error) {
	return &cniv1.StatusResponse{}, cniStatus(s.manager.Ready())
}

func cniStatus(err error) error {
	code := codes.Internal
	switch {
	case err == nil:
		return nil
	case errors.Is(err, endpoint.ErrNotReady), errors.Is(err, endpoint.ErrUnknownPod), errors.Is(err, endpoint.ErrTransient):
		code = codes.Unavailable
	case errors.Is(err, endpoint.ErrUnknownAttachment), errors.Is(err, podnet.ErrNoNamespace):
		code = codes.NotFound
	case errors.Is(err, podnet.ErrUnenforceable):
		code = codes.FailedPrecondition
	}
	return status.Error(code, err.Error())
}
