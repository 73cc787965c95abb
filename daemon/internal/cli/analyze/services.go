package analyze

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
)

const servicePrefix = "service:"

// backend is a member that a Service sends connections to.
type backend struct {
	*member
	// ports is empty if the backend gets whatever port the client dials.
	ports []portMapping
}

// portMapping holds two points: the port that a client dials, and the one that policy sees.
type portMapping struct{ dialled, target int }

func onePort(point int) Ports { return Ports{{point, point + 1}} }

// targets translates ports that are dialled. A nil backend translates nothing.
func (b *backend) targets(dialled Ports) Ports {
	return b.translate(dialled, func(m portMapping) (from, to int) { return m.dialled, m.target })
}

// dialled returns the Service's ports that lead to one of targets.
func (b *backend) dialled(targets Ports) Ports {
	return b.translate(targets, func(m portMapping) (from, to int) { return m.target, m.dialled })
}

func (b *backend) translate(ports Ports, direction func(portMapping) (from, to int)) (translated Ports) {
	if b == nil || len(b.ports) == 0 {
		return ports
	}
	for _, m := range b.ports {
		if from, to := direction(m); ports.has(from) {
			translated = translated.union(onePort(to))
		}
	}
	return translated
}

func (b *backend) String() string {
	return fmt.Sprintf("%s on %s", b.member, b.targets(allPorts))
}

func (b *backend) equal(other *backend) bool {
	return b.member == other.member && slices.Equal(b.ports, other.ports)
}

// services returns an end for each Service of any cluster. The other ends must have been made.
func (t *terms) services() []*End {
	byKey := map[model.Key]*End{}
	for _, c := range t.clusters {
		for svc := range c.Services() {
			if byKey[svc.Key] == nil {
				byKey[svc.Key] = &End{Name: servicePrefix + svc.String(), Kind: KindService, Namespace: svc.Namespace, service: svc.Key, backends: map[*cluster][]*backend{}}
			}
			byKey[svc.Key].backends[c] = t.backends(c, svc)
		}
	}
	var ends []*End
	for _, key := range slices.SortedFunc(maps.Keys(byKey), model.Key.Compare) {
		ends = append(ends, byKey[key])
	}
	return ends
}

// serviceNamed returns the Service whose name in the cluster's DNS is domain, or nil.
func serviceNamed(s *model.State, domain string) *model.Service {
	if parts := strings.Split(domain, "."); len(parts) > 2 && parts[2] == "svc" {
		return s.Service(model.Key{Namespace: parts[1], Name: parts[0]})
	}
	return nil
}

func (t *terms) backends(c *cluster, svc *model.Service) []*backend {
	var backends []*backend
	if svc.ExternalName != "" {
		domain := model.CanonicalName(svc.ExternalName)
		if alias := serviceNamed(c.State, domain); alias != nil && alias.ExternalName == "" {
			return t.backends(c, alias)
		}
		for _, m := range t.domainMembers(domain) {
			backends = append(backends, &backend{member: m})
		}
		return backends
	}
	add := func(members []*member, target func(model.ServicePort) (uint16, bool)) {
		ports := mappingOf(svc, target)
		for _, m := range members {
			b := &backend{m, ports}
			served := len(ports) > 0 || svc.Headless && len(svc.Ports) == 0
			if served && hasFamily(svc, m.addr) && !slices.ContainsFunc(backends, b.equal) {
				backends = append(backends, b)
			}
		}
	}
	for _, pod := range c.backendsOf(svc) {
		members := t.membersOf[pod.Key]
		if pod.HostNetwork {
			members = t.membersAt(c.Parties(pod)...)
		}
		add(members, func(p model.ServicePort) (uint16, bool) { return p.On(pod) })
	}
	for _, slice := range svc.Slices {
		for _, endpoint := range slice.Endpoints {
			if len(svc.Selector) == 0 {
				add(t.membersAt(c.Owner(endpoint.Addr)), func(p model.ServicePort) (uint16, bool) { return p.In(slice) })
			}
		}
	}
	return backends
}

func mappingOf(svc *model.Service, targetOf func(model.ServicePort) (uint16, bool)) (ports []portMapping) {
	for _, port := range svc.Ports {
		target, served := targetOf(port)
		if svc.Headless {
			port.Port = target
		}
		if served {
			ports = append(ports, portMapping{pointOf(port.Protocol, port.Port), pointOf(port.Protocol, target)})
		}
	}
	return ports
}

// hasFamily reports whether a Service may use an address. Without cluster IPs its families are unknown.
func hasFamily(svc *model.Service, addr netip.Addr) bool {
	return len(svc.ClusterIPs) == 0 || !addr.IsValid() || slices.ContainsFunc(svc.ClusterIPs, func(own netip.Addr) bool { return own.Is6() == addr.Is6() })
}

func (t *terms) membersAt(parties ...model.Party) (members []*member) {
	for _, p := range parties {
		switch {
		case p.Pod != nil:
			for _, m := range t.membersOf[p.Pod.Key] {
				if m.addr.Is6() == p.Addr.Is6() {
					members = append(members, m)
				}
			}
		case p.Node != nil && slices.ContainsFunc(t.states, func(s *model.State) bool { return s.Node(p.Node.Name) != nil }):
			members = append(members, t.intern(member{onNode: true, node: p.Node.Name, addr: p.Addr}))
		default:
			members = append(members, t.intern(member{onNode: p.Node != nil, addr: p.Addr}))
		}
	}
	return members
}
