package explain

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// Namespaces returns those that a request's ends may be in.
func Namespaces(req *adminv1.ExplainRequest) (names []string) {
	for _, end := range []string{req.From, req.To} {
		if key, ok := keyOfEnd(end); ok {
			names = append(names, key.Namespace)
		}
	}
	return names
}

// keyOfEnd returns the pod, workload or Service that an end names.
func keyOfEnd(text string) (model.Key, bool) {
	if name := model.CanonicalName(text); strings.HasSuffix(name, ".svc") || strings.HasSuffix(name, ".svc.cluster.local") {
		_, key, qualified := splitServiceName(name)
		return key, qualified
	}
	key, ok := parseKey(strings.TrimPrefix(text, servicePrefix))
	_, isNetwork := parseAddr(key.Namespace)
	return key, ok && !isNetwork
}

// standIn adds to the state an object for an end that the user may not read. Only its name is true.
func (q *Request) standIn(text string) {
	if q.state.Sight == nil {
		return
	}
	s, u := q.state, model.NewUpdate()
	if name, isNode := strings.CutPrefix(text, "node:"); isNode && !s.Sight.Nodes {
		u.Nodes[name] = &model.Node{Name: name}
	}
	if key, ok := keyOfEnd(text); ok && !s.Sight.Sees(key.Namespace) {
		// No real label has a space in its key.
		pod := &model.Pod{Key: key, Labels: model.LabelsOf(labels.Set{"stands for": text})}
		u.Pods[key] = pod
		if strings.HasPrefix(text, servicePrefix) || isHostName(text) {
			u.Services[key] = &model.Service{Key: key, Selector: pod.Labels.Set()}
			q.unreadService = u.Services[key]
		}
	}
	s.Apply(u)
}

// unknown says why one side's decision may differ from d, or is empty.
func (q *Request) unknown(packet policy.Query, dir model.Direction, policies []*model.Policy, d policy.Decision) string {
	s := q.state
	subject, peer := packet.Ends(dir)
	switch own := policy.UnreadOf(s, subject); {
	case s.Sight == nil || d.Reason == policy.OwnNode:
		return ""
	case own.Pod:
		return "you may not read the pods and policies of namespace " + subject.Pod.Namespace
	case own.Owner:
		return fmt.Sprintf("you may not read whether a pod of another namespace has %s", subject.Addr)
	case subject.Pod == nil:
		return ""
	}
	partial := fmt.Sprintf("what you may read says %s, but ", wire.Verdict(d.Allowed))
	for _, tier := range []model.Tier{model.TierAdmin, model.TierBaseline} {
		if s.Sight.Hides(subject.Pod.Namespace, tier, dir) && (tier == model.TierAdmin || d.Reason == policy.NotIsolated) {
			return fmt.Sprintf("%scluster-wide policies of the %s tier, which you may not read, may apply here", partial, tier)
		}
	}
	unread := policy.UnreadOf(s, peer)
	unread.Port = q.unreadService != nil && unread.Pod && dir == model.Egress
	var why string
	for _, p := range policies {
		for i := range p.Sides[dir].Rules {
			rule := &p.Sides[dir].Rules[i]
			doubt := policy.Doubt(s, packet, dir, rule, unread)
			switch decides := d.Rule == (policy.RuleRef{Policy: p, Index: i}); {
			case doubt != "" && (decides || d.Allowed != (rule.Action == model.Accept) || rule.Action == model.Pass):
				why = fmt.Sprintf("%s%s %s[%d] depends on %s, which you may not read", partial, p.ObjectID(), dir, i, doubt)
			case doubt == "" && why != "" && d.Rule.Policy != nil && p.Tier == model.TierNetworkPolicy && policies[0].Tier == p.Tier &&
				policy.PortsMatch(packet, rule) && policy.PeersMatch(s, packet, dir, rule):
				return "" // this rule allows it for certain
			}
		}
	}
	return why
}
