package explain

import (
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// This file fills in the API server and the resolver, which every cluster has and manifests seldom show.

const dnsPort = 53

// The cluster IPs of two Services under kubeadm's defaults.
var (
	UsualAPIServerAddr = netip.MustParseAddr("10.96.0.1")
	UsualDNSAddr       = netip.MustParseAddr("10.96.0.10")
)

var usualServices = map[netip.Addr]model.Key{
	UsualAPIServerAddr: {Namespace: metav1.NamespaceDefault, Name: "kubernetes"},
	UsualDNSAddr:       {Namespace: metav1.NamespaceSystem, Name: "kube-dns"},
}

// usualService returns the Service that usually has a receiver's address, unless the state shows otherwise.
func (q *Request) usualService(to model.Party) (model.Key, bool) {
	key, ok := usualServices[to.Addr]
	if !ok || q.state.AllServices || !isExternal(to) || to.Addr == UsualDNSAddr && q.hasDNSCache() {
		return model.Key{}, false
	}
	svc := q.state.Service(key)
	return key, svc == nil || len(svc.ClusterIPs) == 0 && !svc.Headless
}

// egressDependsOnPacket reports whether a sender has an egress rule that only some packets match.
func (q *Request) egressDependsOnPacket(from model.Party) bool {
	_, policies := policy.Applying(q.state, from)
	return hasEgressRule(policies, func(rule model.Rule) bool { return !rule.AnyPeer || !rule.AnyPort })
}

func hasEgressRule(policies []*model.Policy, match func(model.Rule) bool) bool {
	return slices.ContainsFunc(policies, func(p *model.Policy) bool { return slices.ContainsFunc(p.Sides[model.Egress].Rules, match) })
}

// hasDNSCache reports whether a cache on each node answers lookups, perhaps at the DNS Service's address.
func (q *Request) hasDNSCache() bool { return len(q.systemPods("node-local-dns")) > 0 }

func (q *Request) systemPods(app string) []*model.Pod {
	return q.state.PodsWhere(metav1.NamespaceSystem, func(pod *model.Pod) bool { return !pod.Finished && pod.Labels.Get("k8s-app") == app })
}

// usualResolvers returns the kube-dns pods. For manifests that have none, it returns the one that lint assumes.
func (q *Request) usualResolvers() (resolvers []model.Party) {
	for _, pod := range preferRunning(q.systemPods("kube-dns")) {
		resolvers = append(resolvers, q.state.Parties(pod)...)
	}
	if resolvers != nil || q.state.AllServices || q.state.Here != "" {
		return q.inFamily(resolvers)
	}
	return []model.Party{{Pod: &model.Pod{
		Key: model.Key{Namespace: metav1.NamespaceSystem, Name: "(DNS)"}, Labels: model.LabelsOf(labels.Set{"k8s-app": "kube-dns"}),
		Ports: []model.NamedPort{{Name: "dns", Protocol: model.UDP, Port: dnsPort}},
	}}}
}

// checkUsualResolver is checkLookup for when no Service tells where lookups go.
func (q *Request) checkUsualResolver() {
	const resolver = "pods with k8s-app=kube-dns in kube-system"
	resolvers, cached := q.usualResolvers(), q.hasDNSCache()
	denied := 0
	for _, from := range q.Senders {
		enforced, _ := policy.Applying(q.state, from)
		restricted := slices.ContainsFunc(enforced, restrictsEgress)
		passes := func(to model.Party) bool {
			return policy.Evaluate(q.state, policy.Query{From: from, To: to, Protocol: model.UDP, Port: dnsPort}).Enforced.Allowed()
		}
		reaches := slices.ContainsFunc(resolvers, passes)
		switch {
		case len(resolvers) == 0, cached && (reaches || !restricted), !reaches && allowsDNSByAddress(enforced, cached):
			if restricted {
				q.assumef("the name must be looked up first, which was not checked, since the resolver is not known")
			}
		case !reaches:
			denied++
		}
	}
	switch {
	case denied == len(q.Senders):
		q.obstacle = "policy denies the lookup of the name, on 53/udp to " + resolver
		q.assumef("those pods are taken to be the resolver; for another, add Service kube-system/kube-dns and its pods")
	case denied > 0:
		q.notef("some lookups of the name are denied, on 53/udp to %s", resolver)
	}
}

// allowsDNSByAddress reports whether a rule allows lookups at an address or a node, which may be the resolver's.
func allowsDNSByAddress(policies []*model.Policy, cached bool) bool {
	mayBeResolver := func(p model.Peer) bool {
		// Only a cache leaves the DNS Service's address untranslated.
		return p.Nodes != nil || p.Block != nil && (cached || !p.Block.Net.IsSingleIP() || p.Block.Net.Addr() != UsualDNSAddr)
	}
	return hasEgressRule(policies, func(rule model.Rule) bool {
		return rule.Action == model.Accept && policy.PortsMatch(policy.Query{Protocol: model.UDP, Port: dnsPort}, &rule) &&
			(cached && rule.AnyPeer || slices.ContainsFunc(rule.Peers, mayBeResolver))
	})
}
