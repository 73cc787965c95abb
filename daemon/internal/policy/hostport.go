package policy

import (
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// A pod that dials another node's hostPort is often masqueraded on its way, so that only its own
// node knows who it is. That node therefore applies the Admin ingress Deny rules of the pod behind
// the port. It allows nothing on their account: a hostPort may be declared and not forwarded.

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
		policies := slices.DeleteFunc(s.AdminPoliciesFor(to.Pod), func(p *model.Policy) bool { return !audited && s.Audited(p) })
		direct := Query{From: model.Party{Pod: q.From.Pod}, To: model.Party{Pod: to.Pod}, Protocol: q.Protocol, Port: to.Port}
		if rule, found := firstMatch(s, direct, model.Ingress, policies); found && rule.In(model.Ingress).Action == model.Deny {
			return to, rule, true
		}
	}
	return model.Forward{}, RuleRef{}, false
}
