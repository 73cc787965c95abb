package clusterpolicy_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// kindnetMark is on the sockets from which kindnet's cache answers. It has Latch's default bit.
const kindnetMark = 110

// interceptDNS imitates kindnet's cache. It takes the pods' UDP queries to the Service before conntrack,
// asks a DNS pod over TCP, and answers from the node under the Service's address.
func (n *internet) interceptDNS(pods ...*lab.Pod) {
	n.T.Helper()
	answerFrom := map[lab.Family]*net.UDPConn{}
	transparent := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) (err error) {
		return errors.Join(socket.Control(func(fd uintptr) {
			err = errors.Join(unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1), unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, kindnetMark))
		}), err)
	}}
	for _, at := range lab.At(53, clusterIPs...) {
		must.NoError(n.T, n.Node.Do(func() error {
			conn, err := transparent.ListenPacket(context.Background(), "udp", at.String())
			if err == nil {
				answerFrom[lab.FamilyOf(at.Addr())] = conn.(*net.UDPConn)
				n.T.Cleanup(func() { conn.Close() })
			}
			return err
		}))
	}
	must.NoError(n.T, n.Node.Do(dropQueriesAndIgnoreAnswers))
	for _, pod := range pods {
		n.onEachQuery(pod, func(from netip.AddrPort, query *dns.Msg) error {
			return n.Node.Do(func() error {
				client := dns.Client{Net: "tcp", Timeout: must.Patience()}
				answer, _, err := client.Exchange(query, lab.At(53, n.replicas[0].Addrs...)[0].String())
				if err == nil {
					_, err = answerFrom[lab.FamilyOf(from.Addr())].WriteToUDPAddrPort(must.Get(answer.Pack()), from)
				}
				return err
			})
		})
	}
}

func dropQueriesAndIgnoreAnswers() error {
	var nft nftables.Conn
	table := nft.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "dnscache"})
	add := func(name string, hook *nftables.ChainHook, portOffset uint32, action expr.Any) {
		chain := nft.AddChain(&nftables.Chain{Table: table, Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityRaw})
		nft.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
			&expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_UDP}},
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: portOffset, Len: 2},
			&expr.Cmp{Register: 1, Data: []byte{0, 53}},
			action,
		}})
	}
	add("queries", nftables.ChainHookPrerouting, 2, &expr.Verdict{Kind: expr.VerdictDrop})
	add("answers", nftables.ChainHookOutput, 0, &expr.Notrack{})
	return nft.Flush()
}

// onEachQuery reads a pod's UDP queries off its veth, in place of the queue that kindnet reads.
func (n *internet) onEachQuery(pod *lab.Pod, handle func(from netip.AddrPort, query *dns.Msg) error) {
	const everyProtocol = unix.ETH_P_ALL << 8 // in network order
	index := pod.HostVeth().Attrs().Index
	var socket *os.File
	must.NoError(n.T, n.Node.Do(func() error {
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return err
		}
		socket = os.NewFile(uintptr(fd), "queries")
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: index})
	}))
	var reader sync.WaitGroup
	n.T.Cleanup(func() { socket.Close(); reader.Wait() })
	reader.Go(func() {
		for frame := make([]byte, 2048); ; {
			size, err := socket.Read(frame)
			if err != nil {
				return
			}
			packet := gopacket.NewPacket(frame[:size], layers.LayerTypeEthernet, gopacket.Lazy)
			datagram, ok := packet.TransportLayer().(*layers.UDP)
			query := new(dns.Msg)
			if !ok || datagram.DstPort != 53 || query.Unpack(datagram.Payload) != nil {
				continue
			}
			source, _ := netip.AddrFromSlice(packet.NetworkLayer().NetworkFlow().Src().Raw())
			if err := handle(netip.AddrPortFrom(source, uint16(datagram.SrcPort)), query); err != nil {
				n.T.Errorf("the cache failed: %v", err)
			}
		}
	})
}

// expectUnenforced waits until status names just these pods, because of the cache.
func (n *internet) expectUnenforced(names ...string) {
	n.T.Helper()
	must.Eventually(n.T, func() error {
		text := n.Node.Ctl("status").Stdout
		missing := slices.ContainsFunc(names, func(name string) bool { return !strings.Contains(text, "default/"+name) })
		if missing || strings.Count(text, "a DNS cache on the node") != len(names) {
			return fmt.Errorf("want only %q to be Unenforced, but status says:\n%s", names, text)
		}
		return nil
	})
}

func TestBehindACacheThatInterceptsQueries(t *testing.T) {
	t.Parallel()
	for _, path := range []string{"routed with old hooks", "bridged"} {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			n, client := withClient(newCluster(t, lab.Paths()[path]))
			n.Policy("closed", `podSelector: {matchLabels: {app: closed}}, policyTypes: [Ingress, Egress]`)
			n.Policy("usual", `podSelector: {matchLabels: {app: usual}}, egress: [{ports: [{protocol: UDP, port: 53}],
			to: [{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: kube-dns}}}]}]`)
			closed, usual := n.Pod("closed", "app=closed"), n.Pod("usual", "app=usual")
			n.fresh(usual, "api.allowed.example")
			n.expectUnenforced()

			n.interceptDNS(client, closed, usual)
			n.fresh(usual, "api.allowed.example")
			n.expectUnenforced("closed")
			n.fresh(closed, "api.allowed.example") // as the state says
			n.Remove("closed.yaml")
			n.expectUnenforced()

			for range 20 {
				must.NoError(t, lab.Verify(n.open(client, n.fresh(client, "api.allowed.example")...)))
			}
			unmatched := n.fresh(client, "unmatched.example")
			n.Node.Restart("--trusted-resolvers=192.0.2.1")
			n.Expect(n.shut(client, unmatched...), n.shut(client, n.fresh(client, "api.allowed.example")...))
		})
	}
}

func TestBehindACacheWithAddressesOfItsOwn(t *testing.T) {
	n, client := withClient(onOnePath(t))
	cache := []netip.Addr{netip.MustParseAddr("169.254.20.10"), netip.MustParseAddr("fd00:20::10")}
	for _, addr := range cache {
		must.NoError(t, n.Node.AddAddr("lo", netip.PrefixFrom(addr, addr.BitLen())))
	}
	n.zone.Serve(t, &lab.Host{NetNS: n.Node.NetNS, Addrs: cache})
	n.Node.Restart() // so that it is sure to know those addresses
	for _, network := range []string{"udp", "tcp"} {
		n.Expect(n.open(client, n.freshAt(cache, client, network, "api.allowed.example")...))
	}
	n.Expect(n.shut(client, n.freshAt(cache, client, "udp", "unmatched.example")...))
}
