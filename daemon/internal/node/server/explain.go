package server

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

const explainTries = 5

func (s *adminService) Explain(ctx context.Context, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	for try := 1; ; try++ {
		snapshot, behind, err := s.loaded(ctx)
		if err != nil {
			return nil, err
		}
		resp, err := s.explain(snapshot, req)
		if err != nil {
			return nil, err
		}
		// A commit between the model's answer and the kernel's is no mismatch.
		overtaken := snapshot.Epoch != s.Datapath.Epoch() && (differs(resp.Egress) || differs(resp.Ingress))
		if overtaken && try < explainTries {
			continue
		}
		if overtaken {
			resp.Egress.Kernel, resp.Ingress.Kernel = nil, nil
		}
		if behind || overtaken {
			resp.Notes = append(resp.Notes, "node "+s.NodeName+" is still applying a change, which this answer lacks; `latchctl status` waits for it")
		}
		return resp, nil
	}
}

func (s *adminService) explain(snapshot *reconcile.Snapshot, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	state := snapshot.Model
	q, err := explain.Parse(state, req)
	if err == nil && state.HasSandbox(q.From.Pod) {
		// Only now is it known whose learned names count.
		state = state.Clone()
		s.Names.Describe(state, q.From.Pod.ID())
		q, err = explain.Parse(state, req)
	}
	if errors.Is(err, explain.ErrNotFound) {
		return nil, status.Error(codes.NotFound, err.Error())
	} else if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	q.From.Pod, q.To.Pod = s.placed(state, q.From.Pod), s.placed(state, q.To.Pod)
	resp := q.Answer(state)
	if s.Datapath.Disabled() {
		resp.Notes = append(resp.Notes, "enforcement is disabled on node "+s.NodeName+", so everything passes there")
	} else {
		resp.Notes = append(resp.Notes, s.stateNotes(snapshot, q.Query)...)
	}
	// The kernel knows only the names that the pod has really resolved.
	if len(req.Domains) == 0 {
		err = s.askKernel(snapshot, q.Query, model.Egress, resp.Egress)
	}
	err = errors.Join(err, s.askKernel(snapshot, q.Query, model.Ingress, resp.Ingress))
	// A limit or a failed write is why a kernel does not do as the policies say.
	if differs(resp.Egress) || differs(resp.Ingress) {
		for _, problem := range s.Health.Problems() {
			resp.Notes = append(resp.Notes, "node "+s.NodeName+" has a problem with "+problem)
		}
	}
	return resp, err
}

func differs(side *adminv1.Side) bool { return side.GetKernel() != nil && !side.Kernel.Agrees }

// stateNotes names each end that runs here and is not Enforced.
func (s *adminService) stateNotes(snapshot *reconcile.Snapshot, q policy.Query) (notes []string) {
	for _, sandbox := range snapshot.Sandboxes {
		if !sandbox.Pod.Same(q.From.Pod) && !sandbox.Pod.Same(q.To.Pod) {
			continue
		}
		if status := s.States.Of(snapshot, sandbox); status.State != model.Enforced {
			notes = append(notes, fmt.Sprintf("%s is %s (%s): %s", sandbox.Pod.Key, status.State, status.Reason, status.Message))
		}
	}
	return notes
}

// placed puts a pod whose manifest names no node on this one, if its sandbox is here.
func (s *adminService) placed(state *model.State, pod *model.Pod) *model.Pod {
	if pod == nil || pod.Node != "" || !state.HasSandbox(pod) {
		return pod
	}
	here := *pod
	here.Node = s.NodeName
	return &here
}

// askKernel adds the loaded program's answer to side, if its pod is on this node.
func (s *adminService) askKernel(snapshot *reconcile.Snapshot, q policy.Query, dir model.Direction, side *adminv1.Side) error {
	subject, peer := q.Ends(dir)
	sandbox := snapshot.Sandboxes.At(subject.Addr)
	if sandbox == nil || !sandbox.Pod.Same(subject.Pod) || !peer.Addr.IsValid() {
		return nil
	}
	query := datapath.Query{Egress: dir == model.Egress, Peer: peer.Addr, Port: q.Port, Protocol: uint8(q.Protocol)}
	if side.Enforced.Reason == adminv1.ReasonOwnNode {
		query.Relation = datapath.FromNode
	} else if subject.Pod.Same(peer.Pod) {
		query.Relation = datapath.Self
	}
	veth, _ := sandbox.InterfaceWith(subject.Addr)
	allowed, _, err := s.Datapath.Evaluate(veth.Index, query)
	verdict := wire.Verdict(allowed)
	side.Kernel = &adminv1.KernelAnswer{Node: s.NodeName, Verdict: verdict, Agrees: verdict == side.Enforced.Verdict}
	return err
}
