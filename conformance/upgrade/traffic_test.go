package upgrade_test

import (
	"slices"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// connections are open over TCP and UDP, in both families.
type connections struct{ toServers, hairpins, masqueraded, byName lab.Pairs }

func (c connections) all() lab.Pairs {
	return slices.Concat(c.toServers, c.hairpins, c.masqueraded, c.byName)
}

// connect opens one connection of every kind. The expired name's TTL has yet to run out.
func (n *node) connect() (c connections) {
	n.T.Helper()
	for host, ttl := range map[*lab.Host]time.Duration{n.known: time.Hour, n.expired: must.Scale(3 * time.Second)} {
		for _, f := range lab.Families {
			n.resolve(host, f, ttl)
			c.byName = append(c.byName, lab.ConnectAll(n.T, n.browser, host, heldPort, lab.At(heldPort, host.Addr(f))...)...)
		}
	}
	c.toServers = slices.Concat(
		lab.ConnectAll(n.T, n.client, n.server, heldPort, lab.At(heldPort, slices.Concat(n.server.Addrs, n.services[n.server])...)...),
		lab.ConnectAll(n.T, n.client, n.adopted, heldPort, lab.At(heldPort, n.adopted.Addrs...)...))
	c.hairpins = lab.ConnectAll(n.T, n.hairpin, n.hairpin, heldPort, lab.At(heldPort, n.services[n.hairpin]...)...)
	c.masqueraded = lab.ConnectAll(n.T, n.untrusted, n.resolver, heldPort, lab.At(heldPort, n.Node.Addrs...)...)
	return c
}

// allowed lists the new connections that must pass. None of them needs another lookup.
func (n *node) allowed() []lab.Expectation {
	return []lab.Expectation{
		lab.Allow(n.client, n.server, open...),
		lab.Allow(n.client, n.server, open...).Via(0, n.services[n.server]...),
		lab.Allow(n.client, n.adopted, open...),
		lab.Allow(n.hairpin, n.hairpin, open...).Via(0, n.services[n.hairpin]...),
		lab.Allow(n.browser, n.known, open...),
	}
}

// forbidden lists what must be dropped: by the receiver's rules, by the sender's, after NAT, and for lack of a name.
func (n *node) forbidden(protocol func(uint16) lab.Port) []lab.Expectation {
	port := protocol(closedPort)
	return []lab.Expectation{
		lab.Deny(n.untrusted, n.server, protocol(openPort)),
		lab.Deny(n.untrusted, n.adopted, protocol(openPort)),
		lab.Deny(n.untrusted, n.hairpin, port).Via(0, n.services[n.hairpin]...),
		lab.Deny(n.adopted, n.untrusted, port),
		lab.Deny(n.client, n.untrusted, port).Via(0, n.services[n.untrusted]...),
		lab.Deny(n.browser, n.expired, port),
	}
}

// startTraffic keeps connections busy, opens new ones and sends forbidden datagrams, all the time.
func (n *node) startTraffic(busy connections) *lab.Traffic {
	n.T.Helper()
	traffic := lab.NewTraffic(n.T)
	for _, pairs := range []lab.Pairs{busy.toServers, busy.hairpins, busy.masqueraded, busy.byName} {
		lab.Repeat(traffic, pairs, lab.Pause(), lab.Pair.Exchange)
	}
	for _, allowed := range n.allowed() {
		traffic.AllowVia(n.T, allowed)
	}
	for _, denied := range n.forbidden(lab.UDP) {
		traffic.ForbidVia(n.T, denied)
	}
	return traffic
}
