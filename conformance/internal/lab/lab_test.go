package lab_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var everyProtocol = []lab.Port{lab.TCP(80), lab.UDP(80), lab.SCTP(80), lab.Ping}

func plainNode(l *lab.Lab, primary lab.Primary) *lab.Node {
	return l.AddNode(lab.NodeConfig{Primary: primary, NoLatch: true, NoDaemon: true})
}

func blackhole(t *testing.T, on *lab.Host, addrs []netip.Addr) {
	t.Helper()
	for _, addr := range addrs {
		route := &netlink.Route{Dst: lab.IPNet(netip.PrefixFrom(addr, addr.BitLen())), Type: unix.RTN_BLACKHOLE}
		if err := on.Do(func() error { return netlink.RouteReplace(route) }); err != nil {
			t.Fatal(err)
		}
	}
}

func TestEveryHostReachesEveryOther(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	routed, bridged := plainNode(l, lab.PTP), plainNode(l, lab.Bridge)
	hosts := []lab.Peer{
		routed, bridged, l.AddOutside("198.51.100.7", "2001:db8::7"),
		routed.AddPod(lab.PodSpec{Name: "a"}), routed.AddPod(lab.PodSpec{Name: "b"}),
		bridged.AddPod(lab.PodSpec{Name: "c"}), bridged.AddPod(lab.PodSpec{Name: "d"}),
	}
	for _, from := range hosts {
		for _, to := range hosts {
			lab.Expect(t, lab.Allow(from, to, everyProtocol...))
		}
	}
}

func TestProbesTellOutcomesApart(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	pod := plainNode(l, lab.PTP).AddPod(lab.PodSpec{Name: "a"})
	far := l.AddOutside("198.51.100.7", "2001:db8::7")
	lab.Expect(t, lab.Refuse(pod, far, lab.TCP(81), lab.UDP(81)))

	held := lab.Hold(t, far, pod, lab.IPv6, lab.TCP(80))
	if sources := lab.Serve(t, pod, lab.TCP(80)).Sources(); len(sources) != 1 || sources[0].Addr() != far.Addr(lab.IPv6) {
		t.Errorf("sources = %v, want one from %s", sources, far.Addr(lab.IPv6))
	}

	blackhole(t, l.Router, far.Addrs)
	lab.Expect(t, lab.Deny(pod, far, everyProtocol...))
	if held.Echo(lab.Silence()) == nil {
		t.Error("a held connection echoes across a black hole")
	}
	// The other way only the answers are lost, which must not pass for a denial.
	err := lab.Verify(lab.Deny(far, pod, everyProtocol...))
	if err == nil || strings.Count(err.Error(), "the packet arrived") != 2*len(everyProtocol) {
		t.Errorf("got %v, want every probe's arrival reported", err)
	}
}

func TestPodsGetTheAddressesAskedFor(t *testing.T) {
	t.Parallel()
	node := plainNode(lab.New(t), lab.PTP)
	want := []netip.Addr{netip.MustParseAddr("10.244.1.77"), netip.MustParseAddr("fd00:244:1::77")}
	for range 2 {
		pod := node.AddPod(lab.PodSpec{Name: "a", Addrs: want})
		if !slices.Equal(pod.Addrs, want) {
			t.Errorf("addresses = %v, want %v", pod.Addrs, want)
		}
		if err := pod.Delete(); err != nil {
			t.Fatal(err)
		}
	}
}

// A retry that the lab itself caused would be blamed on Latch.
func TestNewPodsNeedNoRetry(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	for _, node := range []*lab.Node{plainNode(l, lab.PTP), plainNode(l, lab.Bridge)} {
		server := node.AddPod(lab.PodSpec{Name: node.Name})
		var wg sync.WaitGroup
		for i := range 20 {
			pod := node.NewPod(lab.PodSpec{Name: fmt.Sprint(node.Name, "-", i)})
			wg.Go(func() {
				if err := pod.Add(); err != nil {
					t.Error(err)
					return
				}
				lab.Expect(t, lab.Allow(pod, server, lab.TCP(80), lab.UDP(80)).FirstTime())
			})
		}
		wg.Wait()
	}
}
