package analyze

import (
	"fmt"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// notesOn returns the caveats that apply to any answer about c.
func notesOn(c *cluster, ends []*End, opts Options) []string {
	notes := []string{}
	audited, narrow := 0, false
	for p := range c.Policies() {
		if c.Audited(p) && (p.Namespace == "" || opts.covers(p.Namespace)) {
			audited++
		}
	}
	if audited > 0 && opts.AfterAudit {
		notes = append(notes, fmt.Sprintf("policies in audit mode (%d) count as enforced", audited))
	} else if audited > 0 {
		notes = append(notes, fmt.Sprintf("policies in audit mode (%d) are left out; --after-audit counts them as enforced", audited))
	}
	if !slices.ContainsFunc(ends, func(e *End) bool { return e.Kind == KindWorkload }) {
		notes = append(notes, "there are no pods or workloads to evaluate")
	}
	for net := range termsOf(c).nets {
		narrow = narrow || net.Bits() > 0
	}
	if narrow && slices.ContainsFunc(ends, func(e *End) bool { return e.Kind == KindWorkload && !e.members[0].addr.IsValid() }) {
		notes = append(notes, "some workloads have no address, so only a network of all addresses, without exceptions, is taken to match them")
	}
	return append(notes, slices.Concat(sightNotes(c.Sight), hostNetworkNotes(c.State), emptyServiceNotes(c, ends, opts), masqueradeNotes(c.State, opts))...)
}

func hostNetworkNotes(s *model.State) []string {
	var names []string
	for _, pod := range hostNetworkPods(s) {
		names = append(names, withoutKind(workloadKey(pod)).String())
	}
	if len(slices.Collect(s.Nodes())) > 0 {
		return nil
	}
	return noteOn("there are no Node objects, so nodes stands for the workloads on the host's network, without labels: ", names)
}

func emptyServiceNotes(c *cluster, ends []*End, opts Options) []string {
	var names []string
	for _, end := range ends {
		if backends, exists := end.backends[c]; exists && len(backends) == 0 && opts.covers(end.Namespace) {
			names = append(names, end.Name)
		}
	}
	return noteOn("no backend is known for ", names)
}

func masqueradeNotes(s *model.State, opts Options) []string {
	var names []string
	for svc := range s.Services() {
		exposed := len(svc.ExternalIPs) > 0 || slices.ContainsFunc(svc.Ports, func(p model.ServicePort) bool { return p.NodePort != 0 })
		if exposed && !svc.ExternalLocal && opts.covers(svc.Namespace) {
			names = append(names, servicePrefix+svc.String())
		}
	}
	return noteOn("clients of a node port or load balancer can arrive under a node's address, and then count as nodes, at ", names)
}

// noteOn returns a note that ends in some of the names, if there are any.
func noteOn(text string, names []string) []string {
	if len(names) == 0 {
		return nil
	}
	slices.Sort(names)
	return []string{text + some(slices.Compact(names))}
}
