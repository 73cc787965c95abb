package clusterpolicy_test

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func TestAnOpenConnectionOutlivesTheTTL(t *testing.T) {
	n, client := withClient(onOnePath(t, "--dns-min-ttl=0"))
	n.publish(2, 1, "brief.allowed.example")
	var addrs []netip.Addr
	var conns []*lab.Conn
	for _, server := range clusterIPs {
		// On a busy machine the TTL can pass before the connection starts.
		must.Eventually(t, func() error {
			addr := n.ask(lookup{client, "udp", server, lab.FamilyOf(server), "brief.allowed.example"})[0]
			conn, err := lab.Probe{From: client, To: addr, Port: https, Wait: must.Scale(5 * time.Second)}.Hold()
			if err == nil {
				addrs, conns = append(addrs, addr), append(conns, conn)
			}
			return err
		})
	}
	onlyOpenOnesPass := func(when string) {
		t.Helper()
		for _, conn := range conns {
			if err := conn.Alive(); err != nil {
				t.Fatalf("%s, the connection died: %v", when, err)
			}
		}
		n.Expect(n.shut(client, addrs...))
	}

	n.ExpectSoon(n.shut(client, addrs...))
	onlyOpenOnesPass("after the TTL")
	n.explains("deny", client, addrs[0], https)
	n.allowNames("*.allowed.example", "other.example")
	onlyOpenOnesPass("after an edit of the policy")
	n.exceedQuota(client)
	onlyOpenOnesPass("after a trim")
	n.Node.Kill()
	n.Node.Start()
	onlyOpenOnesPass("after a restart")

	n.allowNames("other.example")
	lab.ExpectCut(n.T, n.world, conns...)
}

func TestTheMinimumTTLCoversClientsThatCache(t *testing.T) {
	n, client := withClient(onOnePath(t, "--dns-min-ttl=1h"))
	n.publish(0, 1, "uncached.allowed.example")
	addrs := n.resolveAt(clusterIPs, client, "udp", "uncached.allowed.example")
	// An address learned later, under no minimum, shows when the first would have ended.
	n.Node.Restart("--dns-min-ttl=0")
	n.publish(0, 1, "later.allowed.example")
	later := n.resolveAt(clusterIPs, client, "udp", "later.allowed.example")
	n.ExpectSoon(n.shut(client, later...))
	n.Expect(n.open(client, addrs...))
}

const podLimit = 4096

// exceedQuota has a pod resolve twice its limit of addresses, and returns once a trim has removed some.
func (n *internet) exceedQuota(client *lab.Pod) (oldest netip.Addr) {
	n.T.Helper()
	const count = 512
	for i := range 2 * podLimit / count {
		n.publish(longTTL, count, "many.allowed.example")
		addrs := n.ask(lookup{client, "tcp", clusterIPs[0], lab.IPv4, "many.allowed.example"})
		if i == 0 {
			oldest = addrs[0]
		}
		// The map holds other pods' few addresses too.
		if rows := n.learned(); rows > podLimit+len(lab.Families) {
			n.T.Fatalf("the kernel holds %d learned addresses", rows)
		}
	}
	must.Eventually(n.T, func() error {
		if rows := n.learned(); rows < podLimit/2 || rows > podLimit*3/4+len(lab.Families) {
			return fmt.Errorf("the kernel holds %d learned addresses", rows)
		}
		return nil
	})
	return oldest
}

// learned counts the kernel's rows in one call, since the daemon may be changing them.
func (n *internet) learned() int {
	n.T.Helper()
	m, err := ebpf.LoadPinnedMap(filepath.Join(n.Node.BPFDir, "v1/maps/names"), nil)
	must.NoError(n.T, err)
	defer m.Close()
	keys, values := make([][32]byte, 4*podLimit), make([][16]byte, 4*podLimit)
	count, err := m.BatchLookup(new(ebpf.MapBatchCursor), keys, values, nil)
	if count == 0 {
		n.T.Fatalf("read the learned addresses: %v", err)
	}
	return count
}

func TestAPodThatLearnsTooMuchLosesOnlyItsOwnOldestAddresses(t *testing.T) {
	n, client := withClient(onOnePath(t))
	sibling := n.Pod("sibling", "app=client")
	siblings := n.fresh(sibling, "api.allowed.example")
	oldest := n.exceedQuota(client)
	n.Expect(n.shut(client, oldest), n.open(sibling, siblings...), n.open(client, n.fresh(client, "new.allowed.example")...))
}

func TestDNSAndKnownAddressesOutlastTheDaemon(t *testing.T) {
	onEachPath(t, func(t *testing.T, c *cluster) {
		n, client := withClient(c)
		known := n.fresh(client, "known.allowed.example")
		meanwhile := func() []netip.Addr {
			t.Helper()
			addrs := append(n.freshAt(clusterIPs, client, "udp", "udp.allowed.example"), n.freshAt(clusterIPs, client, "tcp", "tcp.allowed.example")...)
			n.Expect(n.open(client, known...), n.shut(client, addrs...))
			return addrs
		}

		for _, end := range []func(){n.Node.Kill, n.Node.Stop} {
			end()
			meanwhile()
			n.Node.Start()
			n.Expect(n.open(client, known...), n.open(client, n.fresh(client, "new.allowed.example")...))
		}

		must.NoError(t, n.Node.Daemon.Signal(syscall.SIGSTOP))
		// Answers wait until its lease has run out.
		time.Sleep(2 * time.Second)
		must.Eventually(t, func() error {
			_, err := lookup{client, "udp", clusterIPs[0], lab.IPv4, "known.allowed.example"}.run(lab.Silence())
			return err
		})
		missed := meanwhile()
		must.NoError(t, n.Node.Daemon.Signal(syscall.SIGCONT))
		n.ExpectSoon(n.open(client, missed[:len(lab.Families)]...))
		// Answers wait for it again once it has caught up.
		must.Eventually(t, func() error { return lab.Verify(n.open(client, n.fresh(client, "new.allowed.example")...)) })
	})
}

// It hides a device from this process's own mount namespace, so it must not run in parallel.
func TestWithoutItsTapTheDaemonSaysSoAndDNSFlows(t *testing.T) {
	n, client := withClient(newCluster(t, lab.NodeConfig{}))
	known := n.fresh(client, "known.allowed.example")
	reported := func(want bool) {
		t.Helper()
		must.Eventually(t, func() error {
			if problems := n.Node.Status().Problems; strings.Contains(fmt.Sprint(problems), "/dev/net/tun") != want {
				return fmt.Errorf("the problems are %q", problems)
			}
			return nil
		})
	}
	must.NoError(t, unix.Mount("tmpfs", "/dev/net", "tmpfs", 0, ""))
	reveal := sync.OnceValue(func() error { return unix.Unmount("/dev/net", 0) })
	t.Cleanup(func() { must.NoError(t, reveal()) })
	must.NoError(t, n.Node.Link("latch-dns0", netlink.LinkDel))
	reported(true)
	n.Expect(n.open(client, known...), n.shut(client, n.fresh(client, "missed.allowed.example")...))

	must.NoError(t, reveal())
	reported(false)
	n.Expect(n.open(client, n.fresh(client, "new.allowed.example")...))
}

func TestNamesAreLearnedWhileEnforcementIsOff(t *testing.T) {
	n, client := withClient(onOnePath(t))
	run := func(command string) {
		if out := n.Node.Subcommand(command); out.Code != 0 {
			t.Fatalf("latchd %s: %s", command, out)
		}
	}
	run("disable")
	listed, unmatched := n.fresh(client, "api.allowed.example"), n.fresh(client, "unmatched.example")
	run("enable")
	n.ExpectSoon(n.open(client, listed...), n.shut(client, unmatched...))
}
