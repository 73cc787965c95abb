package explain

import (
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// frontend is a port that a node translates, and how a sender reaches it.
type frontend struct {
	service *model.Service
	port    model.ServicePort
	// external is set unless it is a cluster IP's.
	external bool
	// node is set for a NodePort, which only that node translates.
	node model.Party
}

// frontends holds all that have the request's port.
type frontends struct {
	byAddr   map[netip.Addr]frontend
	nodePort *frontend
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
	return frontend{}, false
}
