package explain

import (
	"cmp"
	"fmt"
	"slices"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// This file follows kube-proxy with its defaults: it knows the pods' range, and does not masquerade all.

// entry is a node whose kube-proxy translates a connection.
type entry struct {
	node *model.Node
	// own is set if it is the sender's node. Only there does egress policy see the backend.
	own bool
	// factor and value are the choice that leads to this entry, if there is one.
	factor, value string
}

func (q *Request) nodeNamed(name string) *model.Node {
	return cmp.Or(q.state.Node(name), &model.Node{Name: name})
}

// together lists whether two things are on one node: both answers, if a node is not known.
func together(a, b string) []bool {
	if a == "" || b == "" {
		return []bool{false, true}
	}
	return []bool{a == b}
}

func (q *Request) entries(from model.Party, target frontend) (found []entry) {
	switch node := target.node.Node; {
	case node != nil && isExternal(from):
		return []entry{{node, false, adminv1.FactorNode, node.Name}}
	case node != nil:
		if places := together(nodeName(from), node.Name); len(places) == 1 {
			return []entry{{node, places[0], adminv1.FactorNode, node.Name}}
		}
		return []entry{{node, false, adminv1.FactorSenderPlacement, placement(false)}, {node, true, adminv1.FactorSenderPlacement, placement(true)}}
	case !isExternal(from):
		return []entry{{node: q.nodeNamed(nodeName(from)), own: true}}
	}
	for node := range q.state.Nodes() {
		found = append(found, entry{node, false, adminv1.FactorNode, node.Name})
	}
	if found == nil {
		return []entry{{node: &model.Node{}}}
	}
	slices.SortFunc(found, func(a, b entry) int { return cmp.Compare(a.value, b.value) })
	return found
}

func placement(there bool) string {
	if there {
		return "on the node that translates"
	}
	return "on another node"
}

// throughProxy adds a path for each node that may translate the connection, and each backend that it may choose.
func (q *Request) throughProxy(from model.Party, target frontend) error {
	svc := target.service
	all := q.backendsOf(svc, target.port)
	if len(balanced(all, &model.Node{}, false)) == 0 {
		q.obstacle = q.noBackends(svc)
		return nil
	}
	before := len(q.paths)
	for _, e := range q.entries(from, target) {
		t := q.translation(from, target, e)
		backends := balanced(all, e.node, t.onlyLocal)
		// A load balancer passes over such a node.
		if len(backends) == 0 && (e.own || target.node.Node != nil) {
			q.obstacle = fmt.Sprintf("Service %s has a traffic policy of Local, and no backend on node %s", svc.Key, e.node.Name)
		}
		for _, b := range backends {
			if err := q.toBackend(t, b); err != nil {
				return err
			}
		}
	}
	if len(q.paths) == before && q.obstacle == "" {
		q.obstacle = fmt.Sprintf("Service %s has a traffic policy of Local, and no backend on a known node", svc.Key)
	}
	if target.external && target.node.Node == nil && isExternal(from) {
		q.assumef("a load balancer that proxies connections sends them from its own address, and not from %s", from.Addr)
	}
	return nil
}

// translation is what one kube-proxy does with one sender's connections.
type translation struct {
	frontend
	entry entry
	// from is the sender, and arrival its source address as the packet reaches the entry node.
	from, arrival model.Party
	// doubts are about arrival.
	doubts                []doubt
	onlyLocal, masquerade bool
}

func (q *Request) translation(from model.Party, target frontend, e entry) translation {
	t := translation{frontend: target, entry: e, from: from, arrival: from}
	if from.Pod != nil && !e.own {
		// Overlays masquerade what a pod sends to another node's own address. Of other primaries, some do.
		home := q.nodeNamed(from.Pod.Node)
		masqueraded := model.Party{Node: home, Addr: q.firstOfFamily(home.Addrs)}
		t.doubts = []doubt{{"the primary CNI masquerades what pods send to nodes", masqueraded, true}}
		if len(home.Tunnels) > 0 {
			t.arrival, t.doubts = masqueraded, []doubt{{"the primary CNI's masquerade is turned off", from, true}}
		}
	}
	switch svc := target.service; {
	case !target.external:
		t.onlyLocal, t.masquerade = svc.InternalLocal, from.Pod == nil
	case !svc.ExternalLocal:
		t.masquerade = true
	case t.arrival.Pod == nil:
		// Pods and the node itself are exempt from the external traffic policy.
		t.onlyLocal, t.masquerade = !e.own, e.own
	}
	return t
}

func (q *Request) toBackend(t translation, b backend) error {
	places := together(t.entry.node.Name, b.Node)
	if len(places) > 1 && (t.onlyLocal || !t.masquerade || t.arrival.Node != nil && t.entry.own) {
		// The backend's node is unknown, but one path will do: a Local policy fixes it, without a masquerade
		// it makes no difference, and for a node's own connections leaveNode adds a doubt.
		places = []bool{t.onlyLocal}
	}
	if t.onlyLocal && (b.Node == "" || t.entry.node.Name == "") {
		q.assumef("Service %s has a traffic policy of Local, so the node that translates must have a backend", t.service.Key)
	}
	for _, local := range places {
		p := q.newPath(t.from, q.replicaOf(t.from, b.party), model.NamedPort{Protocol: t.port.Protocol, Port: b.port})
		p.service = t.service
		if t.entry.factor != "" {
			p = p.choosing(t.entry.factor, t.entry.value)
		}
		p = p.choosing(adminv1.FactorBackend, nameOf(b.party))
		if len(places) > 1 {
			p = p.choosing(adminv1.FactorBackendPlacement, placement(local))
		}
		q.translate(&p, t, local)
		if err := q.add(p); err != nil {
			return err
		}
	}
	return nil
}

// translate gives each side of a path to a backend the packet that it meets.
func (q *Request) translate(p *path, t translation, local bool) {
	egress, ingress := &p.sides[model.Egress], &p.sides[model.Ingress]
	if !t.entry.own && t.node.Node != nil {
		egress.To, egress.Port = t.node, t.port.NodePort
		egress.Domains = slices.Concat(q.domains, policy.Resolved(q.state, t.from, t.node))
	}
	// kube-proxy also masquerades a backend's connection to itself.
	hairpin := t.arrival.Pod.Same(ingress.To.Pod)
	if local || !t.masquerade && (!hairpin || t.entry.own) {
		// On the node that masquerades, the kernel still knows the sender.
		ingress.From, ingress.Forwarded, p.doubts = t.arrival, !t.entry.own, t.doubts
		return
	}
	ingress.From = model.Party{Node: t.entry.node, Addr: q.firstOfFamily(t.entry.node.Addrs)}
	q.leaveNode(p, t.entry.node, !t.entry.own || t.from.Node == nil)
}

// leaveNode sets the source of a packet that a node sends or masquerades to a pod.
// It is the address of the interface that leads there, which may be a tunnel.
func (q *Request) leaveNode(p *path, node *model.Node, forwarded bool) {
	ingress := &p.sides[model.Ingress]
	ingress.Forwarded = forwarded
	pod := ingress.To.Pod
	if pod == nil || node.Name != "" && pod.Node == node.Name {
		return
	}
	if !forwarded && (pod.Node == "" || node.Name == "") {
		p.doubts = append(p.doubts, doubt{condition: "the two are on one node"})
	}
	if tunnel := q.firstOfFamily(node.Tunnels); tunnel.IsValid() {
		ingress.From = q.state.Owner(tunnel)
		return
	}
	for _, cidr := range node.PodCIDRs {
		if cidr.Addr().Is6() == q.ipv6 {
			condition := fmt.Sprintf("node %s reaches other nodes' pods through a tunnel at %s, as under flannel's VXLAN", node.Name, cidr.Addr())
			p.doubts = append(p.doubts, doubt{condition, q.state.Owner(cidr.Addr()), true})
		}
	}
}
