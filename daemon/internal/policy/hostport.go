package policy

import (
	"net/netip"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// A pod that dials another node's hostPort is often masqueraded on its way, so that only its own
// node knows who it is. That node therefore applies the Admin ingress Deny rules of the pod behind
// the port. It allows nothing on their account: a hostPort may be declared and not forwarded.

// AdminRules are the Admin ingress rules for one port of a pod, up to the last that denies.
type AdminRules []RuleRef

// AdminRulesAt returns the rules behind a hostPort: the enforced ones, and the audited ones if asked.
func AdminRulesAt(s *model.State, to model.Forward, protocol model.Protocol, audited bool) AdminRules {
	q := Query{To: model.Party{Pod: to.Pod}, Protocol: protocol, Port: to.Port}
	var rules AdminRules
	keep := 0
	for _, p := range s.AdminPoliciesFor(to.Pod) {
		if !audited && s.Audited(p) {
			continue
		}
		for i := range p.Sides[model.Ingress].Rules {
			rule := &p.Sides[model.Ingress].Rules[i]
			if !PortsMatch(q, rule) {
				continue
			}
			rules = append(rules, RuleRef{p, i})
			if rule.Action == model.Deny {
				keep = len(rules)
			}
		}
	}
	return rules[:keep]
}

// Deny returns the first rule that matches a pod, and reports whether there is one and it denies.
func (rules AdminRules) Deny(s *model.State, from *model.Pod) (RuleRef, bool) {
	for _, ref := range rules {
		if rule := ref.In(model.Ingress); PeersMatch(s, Query{From: model.Party{Pod: from}}, model.Ingress, rule) {
			return ref, rule.Action == model.Deny
		}
	}
	return RuleRef{}, false
}

// HostPortDenial reports whether q is from a pod to a hostPort behind which an Admin rule denies it.
func HostPortDenial(s *model.State, q Query, audited bool) (model.Forward, RuleRef, bool) {
	if q.From.Pod == nil || q.To.Node == nil {
		return model.Forward{}, RuleRef{}, false
	}
	forwards := s.HostPorts(q.To.Node.Name)
	for _, addr := range []netip.Addr{q.To.Addr, {}} {
		to, found := forwards[model.NodeSocket{Addr: addr, Protocol: q.Protocol, Port: q.Port}]
		if !found {
			continue
		}
		if rule, denies := AdminRulesAt(s, to, q.Protocol, audited).Deny(s, q.From.Pod); denies {
			return to, rule, true
		}
	}
	return model.Forward{}, RuleRef{}, false
}
