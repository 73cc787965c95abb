package packets

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// addSecondVeth gives a sandbox a veth whose addresses no CNI result lists, and routes a host through it.
func addSecondVeth(t *testing.T, l *lab.Lab, pod *lab.Pod, reaching *lab.Host) []netip.Addr {
	t.Helper()
	must.NoError(t, lab.Veth(pod.Node, "second0", pod, "v4if0"))
	var addrs []netip.Addr
	for _, cidr := range []string{"100.64.0.1/24", "fd00:64::1/64"} {
		gateway := netip.MustParsePrefix(cidr)
		addr, f := gateway.Addr().Next(), lab.FamilyOf(gateway.Addr())
		must.NoError(t, pod.Node.AddAddr("second0", gateway))
		must.NoError(t, pod.AddAddr("v4if0", netip.PrefixFrom(addr, gateway.Bits())))
		must.NoError(t, pod.AddRoute(alone(reaching.Addr(f)), gateway.Addr()))
		must.NoError(t, l.Router.AddRoute(gateway.Masked(), pod.Node.Addr(f)))
		addrs = append(addrs, addr)
	}
	return addrs
}

func TestASecondVethIsEnforcedToo(t *testing.T) {
	underEachHookSet(t, func(t *testing.T, s *site) {
		node, outside := s.patientNode(lab.NodeConfig{}), s.outside(1)
		s.enforce(ingress("caller"), egress("caller", hosts(outside)), ingress("callee", hosts(outside)), egress("callee"))
		pod := node.NewPod(spec("caller"))
		second := addSecondVeth(t, s.Lab, pod, outside)
		s.start(pod)

		lab.Expect(t, lab.Allow(pod, outside, open...), lab.Deny(pod, outside, closed...), lab.Deny(outside, pod, open...).Via(0, second...))
		for _, source := range lab.Serve(t, outside, lab.TCP(openPort)).Sources() {
			if !slices.Contains(second, source.Addr()) {
				t.Fatalf("the pod called from %s, not through its second veth", source)
			}
		}
		if e := node.Endpoints(); len(e) != 1 || len(e[0].Interfaces) != 2 {
			t.Errorf("latchctl reports %+v, want one endpoint with two interfaces", e)
		}

		held := s.hold(pod.Host, outside)
		node.Latchd = nextRelease(t)
		node.Restart()
		held.ExpectAlive(t)
		s.relabel(pod, "callee")
		held.ExpectCut(t, true)
		lab.Expect(t, lab.Deny(pod, outside, open...), lab.Allow(outside, pod, open...).Via(0, second...),
			// In by the first veth; a TCP server answers by the second.
			lab.Allow(outside, pod, lab.TCP(openPort)), lab.Deny(outside, pod, closed...))
	})
}

func TestAnInterfaceThatCannotBeEnforcedOnFailsADD(t *testing.T) {
	t.Parallel()
	s := newSite(t, bestHooks)
	node := s.node(lab.NodeConfig{})
	for name, attach := range map[string]func(*lab.Pod) error{
		"macvlan": func(pod *lab.Pod) error {
			sandbox, err := netns.GetFromPath(pod.NetNS)
			if err != nil {
				return err
			}
			defer sandbox.Close()
			return node.Link("eth0", func(parent netlink.Link) error {
				attrs := netlink.NewLinkAttrs()
				attrs.Name, attrs.ParentIndex, attrs.Namespace = "net1", parent.Attrs().Index, netlink.NsFd(sandbox)
				return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs})
			})
		},
		"veth": func(pod *lab.Pod) error { return lab.Veth(s.Router, "bypass0", pod, "net1") },
	} {
		t.Run(name, func(t *testing.T) {
			pod := node.NewPod(spec(name))
			must.NoError(t, attach(pod))
			must.NoError(t, pod.Link("net1", netlink.LinkSetUp))
			must.NoError(t, pod.AddAddr("net1", netip.MustParsePrefix("192.0.2.5/24")))
			if err := pod.Add(); err == nil || !strings.Contains(err.Error(), "net1") {
				t.Errorf("ADD returned %v, want an error that names net1", err)
			}
			must.NoError(t, pod.Delete())
		})
	}
	if n := status(t, node).GetEndpoints(); n != 0 {
		t.Errorf("%d endpoints are left", n)
	}
}
