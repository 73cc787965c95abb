// Package wire converts between the daemon's types and the messages of the admin API and the feed.
package wire

import (
	"net/netip"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

var (
	reasons = []string{
		policy.Isolated: adminv1.ReasonIsolated, policy.ByRule: adminv1.ReasonRule, policy.NotIsolated: adminv1.ReasonNotIsolated,
		policy.NotAPod: adminv1.ReasonNotAPod, policy.OwnNode: adminv1.ReasonOwnNode, policy.Self: adminv1.ReasonSelf,
	}

	missKinds = []string{
		policy.MissPort: "port", policy.MissLabel: "label", policy.MissNamespace: "namespace", policy.MissAddress: "address",
		policy.MissDomain: "domain", policy.MissPeer: "peer", policy.MissOrder: "order",
	}
)

// Verdict returns the word for a verdict.
func Verdict(allowed bool) string {
	if allowed {
		return adminv1.VerdictAllow
	}
	return adminv1.VerdictDeny
}

// Party describes one end of a connection.
func Party(p model.Party, port uint16) *adminv1.Party {
	m := &adminv1.Party{Kind: adminv1.KindExternal, Port: uint32(port)}
	if p.Addr.IsValid() {
		m.Address = p.Addr.String()
	}
	switch {
	case p.Pod != nil:
		m.Kind, m.Namespace, m.Pod, m.Workload, m.Node = adminv1.KindPod, p.Pod.Namespace, p.Pod.Name, p.Pod.Workload, p.Pod.Node
	case p.Node != nil:
		m.Kind, m.Node = adminv1.KindNode, p.Node.Name
	}
	return m
}

// PolicyRef names p.
func PolicyRef(s *model.State, p *model.Policy) *adminv1.PolicyRef {
	return &adminv1.PolicyRef{Kind: p.Kind, Namespace: p.Namespace, Name: p.Name, Tier: p.Tier.String(), Audit: s.Audited(p)}
}

// PolicyRefs names policies.
func PolicyRefs(s *model.State, policies []*model.Policy) []*adminv1.PolicyRef {
	return each(policies, func(p *model.Policy) *adminv1.PolicyRef { return PolicyRef(s, p) })
}

// RuleRef names a rule for dir.
func RuleRef(s *model.State, dir model.Direction, r policy.RuleRef) *adminv1.RuleRef {
	return &adminv1.RuleRef{Policy: PolicyRef(s, r.Policy), Index: new(uint32(r.Index)), Name: r.In(dir).Name}
}

// Decision describes the decision for dir.
func Decision(s *model.State, dir model.Direction, d policy.Decision) *adminv1.Decision {
	m := &adminv1.Decision{
		Verdict:   Verdict(d.Allowed),
		Reason:    reasons[d.Reason],
		Isolating: PolicyRefs(s, d.Isolating),
		Passed:    each(d.Passed, func(r policy.RuleRef) *adminv1.RuleRef { return RuleRef(s, dir, r) }),
	}
	if d.Reason == policy.ByRule {
		m.Rule = RuleRef(s, dir, d.Rule)
	}
	return m
}

// NearMisses describes rules for dir that did not match.
func NearMisses(s *model.State, dir model.Direction, near []policy.NearMiss) []*adminv1.NearMiss {
	return each(near, func(n policy.NearMiss) *adminv1.NearMiss {
		return &adminv1.NearMiss{
			Rule:   RuleRef(s, dir, n.Rule),
			Misses: each(n.Misses, func(m policy.Miss) *adminv1.Miss { return &adminv1.Miss{Kind: missKinds[m.Kind], Detail: m.Detail} }),
		}
	})
}

// Addrs returns addresses as text.
func Addrs(addrs []netip.Addr) []string { return each(addrs, netip.Addr.String) }

func each[A, B any](list []A, convert func(A) B) []B {
	var converted []B
	for _, a := range list {
		converted = append(converted, convert(a))
	}
	return converted
}
