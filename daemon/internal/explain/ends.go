package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// find returns each pod or node that text names, at each of its addresses.
func (q *Request) find(text string) ([]model.Party, error) {
	s := q.state
	if addr, ok := parseAddr(text); ok {
		return []model.Party{q.placed(s.Owner(addr))}, nil
	}
	if name, ok := strings.CutPrefix(text, "node:"); ok {
		if s.Node(name) == nil {
			return nil, fmt.Errorf("node %q %w", name, ErrNotFound)
		}
		return s.Parties(&model.Pod{HostNetwork: true, Node: name}), nil
	}
	if key, ok := strings.CutPrefix(text, servicePrefix); ok {
		return q.sendersOf(key)
	}
	key, ok := parseKey(text)
	if _, err := netip.ParsePrefix(text); err == nil || !ok {
		return nil, fmt.Errorf("%q is not NAMESPACE/POD, service:NAMESPACE/NAME, node:NAME, one IP address or a destination's DNS name", text)
	}
	pods := findPods(s, key)
	if pods == nil && s.Service(key) != nil {
		return nil, fmt.Errorf("pod or workload %q %w; the Service of that name is %s%s", text, ErrNotFound, servicePrefix, key)
	} else if pods == nil {
		return nil, fmt.Errorf("pod or workload %q %w", text, ErrNotFound)
	}
	return q.partiesOf(pods), nil
}

func parseAddr(text string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(text)
	return addr.Unmap().WithZone(""), err == nil
}

func parseKey(text string) (model.Key, bool) {
	namespace, name, _ := strings.Cut(text, "/")
	return model.Key{Namespace: namespace, Name: name}, namespace != "" && name != ""
}

// sendersOf lets a Service stand for its pods, since nothing is sent from its own address.
func (q *Request) sendersOf(key string) ([]model.Party, error) {
	svc, err := q.findService(key)
	if err != nil {
		return nil, err
	}
	pods := preferRunning(q.state.Selected(svc))
	if pods == nil {
		return nil, fmt.Errorf("a pod that Service %s selects is %w", svc.Key, ErrNotFound)
	}
	return q.partiesOf(pods), nil
}

func (q *Request) partiesOf(pods []*model.Pod) (parties []model.Party) {
	if i := slices.IndexFunc(pods, func(pod *model.Pod) bool { return pod.HostNetwork }); i >= 0 {
		q.notef("%s is on the host's network, so it counts as its node and no pod selector matches it", pods[i].Key)
	}
	for _, pod := range pods {
		for _, party := range q.state.Parties(pod) {
			parties = append(parties, q.placed(party))
		}
	}
	return parties
}

// placed puts a pod whose manifest names no node on this one, if its sandbox is here.
func (q *Request) placed(p model.Party) model.Party {
	if p.Pod != nil && p.Pod.Node == "" && q.state.HasSandbox(p.Pod) {
		p.Pod = new(*p.Pod)
		p.Pod.Node = q.state.Here
	}
	return p
}

// findPods returns the pod under key, even if only its sandbox is left, or else
// the pods of the workload that key names, as "web" or "Deployment/web". A CronJob has those of its Jobs.
func findPods(s *model.State, key model.Key) []*model.Pod {
	if pod := s.Pod(key); pod != nil && !pod.Template {
		return []*model.Pod{pod}
	} else if pod != nil {
		// A custom resource can have several templates, and only the first has its name.
		if _, name, _ := strings.Cut(pod.Workload, "/"); name != key.Name {
			return []*model.Pod{pod}
		}
		key.Name = pod.Workload
	}
	for _, sandbox := range s.Sandboxes() {
		if sandbox.Pod.Key == key {
			return []*model.Pod{sandbox.Pod}
		}
	}
	names := func(workload string) bool {
		_, name, _ := strings.Cut(workload, "/")
		return name == key.Name || strings.EqualFold(workload, key.Name)
	}
	pods := s.PodsWhere(key.Namespace, func(pod *model.Pod) bool { return names(pod.Workload) })
	if len(pods) == 0 {
		pods = s.PodsWhere(key.Namespace, func(pod *model.Pod) bool { return names(model.Recurring(pod.Workload)) })
	}
	return preferRunning(pods)
}

// preferRunning leaves out the pods that do not run, unless none does.
func preferRunning(pods []*model.Pod) []*model.Pod {
	idle := func(p *model.Pod) bool { return !p.Template && (p.Terminating || len(p.Claims) == 0) }
	if running := slices.DeleteFunc(slices.Clone(pods), idle); len(running) > 0 {
		return running
	}
	return pods
}

// replicaOf returns to, unless it is a template that is also the sender. It then stands for another replica.
func (q *Request) replicaOf(from, to model.Party) model.Party {
	if !to.Pod.Same(from.Pod) || !to.Pod.Template || to.Pod.Labels.Has(appsv1.StatefulSetPodNameLabel) {
		return to
	}
	q.notef("this is one replica of %s to another; NetworkPolicy does not isolate a pod from itself", to.Pod.Key)
	to.Pod = new(*to.Pod)
	to.Pod.UID = "another replica"
	return to
}

// distinct keeps two of each set of a workload's pods that policy cannot tell apart.
// The second is there for the first to connect to.
func (q *Request) distinct(parties []model.Party, byNode bool) []model.Party {
	if len(parties) <= 2 {
		return parties
	}
	nets := networksIn(slices.Collect(q.state.Policies()), model.Ingress, model.Egress)
	seen := map[string]int{}
	return slices.DeleteFunc(parties, func(p model.Party) bool {
		if p.Pod == nil {
			return false
		}
		signature := string(p.Pod.Labels) + fmt.Sprint(p.Pod.Ports, q.state.HasSandbox(p.Pod))
		if byNode {
			signature += p.Pod.Node
		}
		for _, net := range nets {
			if net.Contains(p.Addr) {
				signature += " " + net.String()
			}
		}
		seen[signature]++
		return seen[signature] > 2
	})
}

// networksIn returns the networks that rules name, exceptions included, in order.
func networksIn(policies []*model.Policy, dirs ...model.Direction) (nets []netip.Prefix) {
	for _, peer := range peersIn(policies, dirs...) {
		if peer.Block != nil {
			nets = append(append(nets, peer.Block.Net), peer.Block.Except...)
		}
	}
	slices.SortFunc(nets, netip.Prefix.Compare)
	return slices.Compact(nets)
}

func peersIn(policies []*model.Policy, dirs ...model.Direction) (peers []model.Peer) {
	for _, p := range policies {
		for _, dir := range dirs {
			for _, rule := range p.Sides[dir].Rules {
				peers = append(peers, rule.Peers...)
			}
		}
	}
	return peers
}

// nodeName returns the node that a party is or runs on, if that is known.
func nodeName(p model.Party) string {
	switch {
	case p.Pod != nil:
		return p.Pod.Node
	case p.Node != nil:
		return p.Node.Name
	}
	return ""
}

func isExternal(p model.Party) bool { return p.Pod == nil && p.Node == nil }

// templateName is nameOf, but the same for all the pods that a StatefulSet's manifest gives.
func templateName(p model.Party) string {
	if p.Pod == nil || !p.Pod.Template {
		return nameOf(p)
	}
	_, name, _ := strings.Cut(p.Pod.Workload, "/")
	return p.Pod.Namespace + "/" + name
}
