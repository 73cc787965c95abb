package clusterpolicy_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// resolveAndConnect repeats a lookup until its address takes a connection, since a short TTL can pass first on a busy machine.
func (n *internet) resolveAndConnect(client *lab.Pod, lookUp func() []netip.Addr) (addrs []netip.Addr) {
	n.T.Helper()
	must.Eventually(n.T, func() error {
		addrs = lookUp()
		conn, err := lab.Probe{From: client, To: addrs[0], Port: https, Wait: must.Scale(2 * time.Second)}.Hold()
		if err != nil {
			return err
		}
		return conn.Close()
	})
	return addrs
}

func TestAClientThatCachesAnAliasNeedOnlyLookUpItsTarget(t *testing.T) {
	n, client := withClient(onOnePath(t, "--dns-min-ttl=0"))
	sibling := n.Pod("sibling", "app=client")
	n.fresh(client, "api.allowed.example", "edge.cdn.test", "lb.cdn.test")

	n.publish(2, 1, "lb.cdn.test")
	target := func() []netip.Addr { return n.resolveAt(clusterIPs, client, "udp", "lb.cdn.test") }
	addrs := n.resolveAndConnect(client, target)
	n.ExpectSoon(n.shut(client, addrs...))
	n.resolveAndConnect(client, target)

	// The middle of the chain comes to lead elsewhere.
	addrs = n.fresh(client, "edge.cdn.test", "lb2.cdn.test")
	n.Expect(n.open(client, addrs...), n.open(client, n.fresh(client, "lb2.cdn.test")...))
	n.explains("allow", client, addrs[0], https, "by-name", "api.allowed.example")
	n.Expect(n.shut(sibling, n.fresh(sibling, "lb2.cdn.test")...), n.shut(client, n.fresh(client, "other.cdn.test")...))

	n.Node.Kill()
	n.Node.Start()
	n.Expect(n.open(client, n.fresh(client, "lb2.cdn.test")...))

	n.allowNames("other.example")
	n.Expect(n.shut(client, n.fresh(client, "lb2.cdn.test")...))
}

func TestAnAddressEndsWithTheAliasThatAllowedIt(t *testing.T) {
	n, client := withClient(onOnePath(t, "--dns-min-ttl=0"))
	n.publish(3, 1, "api.allowed.example", "lb.cdn.test")
	addrs := n.resolveAndConnect(client, func() []netip.Addr {
		n.resolveAt(clusterIPs, client, "udp", "api.allowed.example")
		return n.fresh(client, "lb.cdn.test")
	})
	n.ExpectSoon(n.shut(client, addrs...))
	n.Expect(n.shut(client, n.fresh(client, "lb.cdn.test")...))
}

func TestADeletedJournalComesBack(t *testing.T) {
	n, client := withClient(onOnePath(t))
	known := n.fresh(client, "api.allowed.example", "lb.cdn.test")
	journal := filepath.Join(n.Node.RunDir, "names.jsonl")
	must.NoError(t, os.Remove(journal))
	must.Eventually(t, func() error {
		_, err := os.Stat(journal)
		return err
	})
	n.Node.Kill()
	n.Node.Start()
	n.Expect(n.open(client, known...), n.open(client, n.fresh(client, "lb.cdn.test")...))
}
