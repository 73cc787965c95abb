package server

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/endpoint"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

func (s *adminService) Explain(ctx context.Context, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	if err := s.synced(ctx); err != nil {
		return nil, err
	}
	// A change between the model's answer and the kernel's is no mismatch.
	for tries := 1; ; tries++ {
		epoch := s.Datapath.Epoch()
		resp, err := s.explain(req)
		if err != nil || s.Datapath.Epoch() == epoch || tries == 5 {
			return resp, err
		}
	}
}

func (s *adminService) explain(req *adminv1.ExplainRequest) (resp *adminv1.ExplainResponse, err error) {
	var q *explain.Request
	s.Manager.View(func(state *model.State) {
		if q, err = explain.Parse(state, req); err == nil {
			q.From.Pod, q.To.Pod = s.placed(state, q.From.Pod), s.placed(state, q.To.Pod)
			resp = q.Answer(state)
		}
	})
	if errors.Is(err, explain.ErrNotFound) {
		return nil, status.Error(codes.NotFound, err.Error())
	} else if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if s.Datapath.Disabled() {
		resp.Notes = append(resp.Notes, "enforcement is disabled on node "+s.Node+", so everything passes there")
	}
	// The kernel knows only the names that the pod has really resolved.
	if len(req.Domains) == 0 {
		err = s.askKernel(q.Query, model.Egress, resp.Egress)
	}
	err = errors.Join(err, s.askKernel(q.Query, model.Ingress, resp.Ingress))
	// A limit or a failed write is why a kernel does not do as the policies say.
	if differs(resp.Egress) || differs(resp.Ingress) {
		for _, problem := range s.Manager.Status().Problems {
			resp.Notes = append(resp.Notes, "node "+s.Node+" has a problem with "+problem)
		}
	}
	return resp, err
}

func differs(side *adminv1.Side) bool { return side.GetKernel() != nil && !side.Kernel.Agrees }

// placed puts a pod whose manifest names no node on this one, if its sandbox is here.
func (s *adminService) placed(state *model.State, pod *model.Pod) *model.Pod {
	if pod == nil || pod.Node != "" {
		return pod
	}
	for _, sandbox := range state.Sandboxes() {
		if sandbox.Pod.Same(pod) {
			here := *pod
			here.Node = s.Node
			return &here
		}
	}
	return pod
}

// askKernel adds the loaded program's answer to side, if its pod is on this node.
func (s *adminService) askKernel(q policy.Query, dir model.Direction, side *adminv1.Side) error {
	subject, peer := q.Ends(dir)
	e, found := s.Manager.EndpointAt(subject.Addr)
	at := slices.IndexFunc(e.Interfaces, func(i endpoint.Interface) bool { return slices.Contains(i.Addrs, subject.Addr) })
	if !found || at < 0 || !e.Pod.Same(subject.Pod) || !peer.Addr.IsValid() {
		return nil
	}
	question := datapath.Query{Egress: dir == model.Egress, Peer: peer.Addr, Port: q.Port, Protocol: uint8(q.Protocol)}
	if side.Enforced.Reason == adminv1.ReasonOwnNode {
		question.Relation = datapath.FromNode
	} else if subject.Pod.Same(peer.Pod) {
		question.Relation = datapath.Self
	}
	allowed, _, err := s.Datapath.Evaluate(e.Interfaces[at].Index, question)
	verdict := wire.Verdict(allowed)
	side.Kernel = &adminv1.KernelAnswer{Node: s.Node, Verdict: verdict, Agrees: verdict == side.Enforced.Verdict}
	return err
}
