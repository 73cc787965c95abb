package model

import (
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// BackendRules returns rules, without a service peer, that together match what a rule's service peers do.
// rulesOf is ServiceRules, or a cache of it.
func (s *State) BackendRules(r *Rule, rulesOf func(Key) []Rule) (rules []Rule) {
	for _, peer := range r.Peers {
		if peer.Service == nil || s.ServiceProblem(r, *peer.Service) != "" || !r.AnyPort && len(r.Ports) == 0 {
			continue
		}
		for _, backends := range rulesOf(*peer.Service) {
			backends.Derived, backends.Within = true, r.Ports
			if backends.AnyPort {
				backends.AnyPort, backends.Ports, backends.Within = false, r.Ports, nil
			}
			rules = append(rules, backends)
		}
	}
	return rules
}

// ServiceRules returns a Service's backends on their target ports.
// A selector stays a selector, so that a new backend matches as soon as it has an address.
func (s *State) ServiceRules(key Key) (rules []Rule) {
	svc := s.Service(key)
	if svc == nil || svc.ExternalName != "" {
		return nil
	}
	add := func(peers []Peer, target func(ServicePort) (Port, bool)) {
		rule := Rule{Action: Accept, Peers: peers, AnyPort: len(svc.Ports) == 0}
		for _, p := range svc.Ports {
			if port, ok := target(p); ok {
				rule.Ports = append(rule.Ports, port)
			}
		}
		// Replicas on the host's network have the same ports, and so share a rule.
		if last := len(rules) - 1; last > 0 && slices.Equal(rules[last].Ports, rule.Ports) {
			rules[last].Peers = append(rules[last].Peers, peers...)
		} else if peers != nil {
			rules = append(rules, rule)
		}
	}
	numbered := func(p ServicePort, n uint16) Port { return Port{Protocol: p.Protocol, First: n, Last: n} }
	if len(svc.Selector) == 0 {
		for _, slice := range svc.Slices {
			var peers []Peer
			for _, e := range slice.Endpoints {
				peers = append(peers, peerAt(e.Addr))
			}
			add(peers, func(p ServicePort) (Port, bool) { n, ok := p.In(slice); return numbered(p, n), ok })
		}
		return rules
	}
	pods := &PodSelector{Namespace: svc.Namespace, Namespaces: labels.Everything(), Pods: labels.SelectorFromValidatedSet(svc.Selector)}
	add([]Peer{{Pods: pods}}, func(p ServicePort) (Port, bool) {
		return Port{Protocol: p.Protocol, First: p.TargetPort, Last: p.TargetPort, Name: p.TargetName}, true
	})
	for _, pod := range s.PodsWhere(svc.Namespace, func(pod *Pod) bool { return pod.HostNetwork && pods.Pods.Matches(pod.Labels) }) {
		var peers []Peer
		for _, claim := range pod.Claims {
			peers = append(peers, peerAt(claim.Addr))
		}
		add(peers, func(p ServicePort) (Port, bool) { n, ok := p.On(pod); return numbered(p, n), ok })
	}
	return rules
}

func peerAt(addr netip.Addr) Peer {
	return Peer{Block: &Block{Net: netip.PrefixFrom(addr, addr.BitLen())}}
}

// ServiceProblem says why a rule's service peer allows nothing, or is empty.
func (s *State) ServiceProblem(rule *Rule, key Key) string {
	switch svc := s.Service(key); {
	case svc == nil:
		return "there is no Service " + key.String()
	case svc.ExternalName != "":
		return "the Service " + key.String() + " is of type ExternalName, so its target belongs in domainNames"
	case len(svc.Ports) == 0 && rule.AnyPort:
		return "neither the Service " + key.String() + " nor the rule has a port"
	}
	return ""
}

// noteBackends marks the policies that name a Service whose rules an update will change.
func (s *State) noteBackends(u Update) {
	if s.services.Len()+len(u.Services) == 0 {
		return
	}
	onHosts := map[string]bool{} // by namespace
	for key, pod := range u.Pods {
		if old := s.Pod(key); pod != nil && pod.HostNetwork || old != nil && old.HostNetwork {
			onHosts[key.Namespace] = true
		}
	}
	if len(onHosts)+len(u.Services) == 0 {
		return
	}
	changed := func(key Key) bool {
		_, changed := u.Services[key]
		return changed || onHosts[key.Namespace]
	}
	for id, p := range s.policies.All() {
		if _, marked := s.changes.Policies[id]; id.Kind == KindLatchPolicy && !marked && slices.ContainsFunc(p.Services(), changed) {
			s.changes.Policies[id] = p
		}
	}
}
