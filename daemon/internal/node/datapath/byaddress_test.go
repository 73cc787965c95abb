package datapath

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/features"
	"github.com/cilium/ebpf/ringbuf"
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/internal/must"
)

// Rule sets of the hosts in these tests.
const (
	isolating tables.RuleSet = 8 + 4*iota
	allowingAll
	allowingEcho // only echoPort, which no Service has
)

const echoPort, closedPort, servicePort = 8080, 8081, 80

// A host is a network namespace that echoes TCP and UDP.
type host struct {
	name          string
	ns            netns.NsHandle
	addr, service netip.Addr
	index         int // of its endpoint, if it is a pod
	byAddress     bool
}

// routedNode is a node that routes between two pods without hooks, one with hooks, and an external host.
type routedNode struct {
	t                                         *testing.T
	d                                         *Datapath
	node, macvlan, hookless, hooked, external host
	learning                                  bool
}

// eachRoutedNode runs f under each verdict hook that the kernel has, for each family.
func eachRoutedNode(t *testing.T, f func(*testing.T, *routedNode)) {
	hooks := []Hook{XtBPF}
	if features.HaveProgramType(ebpf.Netfilter) == nil {
		hooks = append(hooks, Netfilter)
	}
	for _, hook := range hooks {
		t.Run(string(hook), func(t *testing.T) {
			config := testConfig(t)
			config.VerdictHook, config.DirectEntries = hook, DefaultConfig().DirectEntries
			d := mustOpen(t, config)
			must.Get(d.AttachVerdict())
			t.Cleanup(func() { must.NoError(t, d.verdict.detach()) })
			d.SetByAddress(true)
			must.NoError(t, d.LoadByAddress())
			for family, format := range map[string]string{"IPv4": "10.9.%d.%d", "IPv6": "fd09:%d::%d"} {
				t.Run(family, func(t *testing.T) { f(t, newRoutedNode(t, d, format)) })
			}
		})
	}
}

func newRoutedNode(t *testing.T, d *Datapath, format string) *routedNode {
	addr := func(network, host int) netip.Addr { return netip.MustParseAddr(fmt.Sprintf(format, network, host)) }
	for _, name := range []string{"ipv4/ip_forward", "ipv6/conf/all/forwarding"} {
		must.NoError(t, os.WriteFile("/proc/sys/net/"+name, []byte("1"), 0))
	}
	n := &routedNode{t: t, d: d}
	n.node = host{name: "the node", ns: must.Get(netns.Get()), addr: addr(1, 1)}
	t.Cleanup(func() { n.node.ns.Close() })
	for i, h := range []*host{&n.macvlan, &n.hookless, &n.hooked, &n.external} {
		h.name = []string{"macvlan", "hookless", "hooked", "external"}[i]
		h.addr, h.service = addr(i+1, 2), addr(96, i+1)
		n.connect(h, addr(i+1, 1))
		n.serve(*h)
	}
	n.macvlan.index, n.macvlan.byAddress, n.hookless.byAddress = tables.FirstVirtualIndex, true, true
	n.serve(n.node)
	n.setRules(nil)
	must.NoError(t, d.Attach(n.hooked.index))
	// Neighbour discovery must work for isolated pods. It is over before anything is timed.
	for _, h := range []host{n.macvlan, n.hookless, n.hooked, n.external} {
		must.Become(t, "the node reaches "+h.name, func() bool { return n.reaches("udp", n.node, h.echo(), time.Second) })
	}
	n.events()
	return n
}

// in runs f on a thread of its own in the host's namespace.
func (h host) in(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends here
		if err := netns.Set(h.ns); err != nil {
			done <- err
			return
		}
		done <- f()
	}()
	return <-done
}

func (h host) echo() netip.AddrPort { return netip.AddrPortFrom(h.addr, echoPort) }

// connect gives the host a namespace, and a link to the node.
func (n *routedNode) connect(h *host, gateway netip.Addr) {
	t := n.t
	must.NoError(t, n.node.in(func() (err error) {
		h.ns, err = netns.New()
		return err
	}))
	t.Cleanup(func() { h.ns.Close() })
	inside := must.Get(netlink.NewHandleAt(h.ns, unix.NETLINK_ROUTE))
	defer inside.Close()

	veth := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: h.name}, PeerName: "eth0", PeerNamespace: netlink.NsFd(h.ns)}
	if h == &n.macvlan {
		veth.PeerName, veth.PeerNamespace = "parent", nil
	}
	must.NoError(t, netlink.LinkAdd(veth))
	t.Cleanup(func() { must.NoError(t, netlink.LinkDel(veth)) })
	h.index = veth.Index
	if h == &n.macvlan {
		parent := must.Get(netlink.LinkByName("parent"))
		must.NoError(t, netlink.LinkSetUp(parent))
		must.NoError(t, netlink.LinkAdd(&netlink.Macvlan{
			LinkAttrs: netlink.LinkAttrs{Name: "eth0", ParentIndex: parent.Attrs().Index, Namespace: netlink.NsFd(h.ns)},
		}))
	}

	eth0 := must.Get(inside.LinkByName("eth0"))
	onLink := func(a netip.Addr) *netlink.Addr {
		return &netlink.Addr{IPNet: &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(a.BitLen()-8, a.BitLen())}, Flags: unix.IFA_F_NODAD}
	}
	must.NoError(t, errors.Join(
		netlink.LinkSetUp(veth), inside.LinkSetUp(eth0), netlink.AddrAdd(veth, onLink(gateway)), inside.AddrAdd(eth0, onLink(h.addr)),
		inside.RouteAdd(&netlink.Route{LinkIndex: eth0.Attrs().Index, Gw: gateway.AsSlice()})))
}

func (n *routedNode) serve(h host) {
	var listener net.Listener
	var socket net.PacketConn
	must.NoError(n.t, h.in(func() (err error) {
		listener, err = net.Listen("tcp", h.echo().String())
		if err == nil {
			socket, err = net.ListenPacket("udp", h.echo().String())
		}
		return err
	}))
	n.t.Cleanup(func() { listener.Close(); socket.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn) // the client notices
			}()
		}
	}()
	go func() {
		buffer := make([]byte, 1<<14)
		for size, from, err := socket.ReadFrom(buffer); err == nil; size, from, err = socket.ReadFrom(buffer) {
			_, _ = socket.WriteTo(buffer[:size], from) // the client notices
		}
	}()
}

// addServices translates each host's Service address to its echo port, and masquerades hairpins, as kube-proxy does.
func (n *routedNode) addServices() {
	conn, family, source, size := &nftables.Conn{}, nftables.TableFamilyIPv6, uint32(8), uint32(16)
	if n.node.addr.Is4() {
		family, source, size = nftables.TableFamilyIPv4, 12, 4
	}
	table := conn.AddTable(&nftables.Table{Family: family, Name: "services"})
	chain := func(name string, hook *nftables.ChainHook, priority *nftables.ChainPriority) *nftables.Chain {
		return conn.AddChain(&nftables.Chain{Table: table, Name: name, Type: nftables.ChainTypeNAT, Hooknum: hook, Priority: priority})
	}
	dnat := chain("dnat", nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	snat := chain("snat", nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	is := func(offset uint32, a netip.Addr) []expr.Any {
		return []expr.Any{
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: size},
			&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: a.AsSlice()},
		}
	}
	for _, h := range []host{n.macvlan, n.hookless, n.hooked, n.external} {
		conn.AddRule(&nftables.Rule{Table: table, Chain: dnat, Exprs: append(is(source+size, h.service),
			&expr.Immediate{Register: 1, Data: h.addr.AsSlice()}, &expr.Immediate{Register: 2, Data: be.AppendUint16(nil, echoPort)},
			&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family), RegAddrMin: 1, RegProtoMin: 2})})
		conn.AddRule(&nftables.Rule{Table: table, Chain: snat, Exprs: append(slices.Concat(is(source, h.addr), is(source+size, h.addr)), &expr.Masq{})})
	}
	must.NoError(n.t, conn.Flush())
	n.t.Cleanup(func() {
		conn.DelTable(table)
		must.NoError(n.t, conn.Flush())
	})
}

// rules gives pods their ingress and egress rule sets. A pod that is left out is isolated both ways.
type rules map[host][2]tables.RuleSet

func (n *routedNode) setRules(r rules) {
	want := tables.New()
	row := func(action tables.Action) tables.Row {
		d := tables.Decisions{Admin: tables.NoDecision, Lower: tables.Decide(1, action)}
		return tables.Row{Enforced: d, Audited: d}
	}
	for set, action := range map[tables.RuleSet]tables.Action{isolating: tables.Isolate, allowingAll: tables.Accept, allowingEcho: tables.Isolate} {
		want.Nets[tables.NetKey{RuleSet: set, Net: netip.PrefixFrom(n.node.addr, 0).Masked()}] = tables.PortTable(set)
		want.Ports[tables.PortKey{Table: tables.PortTable(set)}] = row(action)
	}
	for _, protocol := range []uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
		want.Ports[tables.PortKey{Table: tables.PortTable(allowingEcho), Protocol: protocol, Port: echoPort, Bits: 24}] = row(tables.Accept)
	}
	for _, h := range []host{n.macvlan, n.hookless, n.hooked} {
		sets, listed := r[h]
		if !listed {
			sets = [2]tables.RuleSet{isolating, isolating}
		}
		owner := tables.Owner(4 * (h.index + n.hooked.index)) // not that of an earlier node's pod
		want.Endpoints[h.index] = tables.Endpoint{RuleSets: sets, Owner: owner, Pod: h.index, ByAddress: h.byAddress, Learning: n.learning}
		want.Locals[h.addr] = tables.Local{Owner: owner, Ifindex: h.index}
	}
	must.NoError(n.t, n.d.Replace(want))
	wantTables(n.t, n.d, want)
}

func (n *routedNode) dial(network string, from host, to netip.AddrPort, wait time.Duration) (conn net.Conn, err error) {
	err = from.in(func() (err error) {
		conn, err = (&net.Dialer{Timeout: wait, KeepAlive: -1}).Dial(network, to.String())
		return err
	})
	if err == nil {
		n.t.Cleanup(func() { conn.Close() })
	}
	return conn, err
}

// exchange sends enough for a datagram to be fragmented, and waits for the echo.
func exchange(conn net.Conn, wait time.Duration) error {
	message := make([]byte, 4000)
	_, err := conn.Write(message)
	if err = errors.Join(err, conn.SetReadDeadline(time.Now().Add(wait))); err != nil {
		return err
	}
	_, err = io.ReadFull(conn, message)
	return err
}

func (n *routedNode) reaches(network string, from host, to netip.AddrPort, wait time.Duration) bool {
	conn, err := n.dial(network, from, to, wait)
	if err != nil {
		return false
	}
	defer conn.Close()
	return exchange(conn, wait) == nil
}

// A denial shows as silence for this long, and then as an event.
const silence = 30 * time.Millisecond

func (n *routedNode) events() (events []Event) {
	reader := must.Get(ringbuf.NewReader(n.d.maps[bpfMapEvents]))
	defer reader.Close()
	reader.SetDeadline(time.Now())
	must.NoError(n.t, drainEvents(context.Background(), reader, func(e Event) { events = append(events, e) }))
	return events
}

func (n *routedNode) wantEvent(outcome Outcome, pod host, egress bool, peer netip.Addr) {
	n.t.Helper()
	must.Become(n.t, fmt.Sprint(pod.name, " records ", outcome, " with ", peer), func() bool {
		return slices.ContainsFunc(n.events(), func(e Event) bool {
			return e.Outcome == outcome && e.Tuple.Pod == pod.index && e.Query.Egress == egress && e.Query.Peer == peer
		})
	})
}

func TestByAddressBothEndsMustAllowAConnection(t *testing.T) {
	eachRoutedNode(t, func(t *testing.T, n *routedNode) {
		n.addServices()
		sends, receives := [2]tables.RuleSet{isolating, allowingEcho}, [2]tables.RuleSet{allowingEcho, isolating}
		for _, pair := range [][2]host{
			{n.macvlan, n.external}, {n.external, n.macvlan}, {n.macvlan, n.hooked}, {n.hooked, n.macvlan}, {n.hookless, n.macvlan},
		} {
			client, server := pair[0], pair[1]
			for _, to := range []netip.AddrPort{server.echo(), netip.AddrPortFrom(server.service, servicePort)} {
				for _, network := range []string{"tcp", "udp"} {
					n.setRules(rules{client: sends, server: receives})
					if !n.reaches(network, client, to, must.Patience()) {
						t.Fatalf("%s did not reach %s at %s %s", client.name, server.name, network, to)
					}
					for _, denier := range slices.DeleteFunc([]host{client, server}, func(h host) bool { return h == n.external }) {
						r := rules{client: sends, server: receives}
						delete(r, denier)
						n.setRules(r)
						n.events()
						if n.reaches(network, client, to, silence) {
							t.Fatalf("%s reached %s at %s %s, which %s denies", client.name, server.name, network, to, denier.name)
						}
						n.wantEvent(Denied, denier, denier == client, map[host]host{client: server, server: client}[denier].addr)
					}
				}
			}
		}

		n.setRules(nil)
		for _, network := range []string{"tcp", "udp"} {
			if !n.reaches(network, n.hookless, netip.AddrPortFrom(n.hookless.service, servicePort), must.Patience()) {
				t.Errorf("an isolated pod did not reach itself through a %s Service", network)
			}
		}
	})
}

func TestByAddressFlowsCarryRepliesFragmentsAndErrorsUntilTheyAreCut(t *testing.T) {
	eachRoutedNode(t, func(t *testing.T, n *routedNode) {
		pod, patience := n.macvlan, must.Patience()
		sends, receives := rules{pod: {isolating, allowingAll}}, rules{pod: {allowingAll, isolating}}
		if !n.reaches("tcp", n.node, pod.echo(), patience) {
			t.Error("the node did not reach an isolated pod")
		}
		for _, c := range []struct {
			client, server, peer host
			allow                rules
		}{{pod, n.external, n.external, sends}, {pod, n.node, n.node, sends}, {n.external, pod, n.external, receives}} {
			n.setRules(c.allow)
			refused := must.Get(n.dial("udp", c.client, netip.AddrPortFrom(c.server.addr, closedPort), patience))
			if err := exchange(refused, patience); !errors.Is(err, unix.ECONNREFUSED) {
				t.Errorf("%s got no ICMP error from %s: %v", c.client.name, c.server.name, err)
			}
			for _, network := range []string{"tcp", "udp"} {
				n.setRules(c.allow)
				n.events()
				conn := must.Get(n.dial(network, c.client, c.server.echo(), patience))
				must.NoError(t, exchange(conn, patience))
				n.wantEvent(Allowed, pod, c.client == pod, c.peer.addr)

				n.setRules(nil)
				n.d.SetDisabled(true)
				must.NoError(t, exchange(conn, patience))
				n.d.SetDisabled(false)
				if exchange(conn, silence) == nil {
					t.Errorf("%s from %s to %s outlived its policy", network, c.client.name, c.server.name)
				}
				n.wantEvent(Cut, pod, c.client == pod, c.peer.addr)
			}
		}
	})
}

func TestByAddressAdoptionKeepsSeededConnections(t *testing.T) {
	eachRoutedNode(t, func(t *testing.T, n *routedNode) {
		n.addServices()
		pod, patience := n.macvlan, must.Patience()
		n.d.SetByAddress(false)
		conn := must.Get(n.dial("tcp", pod, netip.AddrPortFrom(n.external.service, servicePort), patience))
		n.learning = true
		n.setRules(nil)
		n.d.SetByAddress(true)
		must.NoError(t, exchange(conn, patience))

		tuple := Tuple{pod.index, netip.MustParseAddrPort(conn.LocalAddr().String()), n.external.echo(), unix.IPPROTO_TCP}
		query := Query{Egress: true, Peer: n.external.addr, Port: echoPort, Protocol: unix.IPPROTO_TCP}
		must.NoError(t, n.d.Seed(tuple, query))
		n.learning = false
		n.setRules(rules{pod: {isolating, allowingEcho}})
		must.NoError(t, n.d.Sweep())
		must.NoError(t, exchange(conn, patience))
		if allowed, _, err := n.d.Evaluate(pod.index, query); err != nil || !allowed {
			t.Errorf("the query was allowed: %v (%v)", allowed, err)
		}

		must.NoError(t, n.d.Replace(tables.New()))
		must.NoError(t, n.d.Sweep())
		if n.d.state.Flows != 0 {
			t.Errorf("%d flows outlived their pod", n.d.state.Flows)
		}
	})
}
