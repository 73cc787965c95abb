package analyze

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// usualServiceRange is kind's default, and the start of kubeadm's /12.
var usualServiceRange = netip.MustParsePrefix("10.96.0.0/16")

// usualServices describes the usual cluster IPs in that range, since manifests seldom give any.
var usualServices = map[netip.Addr]string{
	explain.UsualAPIServerAddr: "the API server's Service; name the addresses and port that `kubectl get endpointslice kubernetes -n default` lists",
	explain.UsualDNSAddr:       "the DNS Service; select pods with k8s-app=kube-dns in kube-system",
}

// serviceAddresses finds peers that name a Service by its cluster IP or DNS
// name. They match nothing, since policy sees the backend's address.
func (l *linter) serviceAddresses() {
	byAddr := map[netip.Addr]*model.Service{}
	for svc := range l.Services() {
		for _, addr := range svc.ClusterIPs {
			byAddr[addr] = svc
		}
	}
	addrs := slices.SortedFunc(maps.Keys(byAddr), netip.Addr.Compare)
	if !l.AllServices {
		addrs = append(addrs, slices.SortedFunc(maps.Keys(usualServices), netip.Addr.Compare)...)
	}
	for at := range rulesOf(l.policies...) {
		for i := range at.rule().Peers {
			peer := &at.rule().Peers[i]
			if svc := serviceNamed(l.State, peer.Domain); svc != nil && !svc.Headless && svc.ExternalName == "" {
				l.report(CheckServiceAddress, at.policy, peerPath(at, i), "%s is the name of %s%s, but policy sees the backend; %s",
					peer.Domain, servicePrefix, svc, l.ruleFor(svc, at))
			} else if peer.Block != nil {
				l.serviceBlock(at, i, addrs, byAddr)
			}
		}
	}
}

func (l *linter) serviceBlock(at ruleAt, i int, addrs []netip.Addr, byAddr map[netip.Addr]*model.Service) {
	peer := &at.rule().Peers[i]
	// A network that is larger than a range of Services can be, or that holds pods or nodes, is meant for those.
	const mostServiceBits = 20
	if net := peer.Block.Net; net.Addr().BitLen()-net.Bits() > mostServiceBits ||
		slices.ContainsFunc(l.matching(peer).members, func(b *boundMember) bool { return b.isPod() || b.onNode }) {
		return
	}
	// A cache on the node can answer at the DNS Service's address, which is then not translated.
	k := slices.IndexFunc(addrs, func(addr netip.Addr) bool {
		return peer.Block.Net.Contains(addr) && addr != l.dns.addr &&
			!slices.ContainsFunc(peer.Block.Except, func(except netip.Prefix) bool { return except.Contains(addr) })
	})
	if k < 0 {
		return
	}
	if svc := byAddr[addrs[k]]; svc != nil {
		l.report(CheckServiceAddress, at.policy, peerPath(at, i), "%s is the cluster IP of %s%s, but policy sees the backend; %s",
			addrs[k], servicePrefix, svc, l.ruleFor(svc, at))
	} else if peer.Block.Net.IsSingleIP() || within(usualServiceRange, peer.Block.Net) {
		l.report(CheckServiceAddress, at.policy, peerPath(at, i), "policy sees no cluster IP, and %s is usually that of %s", addrs[k], usualServices[addrs[k]])
	}
}

// ruleFor says what to write in place of a rule that names a Service.
func (l *linter) ruleFor(svc *model.Service, at ruleAt) string {
	// If the rule names some of the Service's ports, those are meant.
	ports := slices.DeleteFunc(slices.Clone(svc.Ports), func(p model.ServicePort) bool { return !numberedPorts(at.rule()).Contains(p.Protocol, p.Port) })
	if len(ports) == 0 {
		ports = svc.Ports
	}
	var blocks, targets []string
	var targetPorts Ports
	hasPods := false
	for _, port := range ports {
		backends := l.Backends(svc, port)
		for _, b := range backends {
			targetPorts = targetPorts.union(portRange(port.Protocol, b.Port, b.Port))
			targets = appendNew(targets, fmt.Sprintf("{port: %d, protocol: %s}", b.Port, port.Protocol))
			if b.Pod != nil && len(svc.Selector) > 0 {
				hasPods = true
			} else if b.Addr.IsValid() {
				blocks = appendNew(blocks, netip.PrefixFrom(b.Addr, b.Addr.BitLen()).String())
			}
		}
		if len(backends) == 0 && len(svc.Selector) > 0 {
			targets = appendNew(targets, fmt.Sprintf("{port: %s, protocol: %s}", cmp.Or(port.TargetName, fmt.Sprint(port.TargetPort)), port.Protocol))
			hasPods = true
		}
	}
	var peers []string
	if hasPods {
		peers = append(peers, fmt.Sprintf("{namespaceSelector: %s, podSelector: %s}", matchLabels(labels.Set{corev1.LabelMetadataName: svc.Namespace}), matchLabels(svc.Selector)))
	}
	for _, block := range blocks {
		peers = append(peers, fmt.Sprintf("{ipBlock: {cidr: %q}}", block))
	}
	switch {
	case len(peers) == 0:
		return "name the addresses of its backends, and their ports"
	case at.policy.Namespace == "" || at.dir == model.Ingress:
		if hasPods {
			blocks = slices.Insert(blocks, 0, fmt.Sprintf("pods with %s in %s", svc.Selector, svc.Namespace))
		}
		return "name " + strings.Join(blocks, ", ") + ", which listen on " + targetPorts.String()
	default:
		return fmt.Sprintf("write {to: [%s], ports: [%s]}", strings.Join(peers, ", "), strings.Join(targets, ", "))
	}
}

func matchLabels(set labels.Set) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(set)) {
		pairs = append(pairs, fmt.Sprintf("%q: %q", key, set[key]))
	}
	return "{matchLabels: {" + strings.Join(pairs, ", ") + "}}"
}
