package explain

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// backend is a Service's endpoint, with its owner and its target port.
type backend struct {
	model.Endpoint
	party model.Party
	// port is 0 if the backend does not serve the Service's port.
	port uint16
}

// backendsOf lists a Service's backends in the request's family. Files seldom
// have EndpointSlices, and then each pod that the Service selects counts as ready.
func (q *Request) backendsOf(svc *model.Service, port model.ServicePort) (all []backend) {
	for _, slice := range svc.Slices {
		target, _ := port.In(slice)
		for _, e := range slice.Endpoints {
			if party := q.placed(q.state.Owner(e.Addr)); fits(e.Addr, q.ipv6) {
				e.Node = cmp.Or(e.Node, nodeName(party))
				all = append(all, backend{e, party, target})
			}
		}
	}
	// Slices that were exported without their pods say nothing of labels.
	podless := !q.state.AllServices && slices.ContainsFunc(all, func(b backend) bool { return isExternal(b.party) })
	if len(svc.Selector) > 0 && (svc.Slices == nil || podless) {
		all = nil
		for _, pod := range preferRunning(q.state.Selected(svc)) {
			target, _ := port.On(pod)
			for _, party := range q.inFamily(q.partiesOf([]*model.Pod{pod})) {
				all = append(all, backend{model.Endpoint{Addr: party.Addr, Node: nodeName(party), Hostname: pod.Name, Ready: true}, party, target})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b backend) int { return cmp.Or(a.Addr.Compare(b.Addr), cmp.Compare(b.port, a.port)) })
	// An endpoint is in two slices while it moves.
	return slices.CompactFunc(all, func(a, b backend) bool { return a.Addr.IsValid() && a.Addr == b.Addr && a.port == b.port })
}

func filter(all []backend, keep func(backend) bool) []backend {
	return slices.DeleteFunc(slices.Clone(all), func(b backend) bool { return !keep(b) })
}

func isReady(b backend) bool { return b.Ready }

// published returns the backends whose addresses DNS gives for a headless Service, or for one host of any.
func published(all []backend, host string) []backend {
	return filter(filter(all, isReady), func(b backend) bool { return host == "" || isHost(b.Endpoint, host) })
}

func isHost(e model.Endpoint, host string) bool {
	return host == e.Hostname || host == strings.NewReplacer(".", "-", ":", "-").Replace(e.Addr.String())
}

// balanced returns the backends among which a node's kube-proxy chooses. With
// onlyLocal, a backend counts as being on the node unless it is known not to be.
func balanced(all []backend, node *model.Node, onlyLocal bool) []backend {
	all = filter(all, func(b backend) bool {
		return b.port != 0 && (!onlyLocal || b.Node == node.Name || b.Node == "" || node.Name == "")
	})
	ready := filter(all, isReady)
	if len(ready) == 0 {
		return filter(all, func(b backend) bool { return b.Draining })
	}
	if onlyLocal {
		return ready
	}
	if near := hinted(ready, node.Name, func(b backend) []string { return b.ForNodes }); near != nil {
		return near
	}
	if near := hinted(ready, node.Labels.Get(corev1.LabelTopologyZone), func(b backend) []string { return b.ForZones }); near != nil {
		return near
	}
	return ready
}

// hinted returns the backends that are meant for a node or a zone. Hints count only if every backend has some.
func hinted(ready []backend, place string, hints func(backend) []string) []backend {
	near := filter(ready, func(b backend) bool { return slices.Contains(hints(b), place) })
	if len(near) == 0 || slices.ContainsFunc(ready, func(b backend) bool { return len(hints(b)) == 0 }) {
		return nil
	}
	return near
}
