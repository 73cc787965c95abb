package cli

import (
	"cmp"
	"fmt"
	"strings"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// partyName is the shortest name of one end of a connection.
func partyName(p *adminv1.Party) string {
	switch p.GetKind() {
	case adminv1.KindPod:
		// A pod can be gone before its last records are named.
		return cmp.Or(p.Namespace, "?") + "/" + cmp.Or(p.Pod, "?")
	case adminv1.KindNode:
		return "node:" + cmp.Or(p.Node, "?")
	default:
		return p.GetAddress()
	}
}

func policyName(p *adminv1.PolicyRef) string {
	name := p.GetName()
	if p.GetNamespace() != "" {
		name = p.Namespace + "/" + name
	}
	return name
}

// policyNames gives a kind once for the policies of that kind that follow one another.
func policyNames(policies []*adminv1.PolicyRef) string {
	var names []string
	for i, p := range policies {
		names = append(names, pick(i > 0 && policies[i-1].Kind == p.Kind, "", p.Kind+" ")+policyName(p))
	}
	return strings.Join(names, ", ")
}

// ruleName points at a rule by the path that it has in its policy's YAML.
func ruleName(direction string, r *adminv1.RuleRef) string {
	p := r.GetPolicy()
	text := fmt.Sprintf("%s %s %s[%d]", p.GetKind(), policyName(p), direction, r.GetIndex())
	if r.GetName() != "" {
		text += fmt.Sprintf(" %q", r.Name)
	}
	if p.GetNamespace() == "" {
		text += fmt.Sprintf(" (%s tier)", p.GetTier())
	}
	return text
}

// because gives the reason for a decision as a phrase.
func because(direction string, d *adminv1.Decision) string {
	switch d.GetReason() {
	case adminv1.ReasonRule:
		return "by " + ruleName(direction, d.Rule)
	case adminv1.ReasonIsolated:
		if len(d.Isolating) == 0 {
			return "isolated, and no rule matches"
		}
		return fmt.Sprintf("isolated by %s, and no rule matches", policyNames(d.Isolating))
	case adminv1.ReasonNotIsolated:
		return "no policy isolates it"
	case adminv1.ReasonNotAPod:
		return "not a pod, so no policy applies"
	case adminv1.ReasonOwnNode:
		return "a pod always admits its own node"
	case adminv1.ReasonSelf:
		return "NetworkPolicy does not isolate a pod from itself"
	case adminv1.ReasonSpoofed:
		return "the source address is not the pod's own"
	case adminv1.ReasonMalformed:
		return "the packet is malformed"
	case adminv1.ReasonOrphanFragment:
		return "a later fragment came before its first"
	case adminv1.ReasonUnknown:
		return "by rules that have since changed"
	default:
		return d.GetReason()
	}
}

// pick returns one of two words.
func pick(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}

// listed joins words for a table's cell, which is never left empty.
func listed(words []string) string { return cmp.Or(strings.Join(words, ","), "-") }
