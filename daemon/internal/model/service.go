package model

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// Service says which packets a connection becomes, since policy applies to the
// backend that kube-proxy has chosen. A daemon in a cluster has only those that policies name.
type Service struct {
	Key
	// Selector is empty if only the EndpointSlices name the backends.
	Selector labels.Set
	// Headless means that DNS gives clients the backends' own addresses.
	Headless     bool
	ExternalName string
	// ExternalIPs include those of load balancers. Files seldom give either list.
	ClusterIPs, ExternalIPs []netip.Addr
	Ports                   []ServicePort
	// InternalLocal and ExternalLocal are set for a traffic policy of Local.
	InternalLocal, ExternalLocal bool
	Slices                       []*EndpointSlice
}

// ServicePort is a port of a Service. It has either a TargetPort or a TargetName.
type ServicePort struct {
	Name                       string
	Protocol                   Protocol
	Port, NodePort, TargetPort uint16
	TargetName                 string
}

// EndpointSlice lists backends of one Service that have the same ports.
type EndpointSlice struct {
	Service Key
	// Ports have the names of the Service's ports, and the backends' numbers.
	Ports     []NamedPort
	Endpoints []Endpoint
}

// Endpoint is one address in an EndpointSlice.
type Endpoint struct {
	Addr           netip.Addr
	Node, Hostname string
	// Draining is set for one that is terminating but still serves.
	Ready, Draining bool
	// ForNodes and ForZones are its topology hints.
	ForNodes, ForZones []string
}

// Backend is where a Service can send a connection. A template has no address.
type Backend struct {
	Party
	Port uint16
}

// On returns the target port on one pod, which may lack the port's name.
func (p ServicePort) On(pod *Pod) (port uint16, ok bool) {
	if p.TargetName == "" {
		return p.TargetPort, true
	}
	return portNamed(pod.Ports, p.TargetName, p.Protocol)
}

// In returns the target port of a slice's endpoints, if they serve the port.
func (p ServicePort) In(slice *EndpointSlice) (port uint16, ok bool) {
	return portNamed(slice.Ports, p.Name, p.Protocol)
}

func portNamed(ports []NamedPort, name string, protocol Protocol) (port uint16, ok bool) {
	for _, p := range ports {
		if p.Name == name && p.Protocol == protocol {
			return p.Port, true
		}
	}
	return 0, false
}

// Over returns svc as it would be if applied over old, which may be nil: it
// keeps what the cluster has assigned.
func (svc *Service) Over(old *Service) *Service {
	if old == nil {
		return svc
	}
	next := *svc
	if next.ClusterIPs == nil && !next.Headless && next.ExternalName == "" {
		next.ClusterIPs = old.ClusterIPs
	}
	if next.Slices == nil && len(next.Selector) == 0 {
		next.Slices = old.Slices
	}
	next.Ports = slices.Clone(svc.Ports)
	for i, p := range next.Ports {
		if k := slices.IndexFunc(old.Ports, func(o ServicePort) bool { return o.Name == p.Name }); k >= 0 {
			next.Ports[i].NodePort = cmp.Or(p.NodePort, old.Ports[k].NodePort)
		}
	}
	return &next
}

// HasAddr reports whether addr is one of the Service's cluster or external IPs.
func (svc *Service) HasAddr(addr netip.Addr) bool {
	return slices.Contains(svc.ClusterIPs, addr) || slices.Contains(svc.ExternalIPs, addr)
}

// JoinServices returns copies of services that have their slices. Of two with one name, the first counts.
func JoinServices(services []*Service, all []*EndpointSlice) map[Key]*Service {
	joined := make(map[Key]*Service, len(services))
	for _, svc := range slices.Backward(services) {
		joined[svc.Key] = new(*svc)
	}
	for _, slice := range all {
		if svc := joined[slice.Service]; svc != nil {
			svc.Slices = append(svc.Slices, slice)
		}
	}
	return joined
}

// Service returns the Service under key, or nil.
func (s *State) Service(key Key) *Service { return s.services.Get(key) }

// Services yields the Services in no order.
func (s *State) Services() iter.Seq[*Service] { return s.services.Values() }

// ServiceAt returns a Service that has a cluster or external IP, or nil.
func (s *State) ServiceAt(addr netip.Addr) *Service {
	var found *Service
	for svc := range s.Services() {
		if svc.HasAddr(addr) && (found == nil || svc.String() < found.String()) {
			found = svc
		}
	}
	return found
}

// PodsIn returns a namespace's pods in order of name.
func (s *State) PodsIn(namespace string) []*Pod {
	return s.PodsWhere(namespace, func(*Pod) bool { return true })
}

// Selected returns the pods that a Service selects, ready or not, in order of name.
func (s *State) Selected(svc *Service) []*Pod {
	if len(svc.Selector) == 0 || svc.ExternalName != "" {
		return nil
	}
	selector := labels.SelectorFromValidatedSet(svc.Selector)
	return s.PodsWhere(svc.Namespace, func(pod *Pod) bool { return !pod.Finished && selector.Matches(pod.Labels) })
}

// PodsWhere is PodsIn for the pods that keep accepts.
func (s *State) PodsWhere(namespace string, keep func(*Pod) bool) (pods []*Pod) {
	for pod := range s.Members(namespace).pods.Values() {
		if keep(pod) {
			pods = append(pods, pod)
		}
	}
	slices.SortFunc(pods, func(a, b *Pod) int { return cmp.Compare(a.Name, b.Name) })
	return pods
}

// Backends returns each address that a Service's port is meant to reach, ready or not.
func (s *State) Backends(svc *Service, port ServicePort) (backends []Backend) {
	for _, pod := range s.Selected(svc) {
		if target, ok := port.On(pod); ok {
			for _, party := range s.Parties(pod) {
				backends = append(backends, Backend{party, target})
			}
		}
	}
	for _, slice := range svc.Slices {
		if target, ok := port.In(slice); ok && len(svc.Selector) == 0 {
			for _, e := range slice.Endpoints {
				backends = append(backends, Backend{s.Owner(e.Addr), target})
			}
		}
	}
	return backends
}

// Parties returns a pod at each of its addresses, or once if it has none.
// A pod on the host's network is its node, of which the name may be all that is known.
func (s *State) Parties(pod *Pod) []Party {
	party, addrs := Party{Pod: pod}, s.AddrsOf(pod)
	if pod.HostNetwork {
		party, addrs = Party{Node: cmp.Or(s.Node(pod.Node), &Node{Name: pod.Node})}, nil
		for _, claim := range pod.Claims {
			addrs = append(addrs, claim.Addr)
		}
		if addrs == nil {
			addrs = party.Node.Addrs
		}
	}
	if len(addrs) == 0 {
		return []Party{party}
	}
	parties := make([]Party, len(addrs))
	for i, addr := range addrs {
		party.Addr = addr
		parties[i] = party
	}
	return parties
}
