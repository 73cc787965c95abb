package main

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// The contenders. The control is a second site without policy, and shows what the method cannot tell apart.
const (
	noPolicy = iota
	control
	latch
	emptyPrograms
	kubeRouter
	nftables
)

var newSites = []func(lab.T, layout) *site{openSite, openSite, latchSite, idleSite, kubeRouterRules, nftablesSite}

// A field is one layout for each contender.
type field struct {
	t     lab.T
	sites []*site
	// These listen in each site's server, and in its client.
	servers, clients []listener
}

func newField(t lab.T, l layout) field {
	f := field{t: t}
	for _, newSite := range newSites {
		s := newSite(t, l)
		f.sites = append(f.sites, s)
		f.servers, f.clients = append(f.servers, listen(t, s.server, s.direct(lab.IPv4))), append(f.clients, listen(t, s.client, s.at(s.client, lab.IPv4)))
	}
	return f
}

// A route is where a site's client connects to.
type route func(f field, i int) (listener, netip.AddrPort)

func direct(f field, i int) (listener, netip.AddrPort) {
	return f.servers[i], f.sites[i].direct(lab.IPv4)
}
func service(f field, i int) (listener, netip.AddrPort) { return f.servers[i], clusterIP }
func hairpin(f field, i int) (listener, netip.AddrPort) { return f.clients[i], hairpinIP }

// A workload returns one round's traffic.
type workload func(t lab.T, from *lab.Pod, l listener, to netip.AddrPort) contender

// rates are ratios to the rate under no policy, by contender.
type rates struct {
	churning, atRest []sample
	// own is what Latch's programs take beyond empty ones, in nanoseconds for each packet of the client.
	own float64
}

func (f field) measure(w workload, r route) (found rates) {
	lab.Scope(f.t, func(t lab.T) {
		var contenders []contender
		for i, s := range f.sites {
			l, to := r(f, i)
			contenders = append(contenders, w(t, s.client, l, to))
		}
		const rounds = 401
		s, run := f.sites[latch], contenders[latch]
		found.atRest = ratios(race(t, rounds, contenders...))
		var costs []sample
		churn(changesPerSecond, s.cluster, s.api.Write, func() { costs = race(t, rounds, contenders...) })
		found.churning = ratios(costs)

		must.NoError(t, run.in.Do(func() error { return orNothing(run.before) }))
		before := packetsOf(t, s.client)
		must.NoError(t, run.in.Do(run.work))
		found.own = costs[emptyPrograms].median() * (costs[latch].over(costs[emptyPrograms]).median() - 1) / (packetsOf(t, s.client) - before)
		must.NoError(t, orNothing(run.after))
	})
	return found
}

func ratios(costs []sample) (all []sample) {
	for _, cost := range costs {
		all = append(all, costs[noPolicy].over(cost))
	}
	return all
}

func packetsOf(t lab.T, pod *lab.Pod) (count float64) {
	must.NoError(t, pod.Link("eth0", func(l netlink.Link) error {
		count = float64(l.Attrs().Statistics.RxPackets + l.Attrs().Statistics.TxPackets)
		return nil
	}))
	return count
}

func (r rates) of(contender int) float64 { return r.churning[contender].median() }

func (r rates) row(measure string, goal func(rates) target) row {
	if r.churning == nil {
		return row{measure: measure}
	}
	return row{
		measure,
		fmt.Sprintf("%s ±%.3f; at rest %.3f; %.0f ns a packet", r.churning[latch].spread(3), r.churning[latch].interval(), r.atRest[latch].median(), r.own),
		fmt.Sprintf("empty programs %.3f; kube-router %.3f; nftables %.3f; control %.3f", r.of(emptyPrograms), r.of(kubeRouter), r.of(nftables), r.of(control)),
		goal(r),
	}
}

func nearEmpty(r rates) target {
	return target{"empty − 0.01", r.of(latch) >= r.of(emptyPrograms)-0.01}
}

func above(limit float64) func(rates) target {
	return func(r rates) target { return atLeast(r.of(latch), limit) }
}

func aheadOfPeer(r rates) target {
	return target{"≥ 0.95 and kube-router", r.of(latch) >= max(0.95, r.of(kubeRouter))}
}

func noGoal(rates) target { return target{} }

// repeating takes a few steps before the timed ones, since the other contenders have had the CPU's caches.
func repeating(from *lab.Pod, count int, step func(int) error) contender {
	return contender{in: from.Host, before: times(count/4, step), work: times(count, step)}
}

// exchanges sends one byte each way.
func exchanges(t lab.T, from *lab.Pod, l listener, to netip.AddrPort) contender {
	c, message := l.hold(t, from, to), make([]byte, 1)
	return repeating(from, 50, func(int) error { return c.exchange(message) })
}

func bulk(t lab.T, from *lab.Pod, l listener, to netip.AddrPort) contender {
	c, block := l.hold(t, from, to), make([]byte, 64<<10)
	return repeating(from, 20, func(int) error { return carry(c.client, c.server, block) })
}

// quietExchanges has one exchange on each of 10,000 connections in turn, 50 in a round.
func quietExchanges(t lab.T, from *lab.Pod, l listener, to netip.AddrPort) contender {
	const batch = 50
	queue, held, message := newSocketQueue(t), make([]connection, batch), make([]byte, 1)
	must.NoError(t, from.Do(times(size(10_000, 100)/batch, func(int) error {
		err := times(batch, func(i int) (err error) { held[i], err = l.connect(to); return err })()
		if err != nil {
			return err
		}
		return queue.push(held)
	})))
	return contender{
		in: from.Host, before: func() error { return queue.pop(held) }, after: func() error { return queue.push(held) },
		work: times(batch, func(i int) error { return held[i].exchange(message) }),
	}
}

// shortConnections carry one request and close.
func shortConnections(_ lab.T, from *lab.Pod, l listener, to netip.AddrPort) contender {
	message := make([]byte, 1)
	return repeating(from, 20, func(int) error {
		c, err := l.connect(to)
		if err != nil {
			return err
		}
		defer c.close()
		return c.exchange(message)
	})
}

func openConnections(t lab.T) (rows []row) {
	lab.Scope(t, func(t lab.T) {
		f := newField(t, layout{size(1000, 3), bothEnds})
		rows = append(rows,
			f.measure(exchanges, direct).row("Request/response, both pods enforced", nearEmpty),
			f.measure(exchanges, service).row("The same, through a Service", nearEmpty),
			f.measure(bulk, direct).row("Bulk, both pods enforced", nearEmpty),
			f.measure(quietExchanges, direct).row("Request/response on 10,000 quiet connections", above(0.95)),
			f.measure(exchanges, hairpin).row("Request/response, hairpin", noGoal),
			f.measure(shortConnections, hairpin).row("New connections, hairpin", noGoal))
	})
	lab.Scope(t, func(t lab.T) {
		f := newField(t, layout{size(1000, 3), unselected})
		rows = append(rows,
			f.measure(exchanges, service).row("Request/response, a pod that no policy selects", nearEmpty),
			f.measure(shortConnections, service).row("New connections, a pod that no policy selects", nearEmpty))
	})
	return rows
}

func newConnections(t lab.T) (rows []row) {
	layouts := size(
		[]layout{{1, clientEnd}, {10, clientEnd}, {100, clientEnd}, {1000, clientEnd}, {10000, clientEnd}, {1000, serverEnd}, {1000, bothEnds}},
		[]layout{{1, clientEnd}, {10, clientEnd}})
	var points []point
	for _, l := range layouts {
		lab.Scope(t, func(t lab.T) {
			r, goal := newField(t, l).measure(shortConnections, service), aheadOfPeer
			if l.enforced == bothEnds {
				goal = above(0.92)
			}
			rows = append(rows, r.row(fmt.Sprintf("New connections, %s, %s enforced", plural(l.policies, "policy", "policies"), l.enforced), goal))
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
