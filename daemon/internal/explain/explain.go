// Package explain answers "may this reach that, and why?" from a model,
// whether the daemon holds it or latchctl has read it from files.
package explain

import (
	"slices"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// mostNearest bounds the rules that explain one denial.
const mostNearest = 3

// Answer evaluates q and gives the reasons.
func (q *Request) Answer(s *model.State) *adminv1.ExplainResponse {
	result := policy.Evaluate(s, q.Query)
	resp := &adminv1.ExplainResponse{
		Verdict:  wire.Verdict(result.Enforced.Allowed()),
		From:     wire.Party(q.From, 0),
		To:       wire.Party(q.To, q.Port),
		Protocol: q.Protocol.String(),
		Egress:   q.side(s, model.Egress, result),
		Ingress:  q.side(s, model.Ingress, result),
	}
	if audited := result.Audited.Allowed(); audited != result.Enforced.Allowed() {
		resp.AuditVerdict = wire.Verdict(audited)
	}
	resp.Notes = q.Notes
	return resp
}

func (q *Request) side(s *model.State, dir model.Direction, result policy.Result) *adminv1.Side {
	subject, peer := q.Ends(dir)
	enforced, all := policy.Applying(s, subject)
	describe := func(d policy.Decision, policies []*model.Policy) *adminv1.Decision {
		m := wire.Decision(s, dir, d)
		if !d.Allowed {
			near := policy.Nearest(s, q.Query, dir, policies)
			m.Nearest = wire.NearMisses(s, dir, near[:min(len(near), mostNearest)])
		}
		return m
	}
	side := &adminv1.Side{Enforced: describe(result.Enforced[dir], enforced)}
	if result.Audited[dir].Allowed != result.Enforced[dir].Allowed {
		side.Audit = describe(result.Audited[dir], all)
	}

	if peer.Pod != nil && !peer.Addr.IsValid() && hasIPBlocks(all, dir) {
		q.notef("%s has no address, so only a network of all addresses, without exceptions, is taken to match it", peer.Pod.Key)
	}
	if peer.Evidence == model.Contested {
		q.notef("several nodes report %s, so every rule that denies nodes matches it", peer.Addr)
	}
	if dir == model.Egress && !result.Audited[dir].Allowed && peer.Pod == nil && peer.Node == nil {
		q.notef("no pod or node has %s; if it is a Service, ask about a backend and its target port, on which egress is evaluated", peer.Addr)
	}
	return side
}

func hasIPBlocks(policies []*model.Policy, dir model.Direction) bool {
	for _, p := range policies {
		for _, rule := range p.Sides[dir].Rules {
			if slices.ContainsFunc(rule.Peers, func(peer model.Peer) bool { return peer.Block != nil }) {
				return true
			}
		}
	}
	return false
}
