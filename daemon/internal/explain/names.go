package explain

import (
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// toDomain adds a path to each address that the sender has had for a name outside
// the cluster. If it has had none, a public address stands for each range that its rules tell apart.
func (q *Request) toDomain(from model.Party) error {
	name := q.to.names[len(q.to.names)-1]
	addrs := q.resolvedBy(from, name)
	factor := adminv1.FactorAddress
	if addrs == nil {
		_, policies := policy.Applying(q.state, from)
		addrs, factor = q.publicAddrs(networksIn(policies, model.Egress)), adminv1.FactorAssumedAddress
		q.assumef("%s is taken to have a public address; for any other, ask about that address with --domain", name)
	}
	for _, addr := range addrs {
		if err := q.toParty(from, q.state.Owner(addr), factor, addr.String()); err != nil {
			return err
		}
	}
	return nil
}

func (q *Request) resolvedBy(from model.Party, name string) (addrs []netip.Addr) {
	if from.Pod == nil {
		return nil
	}
	for addr := range q.state.ResolvedBy(from.Pod.ID()) {
		if fits(addr, q.ipv6) && slices.Contains(policy.Resolved(q.state, from, model.Party{Addr: addr}), name) {
			addrs = append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

var (
	// publicStarts begin the ranges of public addresses, and notPublic lists what netip's methods miss.
	publicStarts = []netip.Addr{netip.MustParseAddr("1.0.0.0"), netip.MustParseAddr("2000::")}
	notPublic    = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/8"), netip.MustParsePrefix("100.64.0.0/10"), netip.MustParsePrefix("240.0.0.0/4"), netip.MustParsePrefix("::/3"),
	}
)

// publicAddrs returns a public address without an owner in each range that nets tell apart.
func (q *Request) publicAddrs(nets []netip.Prefix) (addrs []netip.Addr) {
	candidates := slices.Clone(publicStarts)
	for _, net := range slices.Concat(nets, notPublic) {
		candidates = append(candidates, net.Addr(), LastAddr(net).Next())
	}
	holding := func(addr netip.Addr, nets []netip.Prefix) []netip.Prefix {
		return slices.DeleteFunc(slices.Clone(nets), func(net netip.Prefix) bool { return !net.Contains(addr) })
	}
	// Networks nest, so the smallest that holds an address tells which others do.
	seen := map[netip.Prefix]bool{}
	for _, addr := range candidates {
		for addr.IsValid() && !isExternal(q.state.Owner(addr)) {
			addr = addr.Next()
		}
		if !fits(addr, q.ipv6) || !addr.IsGlobalUnicast() || addr.IsPrivate() || len(holding(addr, notPublic)) > 0 {
			continue
		}
		smallest := slices.MaxFunc(append(holding(addr, nets), netip.Prefix{}), func(a, b netip.Prefix) int { return a.Bits() - b.Bits() })
		if !seen[smallest] {
			seen[smallest], addrs = true, append(addrs, addr)
		}
	}
	return addrs
}

// LastAddr returns the highest address of a network.
func LastAddr(net netip.Prefix) netip.Addr {
	bytes := net.Addr().AsSlice()
	for bit := net.Bits(); bit < net.Addr().BitLen(); bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(bytes)
	return last
}

func isResolver(svc *model.Service) bool {
	return svc.Namespace == metav1.NamespaceSystem && (svc.Name == "kube-dns" || svc.Selector["k8s-app"] == "kube-dns")
}

// checkLookup finds out whether a pod that dials a name may ask the cluster's DNS for it.
func (q *Request) checkLookup() {
	if q.to.names == nil || q.obstacle != "" || q.Senders[0].Pod == nil {
		return
	}
	lookup := q.lookup()
	switch {
	case lookup == nil:
		q.checkUsualResolver()
	case lookup.Verdict == adminv1.VerdictAllow:
	case len(lookup.DependsOn) > 0:
		q.notef("some lookups of the name are denied; ask about %s%s on 53/udp", servicePrefix, lookup.Target.Service)
	default:
		q.obstacle = "policy denies the lookup of the name; ask about " + servicePrefix + lookup.Target.Service + " on 53/udp"
	}
}

func restrictsEgress(p *model.Policy) bool {
	return p.Sides[model.Egress].Isolates || len(p.Sides[model.Egress].Rules) > 0
}

// lookup explains a query to the cluster's DNS, or returns nil if it is not known where those go.
func (q *Request) lookup() *adminv1.ExplainResponse {
	cached := q.hasDNSCache()
	for svc := range q.state.Services() {
		if cached || !isResolver(svc) || svc.Headless {
			continue
		}
		query, err := Parse(q.state, &adminv1.ExplainRequest{From: q.from, To: servicePrefix + svc.String(), Port: "53/udp"})
		if err == nil && query.obstacle == "" {
			return query.Answer()
		}
	}
	return nil
}
