package policy_test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

// way turns a test about a pod's egress into the same one about its ingress.
type way struct {
	c   *cluster
	pod *lab.Pod
	// rules and peers are the keys: egress and to, or ingress and from.
	rules, peers, policyType string
}

func eachWay(t *testing.T, cfg lab.NodeConfig, test func(*cluster, way)) {
	t.Parallel()
	for _, w := range []way{{rules: "egress", peers: "to", policyType: "Egress"}, {rules: "ingress", peers: "from", policyType: "Ingress"}} {
		t.Run(w.rules, func(t *testing.T) {
			w.c = newCluster(t, cfg)
			w.pod = w.c.Pod("subject", "subject=yes")
			test(w.c, w)
		})
	}
}

type rule struct{ peers, ports string }

func (w way) policy(name string, rules ...rule) {
	w.c.T.Helper()
	var list string
	for _, r := range rules {
		list += fmt.Sprintf("{%s: [%s], ports: [%s]}, ", w.peers, r.peers, r.ports)
	}
	w.c.Policy(name, fmt.Sprintf("podSelector: {matchLabels: {subject: 'yes'}}, policyTypes: [%s], %s: [%s]", w.policyType, w.rules, list))
}

func (w way) allow(peer lab.Peer, ports ...lab.Port) lab.Expectation {
	if w.rules == "egress" {
		return allow(w.pod, peer, ports...)
	}
	return allow(peer, w.pod, ports...)
}

func (w way) deny(peer lab.Peer, ports ...lab.Port) lab.Expectation {
	e := w.allow(peer, ports...)
	e.Want = lab.Dropped
	return e
}

const (
	everywhere = `{ipBlock: {cidr: 0.0.0.0/0}}, {ipBlock: {cidr: '::/0'}}`
	wideBlock  = `{ipBlock: {cidr: 198.51.100.0/24}}, {ipBlock: {cidr: '2001:db8::198.51.100.0/120'}}`
)

func TestExceptNarrowsOnlyItsOwnBlock(t *testing.T) {
	eachWay(t, lab.NodeConfig{}, func(c *cluster, w way) {
		excepted, other := c.outside("198.51.100.7"), c.outside("203.0.113.7")
		w.policy("p",
			rule{everywhere, `{protocol: UDP, port: 5300}`},
			rule{peers: `{ipBlock: {cidr: 0.0.0.0/0, except: [198.51.100.0/24]}},
				{ipBlock: {cidr: '::/0', except: ['2001:db8::198.51.100.0/120']}}`})
		c.Expect(
			w.allow(excepted, udp(5300)), w.deny(excepted, tcp(7000), tcp(5300), udp(7000), lab.Ping),
			w.allow(other, tcp(7000), udp(5300), lab.Ping))

		w.policy("back-in", rule{blocks(excepted.Addrs), `{port: 7000}`})
		c.Expect(w.allow(excepted, udp(5300), tcp(7000)), w.deny(excepted, tcp(5300)))
	})
}

func TestNestedBlocksAddUp(t *testing.T) {
	eachWay(t, lab.NodeConfig{}, func(c *cluster, w way) {
		inner, outer := c.outside("198.51.100.70"), c.outside("198.51.100.10")
		w.policy("one", rule{wideBlock, `{port: 7100}`})
		w.policy("two", rule{`{ipBlock: {cidr: 198.51.100.64/28}}, {ipBlock: {cidr: '2001:db8::198.51.100.64/124'}}`, `{port: 7200}`})
		c.Expect(w.allow(inner, tcp(7100), tcp(7200)), w.allow(outer, tcp(7100)), w.deny(outer, tcp(7200)))
	})
}

func TestBlockAndSelectorAddUp(t *testing.T) {
	podsInBlock := lab.NodeConfig{PodCIDRs: []netip.Prefix{
		netip.MustParsePrefix("198.51.100.0/24"), netip.MustParsePrefix("2001:db8::198.51.100.0/120"),
	}}
	eachWay(t, podsInBlock, func(c *cluster, w way) {
		selected, other := c.Pod("selected", "app=selected"), c.Pod("other")
		w.policy("one", rule{wideBlock, `{port: 7100}`})
		w.policy("two", rule{`{podSelector: {matchLabels: {app: selected}}}`, `{port: 7200}`})
		c.Expect(w.allow(selected, tcp(7100), tcp(7200)), w.allow(other, tcp(7100)), w.deny(other, tcp(7200)))
	})
}

func TestBlockCoversOneFamily(t *testing.T) {
	eachWay(t, lab.NodeConfig{}, func(c *cluster, w way) {
		for _, peer := range []lab.Peer{c.outside("198.51.100.7"), c.Pod("peer")} {
			w.policy("p", rule{peers: `{ipBlock: {cidr: 0.0.0.0/0}}`})
			c.Expect(w.allow(peer, web).Over(lab.IPv4), w.deny(peer, web).Over(lab.IPv6))
			w.policy("p", rule{peers: `{ipBlock: {cidr: '::/0'}}`})
			c.Expect(w.deny(peer, web).Over(lab.IPv4), w.allow(peer, web).Over(lab.IPv6))
		}
	})
}
