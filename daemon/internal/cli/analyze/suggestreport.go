package analyze

import (
	"cmp"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/traffic"
)

// sighting is some connections between two parties, from records or from a report.
type sighting struct {
	sockets
	from, to *party
	seen     evidence
	denied   bool
	// dialled is the Service, and domain the name, by which the sender came to its peer.
	dialled model.Key
	domain  string
	// latestAddr is set if the peer's address is only the last of those that the domain has had.
	latestAddr bool
}

// fromReport returns false, with a warning, for an entry that no rule should be made of.
func (g *suggester) fromReport(c v1alpha1.Connection) (_ sighting, usable bool) {
	s := sighting{denied: c.Verdict.Stops(), domain: c.Domain, seen: evidence{int(c.Count), c.FirstSeen.UnixNano(), c.LastSeen.UnixNano()}}
	hidden := c.From.Namespace == v1alpha1.Any || c.To.Namespace == v1alpha1.Any
	if c.EndPort != 0 || hidden || s.denied && traffic.Folded(c) {
		if !s.denied {
			g.warn("connections from %s to %s on %s are left out: the report does not say which ports or pods they had", traffic.EndText(c.From), traffic.EndText(c.To), traffic.PortText(c))
		}
		return s, false
	}
	partyOf := func(e v1alpha1.End, port int32) (*party, netip.AddrPort) {
		p := &party{kind: adminv1.KindExternal, node: e.Node}
		addr, _ := netip.ParseAddr(e.Address)
		p.network, _ = netip.ParsePrefix(e.Address)
		switch name, standalone := strings.CutPrefix(e.Workload, "Pod/"); {
		case standalone:
			p.kind, p.namespace, p.pod = adminv1.KindPod, e.Namespace, name
		case e.IsPod():
			p.kind, p.namespace, p.workload = adminv1.KindPod, e.Namespace, name
		case e.Node != "":
			p.kind = adminv1.KindNode
		}
		return p, netip.AddrPortFrom(addr, uint16(port))
	}
	s.protocol, s.latestAddr = protocolOf(c), traffic.KeyOf(c).Domain != ""
	s.from, s.sockets.from = partyOf(c.From, 0)
	s.to, s.sockets.to = partyOf(c.To, c.Port)
	if c.From == c.To {
		s.to = s.from
	}
	if namespace, name, named := strings.Cut(c.Service, "/"); named {
		s.dialled = model.Key{Namespace: namespace, Name: name}
	}
	return s, true
}

// named returns the target that a LatchNetworkPolicy has in place of a bare address or an unread pod, or else to.
func (g *suggester) named(to *target, s sighting) *target {
	if !g.latch || to.selector != nil && !to.wholeNamespace {
		return to
	}
	var t target
	switch {
	case s.dialled != model.Key{}:
		t.about, t.peer = "Service "+s.dialled.String(), &v1alpha1.PolicyPeer{Service: &v1alpha1.ServiceReference{Namespace: s.dialled.Namespace, Name: s.dialled.Name}}
	case s.domain != "" && s.to.kind == adminv1.KindExternal:
		t.about, t.peer = s.domain, &v1alpha1.PolicyPeer{DomainNames: []string{s.domain}}
	default:
		return g.namedNode(to, s.to, s.sockets.to.Addr())
	}
	return g.intern(&t)
}

// namedNode selects a node by its name, if a rule could match its address that way.
func (g *suggester) namedNode(t *target, p *party, addr netip.Addr) *target {
	owner := g.state.Owner(addr)
	if !g.latch || !t.onNode || p.node == v1alpha1.Any || owner.Evidence != model.Verified {
		return t
	}
	name := p.node
	if owner.Node != nil {
		name = owner.Node.Labels.Get(corev1.LabelHostname)
	}
	if name == "" {
		return t
	}
	selector := &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelHostname: name}}
	return g.intern(&target{about: "node " + name, onNode: true, peer: &v1alpha1.PolicyPeer{NodeSelector: selector}})
}

func (g *suggester) intern(t *target) *target {
	g.byName[t.about] = cmp.Or(g.byName[t.about], t)
	return g.byName[t.about]
}
