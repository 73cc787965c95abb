// Package policy is the reference evaluator, which defines what policies mean.
// It is pure, and simple rather than fast. The compiler, the kernel and every
// explanation are tested against it.
package policy

import (
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Query asks about a new connection, after any Service has chosen its backend.
type Query struct {
	From, To model.Party
	Protocol model.Protocol
	// Port is the destination port, if the protocol has ports.
	Port uint16
	// Domains are the names that the sender has resolved to To's address.
	Domains []string
	// Forwarded says that a node whose address is From only passed the packet
	// on, as when it masquerades, and did not make it.
	Forwarded bool
}

// Ends returns the party that policy for dir applies to, and the other one.
func (q Query) Ends(dir model.Direction) (subject, peer model.Party) {
	if dir == model.Ingress {
		return q.To, q.From
	}
	return q.From, q.To
}

// Reason is why a side decided as it did.
type Reason uint8

// The reasons. Only ByRule can go either way.
const (
	// Isolated denies: NetworkPolicies select the pod and no rule of theirs matches.
	Isolated Reason = iota
	// ByRule is the action of the first rule that matches.
	ByRule
	// NotIsolated allows: no tier decided.
	NotIsolated
	// NotAPod allows: policy does not apply to nodes and external addresses.
	NotAPod
	// OwnNode allows: a pod always admits the node that it runs on.
	OwnNode
	// Self allows: NetworkPolicy cannot isolate a pod from itself.
	Self
)

// RuleRef names the rule Policy.Sides[direction].Rules[Index].
type RuleRef struct {
	Policy *model.Policy
	Index  int
}

// Decision is one side's answer. The zero value denies.
type Decision struct {
	Allowed bool
	Reason  Reason
	// Rule is set if the reason is ByRule.
	Rule RuleRef
	// Isolating is set if the reason is Isolated or Self.
	Isolating []*model.Policy
	// Passed are the Pass rules that ended earlier tiers.
	Passed []RuleRef
}

// Verdict holds both sides' decisions, indexed by model.Direction: the
// sender's egress and the receiver's ingress. The zero value denies.
type Verdict [2]Decision

// Allowed reports whether the connection passes, which takes both sides.
func (v Verdict) Allowed() bool { return v[model.Egress].Allowed && v[model.Ingress].Allowed }

// Result is the answer to a query.
type Result struct {
	// Enforced leaves out the policies in audit mode. It is what happens.
	Enforced Verdict
	// Audited counts all policies. It is what would happen if audit ended.
	Audited Verdict
}

// Evaluate answers q.
func Evaluate(s *model.State, q Query) Result {
	var r Result
	for _, dir := range []model.Direction{model.Ingress, model.Egress} {
		subject, _ := q.Ends(dir)
		enforced, all := Applying(s, subject)
		r.Enforced[dir] = Decide(s, q, dir, enforced)
		r.Audited[dir] = Decide(s, q, dir, all)
	}
	if _, rule, denied := HostPortDenial(s, q, false); denied {
		r.Enforced[model.Ingress] = Decision{Reason: ByRule, Rule: rule}
	}
	if _, rule, denied := HostPortDenial(s, q, true); denied {
		r.Audited[model.Ingress] = Decision{Reason: ByRule, Rule: rule}
	}
	return r
}

// Applying returns the policies that select party, in the order of
// evaluation: those that are enforced, and all of them.
func Applying(s *model.State, party model.Party) (enforced, all []*model.Policy) {
	if party.Pod == nil {
		return nil, nil
	}
	all = s.PoliciesFor(party.Pod)
	return slices.DeleteFunc(slices.Clone(all), s.Audited), all
}

// tiers are in the order of evaluation.
var tiers = []model.Tier{model.TierAdmin, model.TierNetworkPolicy, model.TierBaseline}

// Decide answers one side of q under policies, which come from Applying.
func Decide(s *model.State, q Query, dir model.Direction, policies []*model.Policy) Decision {
	subject, peer := q.Ends(dir)
	if subject.Pod == nil {
		return Decision{Allowed: true, Reason: NotAPod}
	}
	if dir == model.Ingress && !q.Forwarded && runsOn(subject.Pod, peer.Node) {
		return Decision{Allowed: true, Reason: OwnNode}
	}

	var passed []RuleRef
	for _, tier := range tiers {
		inTier := inTier(policies, tier, dir)
		ref, found := firstMatch(s, q, dir, inTier)
		switch {
		case found && ref.In(dir).Action == model.Pass:
			passed = append(passed, ref)
		case found:
			return Decision{Allowed: ref.In(dir).Action == model.Accept, Reason: ByRule, Rule: ref, Passed: passed}
		case tier != model.TierNetworkPolicy || len(inTier) == 0:
			// Only NetworkPolicy decides without a matching rule.
		case subject.Pod.Same(peer.Pod):
			return Decision{Allowed: true, Reason: Self, Isolating: inTier, Passed: passed}
		default:
			return Decision{Reason: Isolated, Isolating: inTier, Passed: passed}
		}
	}
	return Decision{Allowed: true, Reason: NotIsolated, Passed: passed}
}

// In returns the rule that r names among its policy's rules for dir.
func (r RuleRef) In(dir model.Direction) *model.Rule { return &r.Policy.Sides[dir].Rules[r.Index] }

func runsOn(pod *model.Pod, node *model.Node) bool {
	return node != nil && node.Name != "" && node.Name == pod.Node
}

// inTier returns the policies of a tier that apply to dir. A NetworkPolicy
// applies only if it isolates that direction, whatever its rules.
func inTier(policies []*model.Policy, tier model.Tier, dir model.Direction) []*model.Policy {
	var found []*model.Policy
	for _, p := range policies {
		if p.Tier == tier && (tier != model.TierNetworkPolicy || p.Sides[dir].Isolates) {
			found = append(found, p)
		}
	}
	return found
}

func firstMatch(s *model.State, q Query, dir model.Direction, policies []*model.Policy) (RuleRef, bool) {
	for _, p := range policies {
		for i := range p.Sides[dir].Rules {
			if rule := &p.Sides[dir].Rules[i]; PortsMatch(q, rule) && PeersMatch(s, q, dir, rule) {
				return RuleRef{Policy: p, Index: i}, true
			}
		}
	}
	return RuleRef{}, false
}
