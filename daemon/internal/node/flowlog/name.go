package flowlog

import (
	"cmp"
	"net/netip"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// unevaluated are the reasons for drops that no rule decides.
var unevaluated = map[datapath.Outcome]string{
	datapath.Spoofed: adminv1.ReasonSpoofed, datapath.Malformed: adminv1.ReasonMalformed, datapath.OrphanFragment: adminv1.ReasonOrphanFragment,
}

// NameOf returns the domain name that a pod has resolved to an address, or "".
type NameOf func(model.PodID, netip.Addr) string

// Namer puts names to the kernel's numbers. It is not safe for concurrent use.
type Namer struct {
	Node   string
	Loop   *reconcile.Loop
	NameOf NameOf
	// pods is by the index that keys their flows. The former are kept because
	// a pod's last events can come after it has gone.
	pods, former map[int]*model.Pod
}

func (n *Namer) refresh() *reconcile.Snapshot {
	s := n.Loop.Snapshot()
	n.pods, n.former = map[int]*model.Pod{}, n.pods
	for _, sandbox := range s.Sandboxes {
		n.pods[sandbox.Interfaces[0].Index] = sandbox.Pod
	}
	return s
}

func (n *Namer) podOf(t datapath.Tuple) *model.Pod { return cmp.Or(n.pods[t.Pod], n.former[t.Pod]) }

// Flows names events.
func (n *Namer) Flows(events []datapath.Event) []*adminv1.Flow {
	s := n.refresh()
	origin := func(set tables.RuleSet, decision tables.Decision) *compile.Origin {
		if origin, ok := s.Compiled.Origin(set, decision); ok {
			return &origin
		}
		return nil
	}
	flows := make([]*adminv1.Flow, len(events))
	for i, e := range events {
		flows[i] = n.flow(s.Model, e, origin(e.Result.RuleSet, e.Result.Enforced), origin(e.Result.RuleSet, e.Result.Audited))
	}
	return flows
}

func (n *Namer) flow(s *model.State, e datapath.Event, enforced, audited *compile.Origin) *adminv1.Flow {
	f := &adminv1.Flow{
		Time: timestamppb.New(e.Time), Node: n.Node, Verdict: wire.Verdict(e.Outcome == datapath.Allowed),
		Direction: direction(e.Query), Protocol: model.Protocol(e.Query.Protocol).String(),
	}
	f.Source, f.Destination, f.Service = n.ends(s, e.Tuple, e.Query)
	f.Domain = n.domain(e.Tuple, e.Query)
	f.Reason = unevaluated[e.Outcome]
	if f.Reason != "" {
		return f
	}
	if e.Outcome == datapath.Cut {
		f.Verdict = adminv1.VerdictCut
	}
	if e.Result.RuleSet == tables.HostPortRules {
		n.behindHostPort(s, e, f)
		return f
	}
	d := decision(s, e.Query, e.Result.Enforced, enforced)
	f.Reason, f.Rule, f.Isolating = d.Reason, d.Rule, d.Isolating
	if e.Query.Allows(e.Result.Audited) != e.Query.Allows(e.Result.Enforced) {
		f.Audit = decision(s, e.Query, e.Result.Audited, audited)
	}
	return f
}

// behindHostPort makes f the receiver's denial. The kernel does not say whose rule it was, so the model must.
func (n *Namer) behindHostPort(s *model.State, e datapath.Event, f *adminv1.Flow) {
	to, rule, known := policy.HostPortDenial(s, policy.Query{
		From: model.Party{Pod: n.podOf(e.Tuple)}, To: s.Owner(e.Query.Peer),
		Protocol: model.Protocol(e.Query.Protocol), Port: e.Query.Port,
	}, false)
	f.Direction, f.Reason = adminv1.DirectionIngress, adminv1.ReasonUnknown
	if known {
		f.Reason, f.Rule, f.Service = adminv1.ReasonRule, wire.RuleRef(s, model.Ingress, rule), e.Tuple.Remote.String()
		f.Destination = wire.Party(model.Party{Pod: to.Pod}, to.Port)
	}
}

// decision says what the kernel decided, not what the model would decide now.
func decision(s *model.State, q datapath.Query, made tables.Decision, origin *compile.Origin) *adminv1.Decision {
	d := &adminv1.Decision{Verdict: wire.Verdict(q.Allows(made))}
	switch {
	case q.Relation == datapath.FromNode:
		d.Reason = adminv1.ReasonOwnNode
	case origin == nil:
		d.Reason = adminv1.ReasonUnknown
	case origin.Policy != model.ObjectID{}:
		d.Reason = adminv1.ReasonRule
		d.Rule = &adminv1.RuleRef{Policy: policyRef(s, origin.Policy, origin.Tier), Index: new(uint32(origin.Index)), Name: origin.Name}
	case len(origin.Isolating) == 0:
		d.Reason = adminv1.ReasonNotIsolated
	default:
		d.Reason = adminv1.ReasonIsolated
		if q.Allows(made) {
			d.Reason = adminv1.ReasonSelf
		}
		for _, key := range origin.Isolating {
			d.Isolating = append(d.Isolating, policyRef(s, key, model.TierNetworkPolicy))
		}
	}
	return d
}

// policyRef names a policy that may have been deleted since.
func policyRef(s *model.State, id model.ObjectID, tier model.Tier) *adminv1.PolicyRef {
	now := s.Policy(id)
	return wire.PolicyRef(s, &model.Policy{Kind: id.Kind, Key: id.Key, Tier: tier, Audit: now != nil && now.Audit})
}

// Connections names entries of the flow table.
func (n *Namer) Connections(flows []datapath.Flow) []*adminv1.Connection {
	s := n.refresh().Model
	connections := make([]*adminv1.Connection, len(flows))
	for i, f := range flows {
		c := &adminv1.Connection{
			Node: n.Node, Direction: direction(f.Query), Protocol: model.Protocol(f.Tuple.Protocol).String(),
			State: f.Stage.String(), Cut: f.Cut, Evictable: !f.Answered, OwnNode: f.Query.Relation == datapath.FromNode,
			Age: durationpb.New(f.Age), Idle: durationpb.New(f.Idle), ExpiresIn: durationpb.New(f.Lifetime),
		}
		c.Source, c.Destination, c.Service = n.ends(s, f.Tuple, f.Query)
		c.Domain, connections[i] = n.domain(f.Tuple, f.Query), c
	}
	return connections
}

func (n *Namer) domain(t datapath.Tuple, q datapath.Query) string {
	if pod := n.podOf(t); pod != nil && q.Egress {
		return n.NameOf(pod.ID(), t.Remote.Addr())
	}
	return ""
}

func direction(q datapath.Query) string {
	if q.Egress {
		return adminv1.DirectionEgress
	}
	return adminv1.DirectionIngress
}

// ends turns a flow as its pod sees it into source and destination.
func (n *Namer) ends(s *model.State, t datapath.Tuple, q datapath.Query) (source, destination *adminv1.Party, service string) {
	// The pod is known by its veth, since its address may be forged.
	own := model.Party{Addr: t.Local.Addr(), Pod: n.podOf(t)}
	peer := s.Owner(q.Peer)
	switch q.Relation {
	case datapath.FromNode:
		peer = model.Party{Addr: q.Peer, Node: &model.Node{Name: n.Node}}
	case datapath.Self:
		peer = model.Party{Addr: q.Peer, Pod: own.Pod}
	}
	ownPort, remotePort := t.Local.Port(), cmp.Or(q.PeerPort, t.Remote.Port())
	if !policy.HasPorts(model.Protocol(q.Protocol)) {
		ownPort, remotePort = 0, 0
	}
	self := wire.Party(own, ownPort)
	self.Kind, self.Node = adminv1.KindPod, n.Node
	if !q.Egress {
		return wire.Party(peer, remotePort), self, ""
	}
	if dialled := netip.AddrPortFrom(t.Remote.Addr(), remotePort); dialled != netip.AddrPortFrom(q.Peer, q.Port) {
		service = dialled.String()
	}
	return self, wire.Party(peer, q.Port), service
}
