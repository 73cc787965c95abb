package analyze

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// DefaultDNS is where nearly every distribution runs its resolver.
const DefaultDNS = "kube-system/k8s-app=kube-dns"

const dnsPort = 53

var dnsPorts = portRange(model.TCP, dnsPort, dnsPort).union(portRange(model.UDP, dnsPort, dnsPort))

// DNS is the pods' resolver: some pods, an address, or as the zero value none.
type DNS struct {
	namespace string
	labels    labels.Set
	addr      netip.Addr
}

// ParseDNS reads NAMESPACE/KEY=VALUE[,KEY=VALUE], an IP address, or "none".
func ParseDNS(text string) (DNS, error) {
	if text == "none" {
		return DNS{}, nil
	}
	if addr, err := netip.ParseAddr(text); err == nil {
		return DNS{addr: addr.Unmap().WithZone("")}, nil
	}
	namespace, selector, _ := strings.Cut(text, "/")
	set, err := labels.ConvertSelectorToLabelsMap(selector)
	if err != nil || len(set) == 0 || len(validation.IsDNS1123Label(namespace)) > 0 {
		return DNS{}, fmt.Errorf("%q is not NAMESPACE/KEY=VALUE, an IP address or none", text)
	}
	return DNS{namespace: namespace, labels: set}, nil
}

func (d DNS) String() string {
	if d.addr.IsValid() {
		return d.addr.String()
	}
	return d.namespace + "/" + d.labels.String()
}

func (d DNS) selects(pod *model.Pod) bool {
	return pod.Namespace == d.namespace && d.labels.AsSelector().Matches(&pod.Labels)
}

// servedBy reports whether pod is a resolver that a rule can name by its labels.
func (d DNS) servedBy(pod *model.Pod) bool { return !pod.HostNetwork && d.selects(pod) }

func (d DNS) hasPods(s *model.State) bool {
	return slices.ContainsFunc(slices.Collect(s.Pods()), d.servedBy)
}

// addrsIn returns the resolvers that only an address can name: the one that was
// given, or the pods on the host's network.
func (d DNS) addrsIn(s *model.State) (addrs []netip.Addr, onHost bool) {
	if d.addr.IsValid() {
		return []netip.Addr{d.addr}, false
	}
	for pod := range s.Pods() {
		if pod.HostNetwork && d.selects(pod) {
			onHost = true
			for _, claim := range pod.Claims {
				addrs = append(addrs, claim.Addr)
			}
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs), onHost
}

// assumedPod returns a pod like the resolver's, if s has none, as is usual for manifests.
func (d DNS) assumedPod(s *model.State) *model.Pod {
	if d.namespace == "" || slices.ContainsFunc(slices.Collect(s.Pods()), d.selects) {
		return nil
	}
	return &model.Pod{
		Key: model.Key{Namespace: d.namespace, Name: "(DNS)"}, Labels: model.LabelsOf(d.labels),
		Ports: []model.NamedPort{{Name: "dns", Protocol: model.UDP, Port: dnsPort}, {Name: "dns-tcp", Protocol: model.TCP, Port: dnsPort}},
	}
}

// resolvers returns the resolver as ends.
func (l *linter) resolvers(c *cluster) []*End {
	ends := slices.DeleteFunc(slices.Clone(l.ends), func(e *End) bool { return !slices.ContainsFunc(e.pods, l.dns.servedBy) })
	addrs, onHost := l.dns.addrsIn(c.State)
	if onHost && len(addrs) == 0 {
		l.notef("%s is on the host's network, at no known address, so it was not checked; --dns takes an address", l.dns)
	}
	byAddr := &End{Kind: KindNetwork}
	for _, addr := range addrs {
		m, owner := &member{addr: addr}, c.Owner(addr)
		if owner.Pod != nil {
			m.pod = owner.Pod.Key
		} else if owner.Node != nil {
			m.onNode, m.node = true, owner.Node.Name
		}
		byAddr.members = append(byAddr.members, m)
	}
	return append(ends, byAddr)
}

// blockedDNS reports each policy that keeps workloads from port 53 of the resolver.
func (l *linter) blockedDNS(resolvers []*End) {
	type cause struct {
		policy      *model.Policy
		path, ports string
	}
	var causes []cause
	affected := map[cause][]string{}
	for _, client := range l.ends {
		if len(client.pods) == 0 || !l.opts.covers(client.Namespace) || slices.Contains(resolvers, client) {
			continue
		}
		for _, r := range l.dnsDecisions(client, resolvers) {
			blocked := r.ports.intersect(dnsPorts)
			if r.Allowed || len(blocked) == 0 {
				continue
			}
			p, path := blamed(r)
			c := cause{p, path, blocked.String()}
			if affected[c] == nil {
				causes = append(causes, c)
			}
			affected[c] = append(affected[c], client.Name)
		}
	}
	for _, c := range causes {
		l.report(CheckDNS, c.policy, c.path, "%s cannot reach DNS (%s) on %s", some(slices.Compact(affected[c])), l.dns, c.ports)
	}
}

func (l *linter) dnsDecisions(client *End, resolvers []*End) []portDecision {
	var decisions []portDecision
	for _, resolver := range resolvers {
		members := pairs(client, resolver)
		// A dual-stack cluster's DNS Service has one family, and which is not in the model.
		works := map[bool]bool{}
		for _, pair := range members {
			_, ports := l.between(pair)
			fine, seen := works[pair[1].addr.Is6()]
			works[pair[1].addr.Is6()] = (fine || !seen) && len(dnsPorts.minus(ports)) == 0
		}
		for _, pair := range members {
			if both, _ := l.between(pair); !works[false] && !works[true] {
				decisions = slices.Concat(decisions, both[model.Egress].decisions, both[model.Ingress].decisions)
			}
		}
	}
	return decisions
}
