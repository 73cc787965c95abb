package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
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
		overtaken := snapshot.Epoch != s.Datapath.Epoch() && differs(resp)
		if overtaken && try < explainTries {
			continue
		}
		if overtaken {
			for _, p := range resp.Paths {
				p.Egress.Kernel, p.Ingress.Kernel = nil, nil
			}
		}
		if behind || overtaken {
			resp.Notes = append(resp.Notes, "node "+s.NodeName+" is still applying a change, which this answer lacks; `latchctl status` waits for it")
		}
		return resp, nil
	}
}

func (s *adminService) explain(snapshot *reconcile.Snapshot, req *adminv1.ExplainRequest) (*adminv1.ExplainResponse, error) {
	q, err := s.parse(snapshot.Model.Clone(), req)
	if errors.Is(err, explain.ErrNotFound) {
		return nil, status.Error(codes.NotFound, err.Error())
	} else if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	q.Kernel = func(packet policy.Query, dir model.Direction, side *adminv1.Side) *adminv1.KernelAnswer {
		answer, failure := s.askKernel(snapshot, packet, dir, side)
		err = cmp.Or(err, failure)
		return answer
	}
	resp := q.Answer()
	if s.Datapath.Disabled() {
		resp.Notes = append(resp.Notes, "enforcement is disabled on node "+s.NodeName+", so everything passes there")
	} else {
		resp.Notes = append(resp.Notes, s.stateNotes(snapshot, resp.Paths)...)
	}
	// A limit or a failed write is why a kernel does not do as the policies say.
	if differs(resp) {
		for _, problem := range s.Health.Problems() {
			resp.Notes = append(resp.Notes, "node "+s.NodeName+" has a problem with "+problem)
		}
	}
	return resp, err
}

// hasAllServices is false for manifests without any Service, which have left them out.
func (s *adminService) hasAllServices(state *model.State) bool {
	for range state.Services() {
		return s.Source.Status().AllServices
	}
	return false
}

// parse adds to state what only this request needs: its Services, and the names that its senders have resolved.
func (s *adminService) parse(state *model.State, req *adminv1.ExplainRequest) (*explain.Request, error) {
	state.AllServices = s.hasAllServices(state)
	if req.Services != nil {
		if err := wire.SetServices(state, req.Services.Items); err != nil {
			return nil, err
		}
	}
	q, err := explain.Parse(state, req)
	if err != nil {
		return nil, err
	}
	for _, sender := range q.Senders {
		if state.HasSandbox(sender.Pod) {
			s.Names.Describe(state, sender.Pod.ID())
		}
	}
	return explain.Parse(state, req)
}

func differs(resp *adminv1.ExplainResponse) bool {
	mismatch := func(side *adminv1.Side) bool { return side.Kernel != nil && !side.Kernel.Agrees }
	return slices.ContainsFunc(resp.Paths, func(p *adminv1.Path) bool { return mismatch(p.Egress) || mismatch(p.Ingress) })
}

// stateNotes names each end that runs here and is not Enforced.
func (s *adminService) stateNotes(snapshot *reconcile.Snapshot, paths []*adminv1.Path) (notes []string) {
	ends := map[model.Key]bool{}
	for _, p := range paths {
		for _, end := range []*adminv1.Party{p.From, p.To} {
			ends[model.Key{Namespace: end.Namespace, Name: end.Pod}] = true
		}
	}
	for _, sandbox := range snapshot.Sandboxes {
		if !ends[sandbox.Pod.Key] {
			continue
		}
		if status := s.States.Of(snapshot, sandbox); status.State != model.Enforced {
			notes = append(notes, fmt.Sprintf("%s is %s (%s): %s", sandbox.Pod.Key, status.State, status.Reason, status.Message))
		}
	}
	return notes
}

// askKernel returns the loaded program's answer for side, if its pod is on this node.
func (s *adminService) askKernel(snapshot *reconcile.Snapshot, q policy.Query, dir model.Direction, side *adminv1.Side) (*adminv1.KernelAnswer, error) {
	subject, peer := q.Ends(dir)
	sandbox := snapshot.Sandboxes.At(subject.Addr)
	if sandbox == nil || !sandbox.Pod.Same(subject.Pod) || !peer.Addr.IsValid() {
		return nil, nil
	}
	query := datapath.Query{Egress: dir == model.Egress, Peer: peer.Addr, Port: q.Port, Protocol: uint8(q.Protocol)}
	if side.Enforced.Reason == adminv1.ReasonOwnNode {
		query.Relation = datapath.FromNode
	} else if subject.Pod.Same(peer.Pod) {
		query.Relation = datapath.Self
	}
	veth, _ := sandbox.InterfaceWith(subject.Addr)
	allowed, result, err := s.Datapath.Evaluate(veth.Index, query)
	// A denial behind a hostPort is the receiver's side, and comes only once egress has allowed.
	verdict := wire.Verdict(allowed || result.RuleSet == tables.HostPortRules)
	return &adminv1.KernelAnswer{Node: s.NodeName, Verdict: verdict, Agrees: verdict == side.Enforced.Verdict}, err
}
