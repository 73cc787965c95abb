package main

import (
	"fmt"
	"net/netip"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// A field is one layout under no policy, Latch, iptables and empty programs.
type field struct {
	t         lab.T
	sites     []*site
	listeners []listener
}

func newField(t lab.T, l layout) field {
	f := field{t: t, sites: []*site{openSite(t, l), latchSite(t, l), iptablesSite(t, l), idleSite(t, l)}}
	for _, s := range f.sites {
		f.listeners = append(f.listeners, listen(t, s.server, s.direct(lab.IPv4)))
	}
	return f
}

// A workload returns one round's traffic for a site whose server listens on l.
type workload func(t lab.T, s *site, l listener) func() error

// rates are ratios to the rate under no policy.
type rates struct{ latch, iptables, idle sample }

func (f field) measure(w workload) rates {
	var contenders []contender
	for i, s := range f.sites {
		contenders = append(contenders, contender{s.client.Host, w(f.t, s, f.listeners[i])})
	}
	costs := race(f.t, contenders...)
	return rates{costs[0].over(costs[1]), costs[0].over(costs[2]), costs[0].over(costs[3])}
}

func (r rates) row(measure string, limit float64) row {
	return row{measure, r.latch.spread(3), "iptables " + r.iptables.spread(3) + "; empty programs " + r.idle.spread(3), atLeast(r.latch.median(), limit)}
}

func direct(s *site) netip.AddrPort { return s.direct(lab.IPv4) }
func service(*site) netip.AddrPort  { return clusterIP }

// exchanges sends one byte each way, on each of some connections in turn.
func exchanges(to func(*site) netip.AddrPort, connections int) workload {
	return func(t lab.T, s *site, l listener) func() error {
		held, message := make([]connection, connections), make([]byte, 1)
		for i := range held {
			held[i] = l.hold(t, s.client, to(s))
		}
		return times(size(1000, 20), func(i int) error { return held[i%connections].exchange(message) })
	}
}

func bulk(t lab.T, s *site, l listener) func() error {
	c, block := l.hold(t, s.client, direct(s)), make([]byte, 64<<10)
	return times(size(500, 10), func(int) error { return carry(c.client, c.server, block) })
}

// shortConnections opens connections through the Service, which carry one request and close.
func shortConnections(_ lab.T, _ *site, l listener) func() error {
	message := make([]byte, 1)
	return times(size(250, 10), func(int) error {
		c, err := l.connect(clusterIP)
		if err != nil {
			return err
		}
		defer c.close()
		return c.exchange(message)
	})
}

// The targets, as ratios to the rate under no policy.
const (
	openTarget = 0.97
	newTarget  = 0.93
)

func openConnections(t lab.T) (rows []row) {
	for _, enforced := range []ends{clientEnd, bothEnds} {
		lab.Scope(t, func(t lab.T) {
			f, suffix := newField(t, layout{size(1000, 3), enforced}), fmt.Sprintf("; enforced on %s", enforced)
			rows = append(rows,
				f.measure(exchanges(direct, 1)).row("Request/response, direct"+suffix, openTarget),
				f.measure(exchanges(service, 1)).row("Request/response, through a Service"+suffix, openTarget),
				f.measure(exchanges(direct, size(1000, 10))).row("Request/response, 1,000 connections in turn"+suffix, openTarget),
				f.measure(bulk).row("Bulk throughput"+suffix, openTarget))
		})
	}
	return rows
}

func newConnections(t lab.T) (rows []row) {
	layouts := size(
		[]layout{{1, clientEnd}, {10, clientEnd}, {100, clientEnd}, {1000, clientEnd}, {10000, clientEnd}, {1000, serverEnd}, {1000, bothEnds}},
		[]layout{{1, clientEnd}, {10, clientEnd}, {10, serverEnd}})
	var points []point
	for _, l := range layouts {
		lab.Scope(t, func(t lab.T) {
			r := newField(t, l).measure(shortConnections)
			rows = append(rows, r.row(fmt.Sprintf("New connections, %s; enforced on %s", plural(l.policies, "policy", "policies"), l.enforced), newTarget))
			if l.enforced == clientEnd {
				points = append(points, point{l.policies, r})
			}
		})
	}
	if *chartFile != "" && !t.Failed() {
		must.NoError(t, writeChart(*chartFile, points))
	}
	return rows
}

func plural(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprint(thousands(n), " ", many)
}
