package server

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	cniv1 "github.com/latch-policy/latch/api/cni/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/podstate"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/internal/printable"
)

const (
	// An ADD gives up this long before its caller does, in order to say why.
	answerMargin = 300 * time.Millisecond
	// It waits no longer than this for a caller without a deadline.
	longestWait = 2 * time.Minute
	// It waits this long for other nodes to be told. After that the periodic check tries again.
	publishWait = time.Second
)

type cniService struct {
	cniv1.UnimplementedCNIServiceServer
	cni       endpoint.CNI
	publisher *podstate.Publisher
}

// RegisterCNI offers the service that the plugin calls.
func RegisterCNI(g *grpc.Server, cni endpoint.CNI, publisher *podstate.Publisher) {
	cniv1.RegisterCNIServiceServer(g, &cniService{cni: cni, publisher: publisher})
}

func attachment(network string, a *cniv1.Attachment) reconcile.Attachment {
	return reconcile.Attachment{Network: network, ContainerID: a.GetContainerId(), Ifname: a.GetIfname()}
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
	if err := s.cni.Add(ctx, at, r.GetNetns(), pod); err != nil {
		s.cni.Log.Warn("ADD failed", "pod", pod.Key, "container", at.ContainerID, "error", err)
		return nil, cniStatus(err)
	}
	// Worth a short wait: the pod's first connection to another node depends on it.
	ctx, cancel = context.WithTimeout(ctx, publishWait)
	defer cancel()
	if err := s.publisher.Publish(ctx, pod); err != nil {
		s.cni.Log.Warn("other nodes will learn the pod's addresses late", "pod", pod.Key, "error", err)
	}
	s.cni.Log.Debug("ADD", "pod", pod.Key, "container", at.ContainerID)
	return &cniv1.AddResponse{}, nil
}

func (s *cniService) Del(ctx context.Context, r *cniv1.DelRequest) (*cniv1.DelResponse, error) {
	return &cniv1.DelResponse{}, cniStatus(s.cni.Del(ctx, attachment(r.GetNetwork(), r.GetAttachment())))
}

func (s *cniService) Check(_ context.Context, r *cniv1.CheckRequest) (*cniv1.CheckResponse, error) {
	return &cniv1.CheckResponse{}, cniStatus(s.cni.Check(attachment(r.GetNetwork(), r.GetAttachment()), r.GetNetns()))
}

func (s *cniService) GC(ctx context.Context, r *cniv1.GCRequest) (*cniv1.GCResponse, error) {
	var valid []reconcile.Attachment
	for _, a := range r.GetValidAttachments() {
		valid = append(valid, attachment(r.GetNetwork(), a))
	}
	return &cniv1.GCResponse{}, cniStatus(s.cni.GC(ctx, r.GetNetwork(), valid))
}

func (s *cniService) Status(context.Context, *cniv1.StatusRequest) (*cniv1.StatusResponse, error) {
	return &cniv1.StatusResponse{}, cniStatus(s.cni.Ready())
}

func cniStatus(err error) error {
	code := codes.Internal
	switch {
	case err == nil:
		return nil
	case errors.Is(err, health.ErrNotReady), errors.Is(err, endpoint.ErrUnknownPod), errors.Is(err, endpoint.ErrTransient):
		code = codes.Unavailable
	case errors.Is(err, endpoint.ErrUnknownAttachment), errors.Is(err, podnet.ErrNoNamespace):
		code = codes.NotFound
	case errors.Is(err, endpoint.ErrUnenforceable):
		code = codes.FailedPrecondition
	}
	return status.Error(code, printable.Text(err.Error()))
}
