package packets

import (
	"bytes"
	"crypto/rand"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket/layers"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

var (
	broadcast = net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	allNodes  = netip.IPv6LinkLocalAllNodes()
)

func ipFrame(name string, p wire.Packet) frame { return frame{name, p.EtherType(), p.Bytes()} }

// announcements are the frames in which a pod can tell its link that addr is at mac.
func announcements(pod *puppet, mac net.HardwareAddr, addr, peer netip.Addr) []frame {
	if addr.Is4() {
		return []frame{
			{"an ARP request", unix.ETH_P_ARP, wire.ARP(layers.ARPRequest, mac, addr, peer)},
			{"an ARP reply", unix.ETH_P_ARP, wire.ARP(layers.ARPReply, mac, addr, peer)},
			{"a gratuitous ARP", unix.ETH_P_ARP, wire.ARP(layers.ARPRequest, mac, addr, addr)},
		}
	}
	own := pod.Addr(lab.IPv6)
	return []frame{
		ipFrame("a solicitation", wire.Solicitation(addr, allNodes, peer, mac)),
		ipFrame("an advertisement", wire.Advertisement(own, allNodes, addr, mac)),
		ipFrame("an advertisement from a link-local address", wire.Advertisement(linkLocal, allNodes, addr, mac)),
		ipFrame("an advertisement behind an extension header", wire.Advertisement(own, allNodes, addr, mac).Behind(destination)),
	}
}

// addrsOn returns the addresses of an interface, link-local ones included.
func addrsOn(t *testing.T, host *lab.Host, iface string) (addrs []netip.Addr) {
	t.Helper()
	must.NoError(t, host.Link(iface, func(link netlink.Link) error {
		list, err := netlink.AddrList(link, netlink.FAMILY_ALL)
		for _, a := range list {
			addr, _ := netip.AddrFromSlice(a.IP)
			addrs = append(addrs, addr.Unmap())
		}
		return err
	}))
	return addrs
}

// portOf returns the index of the bridge port that a MAC address leads to, or zero.
func portOf(t *testing.T, node *lab.Node, mac net.HardwareAddr) (index int) {
	t.Helper()
	must.NoError(t, node.Do(func() error {
		entries, err := netlink.NeighList(0, unix.AF_BRIDGE)
		for _, entry := range entries {
			if bytes.Equal(entry.HardwareAddr, mac) {
				index = entry.LinkIndex
			}
		}
		return err
	}))
	return index
}

func TestAPodCannotTakeItsNeighboursTraffic(t *testing.T) {
	onEach(t, affordable(bridged, unfilteredBridge), func(t *testing.T, s *site, n network) {
		node := s.node(lab.NodeConfig{Primary: n.primary(t), Flags: []string{"--routing-namespaces=vpn"}})
		far := deafPuppet(t, s.outside(1))
		forger := deafPuppet(t, s.pod(node, "forger").Host)
		victimPod := s.pod(node, "victim")
		victim := deafPuppet(t, victimPod.Host)
		router := deafPuppet(t, s.pod(node, "vpn/router").Host)

		expect := func(t *testing.T, from *puppet, mac net.HardwareAddr, f frame, counter string, drops uint64) {
			t.Helper()
			arrivals := func() int {
				return victim.Count(func(frame []byte) bool { return bytes.HasSuffix(frame, f.payload) })
			}
			before, counted := arrivals(), watchCounter(t, node, counter)
			must.NoError(t, from.SendFrom(mac, broadcast, f.etherType, f.payload))
			lane{from, far, lab.IPv4}.flush(t)
			if drops == 0 {
				must.Become(t, f.name+" arrived", func() bool { return arrivals() > before })
			} else if arrivals() > before {
				t.Errorf("%s arrived", f.name)
			}
			if got := counted(); got != drops {
				t.Errorf("%s was counted as %s %d times, want %d", f.name, counter, got, drops)
			}
		}

		t.Run("it announces its own addresses, from any MAC address", func(t *testing.T) {
			guest := net.HardwareAddr{2, 0, 0, 0, 0, 7}
			for _, mac := range []net.HardwareAddr{guest, forger.MAC()} {
				for _, addr := range addrsOn(t, forger.Host, "eth0") {
					for _, f := range announcements(forger, mac, addr, victim.Addr(lab.FamilyOf(addr))) {
						expect(t, forger, mac, f, "spoofed", 0)
					}
				}
			}
		})

		t.Run("it probes for an address", func(t *testing.T) {
			arp := wire.ARP(layers.ARPRequest, forger.MAC(), netip.IPv4Unspecified(), forger.Addr(lab.IPv4))
			dad := wire.Solicitation(netip.IPv6Unspecified(), allNodes, forger.Addr(lab.IPv6), nil)
			expect(t, forger, forger.MAC(), frame{"an ARP probe", unix.ETH_P_ARP, arp}, "spoofed", 0)
			expect(t, forger, forger.MAC(), ipFrame("duplicate address detection", dad), "spoofed", 0)
		})

		t.Run("a pod that routes announces any address", func(t *testing.T) {
			for _, addr := range far.Addrs {
				for _, f := range announcements(router, router.MAC(), addr, victim.Addr(lab.FamilyOf(addr))) {
					expect(t, router, router.MAC(), f, "spoofed", 0)
				}
			}
		})

		t.Run("it neither receives nor interrupts by sending from another's MAC address", func(t *testing.T) {
			for _, f := range lab.Families {
				lane{far, victim, f}.flush(t)
				for _, mac := range []net.HardwareAddr{forger.gateway, victim.MAC()} {
					mark := rand.Text()
					own := wire.UDP(at(forger.Host, f, freshPort()), at(far.Host, f, openPort), mark)
					must.NoError(t, forger.SendFrom(mac, forger.gateway, own.EtherType(), own.Bytes()))
					must.Become(t, "its packet arrived", func() bool { return far.saw(mark) })
				}
				if port := portOf(t, node, victim.MAC()); port != victimPod.HostVeth().Attrs().Index {
					t.Fatalf("%s: the bridge has moved the neighbour to interface %d", f, port)
				}
				lane{far, victim, f}.converse(t, openPort)
			}
		})

		t.Run("it receives nothing that the bridge floods to a neighbour", func(t *testing.T) {
			for _, f := range lab.Families {
				mark, unknown := rand.Text(), net.HardwareAddr{2, 0, 0, 0, 0, 8}
				must.NoError(t, router.SendIP(unknown, wire.UDP(at(router.Host, f, freshPort()), at(victim.Host, f, openPort), mark)))
				must.Become(t, "the packet arrived", func() bool { return victim.saw(mark) })
				lane{far, forger, f}.flush(t)
				if forger.saw(mark) {
					t.Errorf("%s: it received its neighbour's packet", f)
				}
			}
		})

		t.Run("it hides no advertisement in a fragment", func(t *testing.T) {
			whole := wire.Advertisement(forger.Addr(lab.IPv6), allNodes, victim.Addr(lab.IPv6), forger.MAC())
			expect(t, forger, forger.MAC(), ipFrame("a fragment", whole.Fragment(1, 0, len(whole.Body))), "spoofed", 1)
		})

		t.Run("its ARP must be readable", func(t *testing.T) {
			arp := wire.ARP(layers.ARPReply, forger.MAC(), forger.Addr(lab.IPv4), victim.Addr(lab.IPv4))
			expect(t, forger, forger.MAC(), frame{"half an ARP reply", unix.ETH_P_ARP, arp[:16]}, "malformed", 1)
			arp[4] = 8 // the length of a hardware address
			expect(t, forger, forger.MAC(), frame{"ARP with other offsets", unix.ETH_P_ARP, arp}, "malformed", 1)
		})

		for _, addr := range slices.Concat(victim.Addrs, addrsOn(t, node.Host, "cni0")) {
			t.Run("it does not announce "+addr.String(), func(t *testing.T) {
				family := lab.FamilyOf(addr)
				for _, f := range announcements(forger, forger.MAC(), addr, router.Addr(family)) {
					expect(t, forger, forger.MAC(), f, "spoofed", 1)
				}
				lane{far, victim, family}.converse(t, openPort)
			})
		}

		node.Kill()
		if out := node.Subcommand("teardown"); out.Code != 0 {
			t.Fatalf("latchd teardown: %s", out)
		}
		must.Eventually(t, func() error {
			err := router.SendFrom(victim.MAC(), broadcast, unix.ETH_P_ARP, wire.ARP(layers.ARPRequest, router.MAC(), router.Addr(lab.IPv4), far.Addr(lab.IPv4)))
			if err == nil && portOf(t, node, victim.MAC()) == victimPod.HostVeth().Attrs().Index {
				return errors.New("after teardown the bridge still reserves a MAC address")
			}
			return err
		})
	})
}
