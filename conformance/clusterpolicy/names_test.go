package clusterpolicy_test

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// withClient adds a pod that may reach the names under allowed.example.
func withClient(c *cluster) (*internet, *lab.Pod) {
	n := newInternet(c)
	n.allowNames("*.allowed.example")
	return n, n.Pod("client", "app=client")
}

func TestTheFirstSYNAfterAnAnswerPasses(t *testing.T) {
	onEachPath(t, func(t *testing.T, c *cluster) {
		n, client := withClient(c)
		servers := slices.Concat(clusterIPs, n.replicas[0].Addrs)
		for i := range 1000 {
			l := lookup{client, []string{"udp", "tcp"}[i%2], servers[i/4%4], lab.Families[i/2%2], fmt.Sprintf("host%d.allowed.example", i)}
			n.publish(longTTL, 1, l.name)
			if err := lab.Verify(n.open(client, n.ask(l)...)); err != nil {
				t.Fatalf("attempt %d, after asking %s over %s: %v", i, l.server, l.network, err)
			}
		}
		n.Expect(n.shut(client, n.fresh(client, "unmatched.example")...))
	})
}

func TestEveryAddressOfALargeAnswerCounts(t *testing.T) {
	onEachPath(t, func(_ *testing.T, c *cluster) {
		n, client := withClient(c)
		n.checkLargeAnswers(client, clusterIPs)
		n.checkLargeAnswers(client, n.replicas[0].Addrs)
	})
}

// checkLargeAnswers asks for answers that take three or more fragments, or segments.
func (n *internet) checkLargeAnswers(client *lab.Pod, servers []netip.Addr) {
	n.T.Helper()
	const count = 200
	for _, network := range []string{"udp", "tcp"} {
		for _, server := range servers {
			n.publish(longTTL, count, "large.allowed.example")
			addrs := n.ask(lookup{client, network, server, lab.FamilyOf(server), "large.allowed.example"})
			if err := lab.Verify(n.open(client, addrs[count-1], addrs[count/2], addrs[0])); err != nil {
				n.T.Fatalf("after asking %s over %s: %v", server, network, err)
			}
		}
	}
}

func TestWhichNamesMatch(t *testing.T) {
	n := newInternet(onOnePath(t))
	n.allowNames("exact.example", "*.wild.example.")
	client := n.Pod("client", "app=client")
	var expectations []lab.Expectation
	for chain, allowed := range map[string]bool{
		"exact.example":                               true,
		"one.wild.example":                            true,
		"two.labels.wild.example":                     true,
		"MiXeD.WiLd.ExAmPlE":                          true,
		"www.wild.example edge.cdn.test pop.cdn.test": true,
		"shop.test alias.wild.example lb.cdn.test":    true,
		"vanity.test target.wild.example":             true,
		"sub.exact.example":                           false,
		"wild.example":                                false,
		"notwild.example":                             false,
		"exact.example.test":                          false,
		"other.test other.cdn.test":                   false,
	} {
		expect := n.shut
		if allowed {
			expect = n.open
		}
		addrs := n.fresh(client, strings.Fields(chain)...)
		t.Logf("%s: %v", chain, addrs)
		expectations = append(expectations, expect(client, addrs...))
	}
	n.Expect(expectations...)
}

func TestAnAnswerOpensOnlyItsRulesPortsAndOnlyForItsPod(t *testing.T) {
	n, client := withClient(onOnePath(t))
	sibling := n.Pod("sibling", "app=client")
	addrs := n.fresh(client, "api.allowed.example")
	n.Expect(n.open(client, addrs...), n.shut(sibling, addrs...), deny(client, n.world, tcp(80), udp(443), lab.Ping).Via(0, addrs...))
	for _, addr := range addrs {
		n.explains("allow", client, addr, https, "by-name", "api.allowed.example")
		n.explains("deny", client, addr, tcp(80), "the-rest")
		n.explains("deny", sibling, addr, https, "the-rest")
	}

	n.ClusterPolicy("block", `tier: Admin, priority: 1, subject: `+app("client")+`, egress: [{action: Deny, to: [{networks: [198.18.0.0/15]}]}]`)
	n.Expect(n.shut(client, addrs[0]), n.open(client, addrs[1]))
	n.Remove("block.yaml")

	must.NoError(t, client.Delete())
	again := lab.Spec("client", "app=client")
	again.Addrs = client.Addrs
	namesake := n.Node.AddPod(again)
	n.Expect(n.shut(namesake, addrs...))
	n.Expect(n.open(namesake, n.resolveAt(clusterIPs, namesake, "udp", "api.allowed.example")...))
}

func TestByDefaultOnlyTheClustersDNSPodsAreTrusted(t *testing.T) {
	n, client := withClient(onOnePath(t))
	impostor, neighbour := n.Pod("impostor", "k8s-app=kube-dns"), n.Pod("kube-system/neighbour")
	var untrusted []netip.Addr
	for _, host := range []*lab.Host{impostor.Host, neighbour.Host, n.world, n.Node.Host} {
		n.zone.Serve(n.T, host)
		for _, network := range []string{"udp", "tcp"} {
			untrusted = append(untrusted, n.freshAt(host.Addrs, client, network, "api.allowed.example")...)
		}
	}
	far := n.AddNode(lab.NodeConfig{NoLatch: true, NoDaemon: true}).AddPod(lab.Spec("kube-system/far", "k8s-app=kube-dns"))
	n.zone.Serve(n.T, far.Host)
	n.serve(n.Node, 53, far)
	trusted := n.fresh(client, "api.allowed.example")
	n.serve(n.Node, 53, impostor)
	untrusted = append(untrusted, n.fresh(client, "api.allowed.example")...)
	n.Expect(n.shut(client, untrusted...), n.open(client, trusted...))
}

func TestTheOperatorChoosesTheResolvers(t *testing.T) {
	n, client := withClient(onOnePath(t))
	n.zone.Serve(n.T, n.world)
	n.zone.Serve(n.T, n.Node.Host)
	n.Node.Restart(fmt.Sprintf("--trusted-resolvers=198.51.100.0/24,2001:db8::7,%s,%s,%s,%s",
		clusterIPs[0], clusterIPs[1], n.Node.Addrs[0], n.Node.Addrs[1]))
	for _, servers := range [][]netip.Addr{n.world.Addrs, clusterIPs, n.Node.Addrs} {
		n.checkLargeAnswers(client, servers)
	}
	// A tenant that takes over a trusted address gains nothing.
	impostor := n.Pod("impostor")
	n.zone.Serve(n.T, impostor.Host)
	n.serve(n.Node, 53, impostor)
	n.Expect(n.shut(client, n.fresh(client, "api.allowed.example")...))
	// The list takes the place of the default.
	n.Expect(n.shut(client, n.freshAt(n.replicas[0].Addrs, client, "udp", "api.allowed.example")...))
}

// The daemon gets a few copies of other pods' answers, to name their records.
func TestOtherPodsAnswersNeverWaitForTheDaemon(t *testing.T) {
	n, client := withClient(onOnePath(t))
	n.Policy("isolated", `podSelector: {matchLabels: {app: isolated}}, egress: [{ports: [{protocol: UDP, port: 53}, {port: 53}]}]`)
	free, isolated := n.Pod("free"), n.Pod("isolated", "app=isolated")
	frames := func() (count uint64) {
		must.NoError(t, n.Node.Link("latch-dns0", func(tap netlink.Link) error {
			count = tap.Attrs().Statistics.TxPackets
			return nil
		}))
		return count
	}
	const rounds, copiesPerSecond = 200, 128
	n.fresh(client, "api.allowed.example")
	must.NoError(t, unix.Kill(n.Node.Daemon.Pid, unix.SIGSTOP))
	resume := sync.OnceFunc(func() { must.NoError(t, unix.Kill(n.Node.Daemon.Pid, unix.SIGCONT)) })
	defer resume()
	before, start := frames(), time.Now()
	for range rounds {
		for _, network := range []string{"udp", "tcp"} {
			n.freshAt(clusterIPs, free, network, "api.allowed.example")
			n.freshAt(clusterIPs, isolated, network, "api.allowed.example")
		}
	}
	resume()
	// A long stop has cost the daemon its lease, and until it renews that, answers do not wait.
	must.Eventually(t, func() error { return lab.Verify(n.open(client, n.fresh(client, "api.allowed.example")...)) })
	if got, most := frames()-before, 2*copiesPerSecond*(2+time.Since(start).Seconds()); float64(got) > most {
		t.Errorf("the daemon read %d frames, want at most %.0f", got, most)
	}
}

func TestAConnectionFromPort53IsEvaluatedLikeAnyOther(t *testing.T) {
	n, client := withClient(onOnePath(t))
	var conns []*lab.Conn
	for _, port := range []lab.Port{tcp(80), udp(80)} {
		lab.Serve(t, client, port)
		for _, addr := range client.Addrs {
			conn, err := lab.Probe{From: n.world, To: addr, Port: port, SourcePort: 53}.Hold()
			must.NoError(t, err)
			conns = append(conns, conn)
		}
	}
	n.Policy("closed", `podSelector: {}`)
	lab.ExpectCut(n.T, client, conns...)
}

// A resolver sends its A and AAAA queries back to back from one socket, so both
// can be on their way, to different replicas, before either has a flow.
func TestPairedLookupsLoseNoMoreThanWithoutLatch(t *testing.T) {
	onEachPath(t, func(t *testing.T, c *cluster) {
		n, client := withClient(c)
		n.Policy("ingress-only", `podSelector: {}`)
		plain := n.AddNode(lab.NodeConfig{Primary: c.Config.Primary, NoLatch: true, NoDaemon: true})
		without := n.lostLookups(plain.AddPod(lab.Spec("plain")), n.clusterDNS(plain))
		if without == tooManyLost {
			t.Fatal("the kernel loses lookups without Latch, which leaves nothing to compare")
		}
		with := n.lostLookups(client, n.replicas)
		t.Logf("%d lookups were lost or late, and %d without Latch", with, without)
		if with > without {
			t.Fail()
		}
	})
}

const tooManyLost = 3

func (n *internet) lostLookups(client *lab.Pod, replicas []*lab.Pod) (lost int) {
	for i := 0; i < 1000 && lost < tooManyLost; i++ {
		if i%10 < len(lab.Families) {
			n.forgetNeighbours(client.Node.Host, client.Host, replicas[0].Host, replicas[1].Host)
		}
		l := lookup{from: client, network: "udp", server: clusterIPs[i%2], name: fmt.Sprintf("host%d.allowed.example", i)}
		n.publish(longTTL, 1, l.name)
		conn, err := l.dial()
		must.NoError(n.T, err)
		for _, l.family = range lab.Families {
			must.NoError(n.T, l.send(conn))
		}
		// A resolver waits five seconds before it asks again.
		deadline := time.Now().Add(must.Scale(5 * time.Second))
		first, err1 := receive(conn, time.Until(deadline))
		second, err2 := receive(conn, time.Until(deadline))
		conn.Close()
		err = errors.Join(err1, err2)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			lost++
			continue
		}
		must.NoError(n.T, err)
		if i%10 < len(lab.Families) {
			must.NoError(n.T, lab.Verify(n.open(client, first[0], second[0])))
		}
	}
	return lost
}

func (c *cluster) forgetNeighbours(hosts ...*lab.Host) {
	for _, host := range hosts {
		must.NoError(c.T, host.Do(func() error {
			neighbours, err := netlink.NeighList(0, netlink.FAMILY_ALL)
			for _, neighbour := range neighbours {
				if neighbour.State != netlink.NUD_NOARP {
					_ = netlink.NeighDel(&neighbour) // it may have gone by itself
				}
			}
			return err
		}))
	}
}

// BenchmarkLookup measures what holding adds to a UDP lookup through the Service.
func BenchmarkLookup(b *testing.B) {
	n, client := withClient(newCluster(b, lab.NodeConfig{}))
	free := n.Pod("free")
	for _, c := range []struct {
		name, domain string
		from         *lab.Pod
		newAddress   bool
	}{
		{"no rule", "api.allowed.example", free, false},
		{"unmatched name", "unmatched.example", client, false},
		{"known address", "api.allowed.example", client, false},
		{"new address", "api.allowed.example", client, true},
	} {
		b.Run(c.name, func(b *testing.B) {
			l := lookup{c.from, "udp", clusterIPs[0], lab.IPv4, c.domain}
			n.publish(longTTL, 1, l.name)
			conn, err := l.dial()
			must.NoError(b, err)
			defer conn.Close()
			var times []time.Duration
			for b.Loop() {
				if c.newAddress {
					n.publish(longTTL, 1, l.name)
				}
				start := time.Now()
				must.NoError(b, l.send(conn))
				_, err := receive(conn, must.Patience())
				must.NoError(b, err)
				times = append(times, time.Since(start))
				// Past a pod's rate, answers would not be held at all.
				time.Sleep(time.Millisecond)
			}
			slices.Sort(times)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(times[len(times)/2].Microseconds()), "median-µs")
			b.ReportMetric(float64(times[len(times)*99/100].Microseconds()), "p99-µs")
		})
	}
}
