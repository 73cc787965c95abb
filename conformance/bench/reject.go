package main

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/proxy"
	"github.com/latch-policy/latch/internal/must"
)

// refusals times connections that are rejected: in and out, directly and through a Service, over TCP and UDP, in both families.
func refusals(t lab.T) (rows []row) {
	for _, hooks := range []struct {
		name  string
		flags []string
	}{{"tcx and netfilter", nil}, {"clsact and xt_bpf", lab.OldHooks}} {
		c := lab.NewCluster(t, lab.NodeConfig{Flags: append([]string{"--deny-action=reject"}, hooks.flags...)})
		closed, free := c.Pod("closed", "app=closed"), c.Pod("free")
		c.Policy("closed", `podSelector: {matchLabels: {app: closed}}, policyTypes: [Ingress, Egress]`)
		frontends := []netip.Addr{clusterIP.Addr(), netip.MustParseAddr("fd00:96::10")}
		var services []proxy.Service
		var probes []lab.Probe
		for i, pods := range [][2]*lab.Pod{{closed, free}, {free, closed}} {
			number := uint16(80 + i)
			services = append(services, proxy.TCPAndUDP(lab.At(number, frontends...), lab.At(number, pods[1].Addrs...))...)
			for _, port := range []lab.Port{lab.TCP(number), lab.UDP(number)} {
				lab.Serve(t, pods[1], port)
				for _, to := range append(frontends, pods[1].Addrs...) {
					probes = append(probes, lab.Probe{From: pods[0], To: to, Port: port})
				}
			}
		}
		must.NoError(t, c.Node.Do(func() error { return proxy.Sync(proxy.IPTables, services) }))
		var took sample
		for i := range size(20, 2) * len(probes) {
			probe, began := probes[i%len(probes)], time.Now()
			if got := probe.Run(); got.Outcome != lab.Refused {
				t.Fatalf("%s: %+v", probe, got)
			}
			if i >= len(probes) { // the first of each waits for neighbour discovery
				took = append(took, time.Since(began).Seconds()*1000)
			}
			time.Sleep(15 * time.Millisecond) // under the limit on refusals
		}
		rows = append(rows, row{
			measure: fmt.Sprintf("A rejected connection fails, on %d paths with %s", len(probes), hooks.name),
			latch:   fmt.Sprintf("median %.1f ms, at most %.1f", took.median(), took.quantile(1)), target: atMost(took.quantile(1), 50, "ms"),
		})
	}
	return rows
}
