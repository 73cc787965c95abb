package explain

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// frontend is a port that a node translates, and how a sender reaches it.
type frontend struct {
	// service has no name for a hostPort.
	service *model.Service
	port    model.ServicePort
	// external is set unless it is a cluster IP's.
	external bool
	// node is set for a NodePort or a hostPort, which only that node translates.
	node model.Party
}

// frontends holds all that have the request's port.
type frontends struct {
	byAddr   map[netip.Addr]frontend
	nodePort *frontend
	// unplaced is a pod that has it as a hostPort, and names no node.
	unplaced *model.Pod
}

func (q *Request) findFrontends() *frontends {
	f := &frontends{byAddr: map[netip.Addr]frontend{}}
	for svc := range q.state.Services() {
		for _, port := range svc.Ports {
			for _, addr := range slices.Concat(svc.ExternalIPs, svc.ClusterIPs) {
				if q.asksFor(port.Name, port.Protocol, port.Port) {
					f.byAddr[addr] = frontend{service: svc, port: port, external: !slices.Contains(svc.ClusterIPs, addr)}
				}
			}
			if q.asksFor("", port.Protocol, port.NodePort) {
				f.nodePort = &frontend{service: svc, port: port, external: true}
			}
		}
	}
	for pod := range q.state.Pods() {
		has := slices.ContainsFunc(pod.Extras().HostPorts, func(p model.HostPort) bool { return q.asksFor("", p.Protocol, p.Port) })
		if has && pod.Node == "" && (f.unplaced == nil || pod.String() < f.unplaced.String()) {
			f.unplaced = pod
		}
	}
	return f
}

// frontendAt reports whether the request's port is translated at a receiver's address.
func (q *Request) frontendAt(to model.Party) (frontend, bool) {
	if to.Pod != nil {
		return frontend{}, false
	}
	if q.frontends == nil {
		q.frontends = q.findFrontends()
	}
	if found, ok := q.frontends.byAddr[to.Addr]; ok || to.Node == nil {
		return found, ok
	}
	if found := q.frontends.nodePort; found != nil {
		return frontend{found.service, found.port, true, to}, true
	}
	return q.hostPortAt(to)
}

// hostPortAt treats a hostPort as the NodePort of a Service that has one local backend, and keeps its clients' addresses.
func (q *Request) hostPortAt(node model.Party) (frontend, bool) {
	protocol, port := q.port.Protocol, q.port.First
	forwards := q.state.HostPorts(node.Node.Name)
	forward := cmp.Or(forwards[model.NodeSocket{Addr: node.Addr, Protocol: protocol, Port: port}], forwards[model.NodeSocket{Protocol: protocol, Port: port}])
	var addr netip.Addr
	if forward.Pod != nil {
		addr = q.firstOfFamily(q.state.AddrsOf(forward.Pod))
	}
	if !addr.IsValid() {
		if pod := cmp.Or(forward.Pod, q.frontends.unplaced); pod != nil {
			q.assumef("%s has this hostPort, and is taken not to be running on %s", pod.Key, nameOf(node))
		}
		return frontend{}, false
	}
	q.notef("port %d of %s is a hostPort of %s", port, nameOf(node), forward.Pod.Key)
	slice := &model.EndpointSlice{
		Ports:     []model.NamedPort{{Protocol: protocol, Port: forward.Port}},
		Endpoints: []model.Endpoint{{Addr: addr, Node: node.Node.Name, Ready: true}},
	}
	svc := &model.Service{ExternalLocal: true, Slices: []*model.EndpointSlice{slice}}
	return frontend{svc, model.ServicePort{Protocol: protocol, NodePort: port}, true, node}, true
}
