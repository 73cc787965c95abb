package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// path is one way that a connection can go.
type path struct {
	// sides has the packet that each side's policy meets, by model.Direction. Translation makes the two differ.
	sides   [2]policy.Query
	choices []*adminv1.Choice
	// doubts are the other sources that the receiver may see, for reasons that the cluster's objects do not show.
	doubts []doubt
	// service is set if the receiver is a Service's backend.
	service *model.Service
}

type doubt struct {
	// condition completes "whether".
	condition string
	source    model.Party
	forwarded bool
}

func (p path) from() model.Party { return p.sides[model.Egress].From }

func (p path) to() model.Party { return p.sides[model.Ingress].To }

func (p path) leavesAsItArrives() bool {
	a, b := p.sides[model.Egress], p.sides[model.Ingress]
	return a.From == b.From && a.To == b.To && a.Port == b.Port && a.Forwarded == b.Forwarded
}

func (p path) choosing(factor, value string) path {
	p.choices = append(slices.Clip(p.choices), &adminv1.Choice{Factor: factor, Value: value})
	return p
}

// maxPaths bounds the work for one request, and the size of its answer.
const maxPaths = 20000

func (q *Request) add(p path) error {
	if len(q.paths) == maxPaths {
		return fmt.Errorf("there are more than %d ways from %s to %s: ask about one pod, or one node's address", maxPaths, q.from, q.to.text)
	}
	q.paths = append(q.paths, p)
	return nil
}

func (q *Request) findPaths(senders []model.Party) error {
	receivers := q.inFamily(q.to.parties)
	q.Senders, receivers = q.distinct(senders, q.placementMatters()), q.distinct(receivers, senders[0].Node != nil)
	for _, from := range q.Senders {
		var err error
		switch {
		case q.to.service != nil:
			err = q.toService(from, q.to.service)
		case q.to.parties == nil:
			err = q.toDomain(from)
		default:
			err = q.toParties(from, receivers)
		}
		if err != nil {
			return err
		}
	}
	q.checkLookup()
	return nil
}

// placementMatters reports whether the sender's node can change the paths.
func (q *Request) placementMatters() bool {
	svc := q.to.service
	if len(q.to.parties) > 0 {
		target, _ := q.frontendAt(q.to.parties[0])
		if target.external {
			return true
		}
		svc = target.service
	}
	hinted := func(slice *model.EndpointSlice) bool {
		return slices.ContainsFunc(slice.Endpoints, func(e model.Endpoint) bool { return e.ForNodes != nil || e.ForZones != nil })
	}
	return svc != nil && (svc.InternalLocal || slices.ContainsFunc(svc.Slices, hinted))
}

func (q *Request) toParties(from model.Party, receivers []model.Party) error {
	for _, to := range receivers {
		if len(receivers) > 1 && to.Pod.Same(from.Pod) {
			continue
		}
		if err := q.toParty(from, q.replicaOf(from, to), adminv1.FactorReceiver, nameOf(to)); err != nil {
			return err
		}
	}
	return nil
}

// toParty adds the paths to an address, which kube-proxy may translate.
func (q *Request) toParty(from, to model.Party, factor, value string) error {
	if target, ok := q.frontendAt(to); ok {
		return q.throughProxy(from, target)
	}
	if svc := q.state.ServiceAt(to.Addr); svc != nil && slices.Contains(svc.ClusterIPs, to.Addr) {
		q.obstacle = q.noSuchPort(svc).Error()
		return nil
	}
	if key, ok := q.usualService(to); ok {
		svc := q.state.Service(key)
		if svc != nil {
			q.assumef("%s is taken to be the cluster IP of Service %s, as it usually is", to.Addr, key)
			return q.toService(from, svc)
		}
		if q.egressDependsOnPacket(from) {
			return fmt.Errorf("to: %s is usually a cluster IP, so policy sees a backend in its place, but %w", to.Addr, q.serviceNotFound(key))
		}
	}
	port, err := q.portOn(to)
	if err != nil {
		return err
	}
	// An address that was only assumed for a name is no Service's.
	if !q.state.AllServices && factor != adminv1.FactorAssumedAddress && (isExternal(to) || to.Node != nil && isNodePort(port.Port)) {
		q.maybeService = true
	}
	return q.add(q.direct(from, to, port).choosing(factor, value))
}

func (q *Request) noSuchPort(svc *model.Service) error {
	var ports []string
	for _, p := range svc.Ports {
		ports = append(ports, strings.TrimSpace(fmt.Sprintf("%d/%s %s", p.Port, p.Protocol, p.Name)))
	}
	asked := "protocol " + q.port.Protocol.String()
	if q.port.Name != "" || q.port.First != 0 {
		asked = "port " + policy.PortText(q.port)
	}
	return fmt.Errorf("%s is not among those of Service %s (%s)", asked, svc.Key, cmp.Or(strings.Join(ports, ", "), "none"))
}

func (q *Request) toService(from model.Party, svc *model.Service) error {
	i := slices.IndexFunc(svc.Ports, func(p model.ServicePort) bool { return q.asksFor(p.Name, p.Protocol, p.Port) })
	untranslated := svc.Headless || q.to.host != ""
	switch {
	case i < 0 && (!untranslated || q.port.Name != ""):
		return q.noSuchPort(svc)
	case !untranslated:
		return q.throughProxy(from, frontend{service: svc, port: svc.Ports[i], external: q.entersFromOutside(from, svc, svc.Ports[i])})
	case i < 0:
		return q.toHeadless(from, svc, model.ServicePort{})
	}
	return q.toHeadless(from, svc, svc.Ports[i])
}

// entersFromOutside reports whether a sender reaches a Service at a NodePort, load balancer or external IP.
func (q *Request) entersFromOutside(from model.Party, svc *model.Service, port model.ServicePort) bool {
	// An address or a DNS name says which frontend is meant.
	if !isExternal(from) || q.to.parties != nil || q.to.names != nil {
		return false
	}
	if port.NodePort != 0 || len(svc.ExternalIPs) > 0 || svc.ExternalLocal {
		return true
	}
	q.assumef("no NodePort or external address of Service %s is known, so %s is taken to have a route to it", svc.Key, from.Addr)
	// Manifests leave both, and the cluster IP, for the cluster to assign.
	return len(svc.ClusterIPs) == 0
}

// toHeadless adds a path to each address that DNS gives. Only a client that
// asks for a port by name, in an SRV record, learns the target port.
func (q *Request) toHeadless(from model.Party, svc *model.Service, port model.ServicePort) error {
	backends := published(q.backendsOf(svc, port), q.to.host)
	if q.port.Name != "" {
		backends = filter(backends, func(b backend) bool { return b.port != 0 })
	}
	if len(backends) == 0 && q.to.host != "" {
		return fmt.Errorf("to: ready pod %q of Service %s %w", q.to.host, svc.Key, ErrNotFound)
	} else if len(backends) == 0 {
		q.obstacle = q.noBackends(svc)
	}
	for _, b := range backends {
		dialed := model.NamedPort{Protocol: q.port.Protocol, Port: q.port.First}
		if q.port.Name != "" {
			dialed = model.NamedPort{Protocol: port.Protocol, Port: b.port}
		} else if port.Port != 0 && b.port != 0 && b.port != dialed.Port {
			q.notef("this name leads straight to a pod, so nothing translates port %d to the target port, %d", dialed.Port, b.port)
		}
		p := q.direct(from, q.replicaOf(from, b.party), dialed)
		p.service = svc
		if err := q.add(p.choosing(adminv1.FactorBackend, nameOf(b.party))); err != nil {
			return err
		}
	}
	return nil
}

func (q *Request) noBackends(svc *model.Service) string {
	selected, cause := len(q.state.Selected(svc)), ""
	switch {
	case len(svc.Selector) == 0:
		cause = "it has no selector, and no EndpointSlice has a ready address for this port"
	case selected == 0:
		cause = fmt.Sprintf("no known pod matches %s", svc.Selector)
	default:
		cause = "no pod that it selects is ready and has the target port"
	}
	return fmt.Sprintf("Service %s has no backends: %s", svc.Key, cause)
}

// direct returns the path of a packet whose destination nothing translates.
func (q *Request) direct(from, to model.Party, port model.NamedPort) path {
	p := q.newPath(from, to, port)
	p.sides[model.Egress].Domains = slices.Concat(q.domains, q.to.names, p.sides[model.Egress].Domains)
	// A node's other addresses are used only by a sender that insists on them.
	if from.Node != nil && (!from.Addr.IsValid() || slices.Contains(from.Node.Addrs, from.Addr)) {
		q.leaveNode(&p, from.Node, false)
	}
	return p
}

func (q *Request) newPath(from, to model.Party, port model.NamedPort) path {
	packet := policy.Query{From: from, To: to, Protocol: port.Protocol, Port: port.Port}
	p := path{sides: [2]policy.Query{packet, packet}}
	p.sides[model.Egress].Domains = policy.Resolved(q.state, from, to)
	return p.choosing(adminv1.FactorSender, nameOf(from))
}

// nameOf names a party as a request would.
func nameOf(p model.Party) string {
	switch {
	case p.Pod != nil:
		return p.Pod.String()
	case p.Node != nil:
		return "node:" + cmp.Or(p.Node.Name, "?")
	}
	return p.Addr.String()
}
