package analyze

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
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
	return pod.Namespace == d.namespace && d.labels.AsSelector().Matches(pod.Labels)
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
		Key: model.Key{Namespace: d.namespace, Name: "(DNS)"}, Labels: d.labels,
		Ports: []model.NamedPort{{Name: "dns", Protocol: model.UDP, Port: dnsPort}, {Name: "dns-tcp", Protocol: model.TCP, Port: dnsPort}},
	}
}

// resolvers returns the resolver as ends.
func (l *linter) resolvers() []*End {
	ends := slices.DeleteFunc(slices.Clone(l.workloads), func(e *End) bool { return !slices.ContainsFunc(e.pods, l.dns.servedBy) })
	addrs, onHost := l.dns.addrsIn(l.state)
	if onHost && len(addrs) == 0 {
		l.Notes = append(l.Notes, fmt.Sprintf("%s is on the host's network, at no known address, so it was not checked; --dns takes an address", l.dns))
	}
	byAddr := &End{Kind: KindNetwork}
	for _, addr := range addrs {
		m, owner := &member{addr: addr}, l.state.Owner(addr)
		if owner.Pod != nil {
			m.pod = owner.Pod.Key
		} else if owner.Node != nil {
			m.node = owner.Node.Name
		}
		byAddr.members = append(byAddr.members, m)
	}
	return append(ends, byAddr)
}

// blockedDNS reports each policy that keeps workloads from port 53 of the resolver.
func (l *linter) blockedDNS() {
	type cause struct {
		policy      *model.Policy
		path, ports string
	}
	var causes []cause
	affected := map[cause][]string{}
	resolvers := l.resolvers()
	for _, client := range l.workloads {
		if !l.opts.covers(client.Namespace) || slices.Contains(resolvers, client) {
			continue
		}
		for _, r := range l.dnsDecisions(client, resolvers) {
			blocked := r.ports.intersect(dnsPorts)
			if r.Allowed || len(blocked) == 0 {
				continue
			}
			c := cause{r.Rule.Policy, r.dir.String(), blocked.String()}
			if r.Reason == policy.ByRule {
				c.path = r.at().path()
			} else {
				// A policy that has rules is the likelier place for one more.
				c.policy = slices.MaxFunc(r.Isolating, func(a, b *model.Policy) int {
					return cmp.Compare(len(a.Sides[r.dir].Rules), len(b.Sides[r.dir].Rules))
				})
			}
			causes, affected[c] = appendNew(causes, c), appendNew(affected[c], client.Name)
		}
	}
	for _, c := range causes {
		l.report(CheckDNS, c.policy, c.path, "%s cannot reach DNS (%s) on %s", some(affected[c]), l.dns, c.ports)
	}
}

func (l *linter) dnsDecisions(client *End, resolvers []*End) []portDecision {
	var decisions []portDecision
	for _, resolver := range resolvers {
		members := pairs(client, resolver)
		// A dual-stack cluster's DNS Service has one family, and which is not in the model.
		works := map[bool]bool{}
		for _, pair := range members {
			_, ports := l.evaluator.between(pair)
			fine, seen := works[pair[1].addr.Is6()]
			works[pair[1].addr.Is6()] = (fine || !seen) && len(dnsPorts.minus(ports)) == 0
		}
		for _, pair := range members {
			if both, _ := l.evaluator.between(pair); !works[false] && !works[true] {
				decisions = slices.Concat(decisions, both[model.Egress].decisions, both[model.Ingress].decisions)
			}
		}
	}
	return decisions
}
