// Package explain answers "may this reach that, and why?" from a model,
// whether the daemon holds it or latchctl has read it from files.
//
// A connection can take several paths: from each pod of a workload, through
// each node that translates it, to each backend. All are evaluated.
package explain

import (
	"net/netip"
	"slices"
	"strings"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// mostNearest bounds the rules that explain one denial.
const mostNearest = 3

// outcome is a path with its decisions.
type outcome struct {
	path
	policy.Result
	// doubted is set if one of its doubts would change the verdict.
	doubted bool
}

// Answer evaluates q and gives the reasons.
func (q *Request) Answer() *adminv1.ExplainResponse {
	outcomes := make([]outcome, len(q.paths))
	for i, p := range q.paths {
		outcomes[i] = q.evaluate(p)
		outcomes[i].doubted = q.noteDoubts(outcomes[i])
	}
	resp := &adminv1.ExplainResponse{
		From: wire.Party(q.Senders[0], 0), Protocol: q.port.Protocol.String(), Target: q.target(), Obstacle: q.obstacle,
	}
	for _, o := range q.worthDescribing(outcomes) {
		resp.Paths = append(resp.Paths, q.describe(o))
	}
	Conclude(resp)
	if q.maybeService && q.state.Here != "" {
		q.assumef("if it is a Service's address or NodePort, this answer does not hold; %s", daemonLacksServices)
	} else if q.maybeService {
		q.assumef("if it is a Service's address or NodePort, this answer does not hold; ask about %sNAMESPACE/NAME", servicePrefix)
	}
	resp.Notes = q.notes
	return resp
}

func (q *Request) evaluate(p path) outcome {
	o := outcome{path: p, Result: policy.Evaluate(q.state, p.sides[model.Egress])}
	if p.leavesAsItArrives() {
		return o
	}
	arriving := policy.Evaluate(q.state, p.sides[model.Ingress])
	// The sender's node applies the Admin Deny rules behind a hostPort, before any masquerade.
	toNode := p.sides[model.Egress].To.Node != nil
	if toNode && !o.Enforced[model.Ingress].Allowed {
		o.sides[model.Ingress].From, o.doubts = p.from(), nil
	} else {
		o.Enforced[model.Ingress] = arriving.Enforced[model.Ingress]
	}
	if !toNode || o.Audited[model.Ingress].Allowed {
		o.Audited[model.Ingress] = arriving.Audited[model.Ingress]
	}
	return o
}

// target returns nil if the sender dials the receiver's own address.
func (q *Request) target() *adminv1.Target {
	svc := q.to.service
	if i := slices.IndexFunc(q.paths, func(p path) bool { return p.service != nil }); i >= 0 {
		svc = q.paths[i].service
	}
	if svc == nil && q.to.names == nil && len(q.paths) > 0 {
		return nil
	}
	target := &adminv1.Target{Name: q.to.text, Port: uint32(q.port.First), PortName: q.port.Name}
	if svc != nil {
		target.Service = svc.String()
	}
	return target
}

// worthDescribing returns all outcomes or, if they agree, the first for each backend.
func (q *Request) worthDescribing(outcomes []outcome) []outcome {
	differs := func(o outcome) bool {
		return o.Enforced.Allowed() != outcomes[0].Enforced.Allowed() || o.Audited.Allowed() != outcomes[0].Audited.Allowed()
	}
	if len(outcomes) == 0 || slices.ContainsFunc(outcomes, differs) {
		return outcomes
	}
	first := outcomes[0]
	q.noteStandIn(q.from, first.from())
	if first.service == nil {
		q.noteStandIn(q.to.text, first.to())
		return outcomes[:1]
	}
	seen := map[string]bool{}
	return slices.DeleteFunc(outcomes, func(o outcome) bool {
		backend := nameOf(o.to()) + " " + o.to().Addr.String()
		repeated := seen[backend]
		seen[backend] = true
		return repeated
	})
}

func (q *Request) noteStandIn(end string, p model.Party) {
	if _, named := parseKey(end); named && p.Pod != nil && p.Pod.Workload != "" && end != p.Pod.String() {
		q.notef("pod %s stands for %s", p.Pod.Key, p.Pod.Workload)
	}
}

// noteDoubts tells of each doubt that would change the verdict, and reports whether there is one.
func (q *Request) noteDoubts(o outcome) (doubted bool) {
	for _, d := range o.doubts {
		allowed := true // A doubt without a source is that the sender is the pod's own node.
		if packet := o.sides[model.Ingress]; d.source != (model.Party{}) {
			packet.From, packet.Forwarded = d.source, d.forwarded
			allowed = policy.Evaluate(q.state, packet).Enforced[model.Ingress].Allowed
		}
		if o.Enforced[model.Egress].Allowed && allowed != o.Enforced.Allowed() {
			q.assumef("no object tells whether %s; if so, the verdict for %s is %s", d.condition, nameOf(o.to()), wire.Verdict(allowed))
			doubted = true
		}
	}
	return doubted
}

func (q *Request) describe(o outcome) *adminv1.Path {
	arriving := o.sides[model.Ingress]
	to := arriving.To
	if o.assumesAddress() {
		to.Addr = netip.Addr{}
	}
	p := &adminv1.Path{
		Choices: o.choices, From: wire.Party(o.from(), 0), To: wire.Party(to, arriving.Port), Protocol: arriving.Protocol.String(),
		Egress: q.side(o, model.Egress), Ingress: q.side(o, model.Ingress),
	}
	if leaving := o.sides[model.Egress]; leaving.To != arriving.To || leaving.Port != arriving.Port {
		p.Egress.Peer = wire.Party(leaving.To, leaving.Port)
	}
	if arriving.From != o.from() && to.Pod != nil {
		p.Ingress.Peer = wire.Party(arriving.From, 0)
	}
	return p
}

func (p path) assumesAddress() bool {
	return slices.ContainsFunc(p.choices, func(c *adminv1.Choice) bool { return c.Factor == adminv1.FactorAssumedAddress })
}

func (q *Request) side(o outcome, dir model.Direction) *adminv1.Side {
	s, packet := q.state, o.sides[dir]
	subject, peer := packet.Ends(dir)
	enforced, all := policy.Applying(s, subject)
	describe := func(d policy.Decision, policies []*model.Policy) *adminv1.Decision {
		m := wire.Decision(s, dir, d)
		if !d.Allowed {
			near := policy.Nearest(s, packet, dir, policies)
			m.Nearest = wire.NearMisses(s, dir, near[:min(len(near), mostNearest)])
		}
		return m
	}
	side := &adminv1.Side{Enforced: describe(o.Enforced[dir], enforced)}
	if o.Audited[dir].Allowed != o.Enforced[dir].Allowed {
		side.Audit = describe(o.Audited[dir], all)
	}
	if d := o.Enforced[dir]; !d.Allowed {
		side.Fix = q.fix(o, dir, d, all)
	} else if d := o.Audited[dir]; !d.Allowed {
		side.Fix = q.fix(o, dir, d, all)
	}
	side.Unknown = q.unknown(packet, dir, enforced, o.Enforced[dir])
	if side.Unknown != "" {
		side.Enforced.Verdict, side.Enforced.Nearest = adminv1.VerdictUnknown, nil
	}
	if policy.UnreadOf(s, peer) != (policy.Unread{}) {
		// What follows, and the nearest rules, would quote the stand-in's labels.
		side.Enforced.Nearest = nil
		return side
	}

	peers := peersIn(all, dir)
	has := func(match func(model.Peer) bool) bool { return slices.ContainsFunc(peers, match) }
	if !peer.Addr.IsValid() && has(func(p model.Peer) bool { return p.Block != nil }) {
		q.assumef("%s has no address, so only a network of all addresses, without exceptions, is taken to match it", templateName(peer))
	}
	if peer.Node != nil && s.Node(peer.Node.Name) == nil && has(func(p model.Peer) bool { return p.Nodes != nil && !p.Nodes.Empty() }) {
		q.assumef("%s has no Node object, so it is taken to have no labels", nameOf(peer))
	}
	if peer.Evidence == model.Contested {
		q.notef("several nodes report %s, so every rule that denies nodes matches it", peer.Addr)
	}
	resolved := policy.Resolved(s, subject, peer)
	if dir == model.Egress && len(resolved) > 0 {
		q.notef("%s has resolved %s to %s", subject.Pod.Key, strings.Join(resolved, ", "), peer.Addr)
	}

	// The kernel knows only the addresses and names that the pod has really had.
	unresolved := slices.ContainsFunc(packet.Domains, func(name string) bool {
		name = model.CanonicalName(name)
		return !slices.Contains(resolved, name) && has(func(p model.Peer) bool { return p.MatchesDomain(name) })
	})
	if q.Kernel != nil && !unresolved && !o.assumesAddress() {
		side.Kernel = q.Kernel(packet, dir, side)
	}
	// The real packets may differ from the one looked up, so the kernel's agreement proves nothing. A mismatch is still a fault.
	if side.Kernel.GetAgrees() && (q.maybeService || dir == model.Ingress && o.doubted) {
		side.Kernel = nil
	}
	return side
}
