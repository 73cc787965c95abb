package packets

import (
	"crypto/rand"
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/conformance/internal/wire"
	"github.com/latch-policy/latch/internal/must"
)

// A puppet is a host that sends whatever packets a test makes up.
type puppet struct {
	*lab.Host
	*wire.Tap
	gateway net.HardwareAddr
}

func newPuppet(t *testing.T, host *lab.Host) *puppet {
	t.Helper()
	p := &puppet{Host: host, Tap: tap(t, host, "eth0")}
	must.Eventually(t, func() error { return host.Link("eth0", p.findGateway) })
	return p
}

// deafPuppet is a puppet whose kernel answers nothing, so that it resets no made-up connection.
func deafPuppet(t *testing.T, host *lab.Host) *puppet {
	t.Helper()
	must.NoError(t, host.Do(dropAllButDiscovery))
	return newPuppet(t, host)
}

func tap(t *testing.T, host *lab.Host, iface string) (tap *wire.Tap) {
	t.Helper()
	must.NoError(t, host.Do(func() (err error) {
		tap, err = wire.OpenTap(iface)
		return err
	}))
	t.Cleanup(func() { tap.Close() })
	return tap
}

func (p *puppet) findGateway(eth0 netlink.Link) error {
	routes, err := netlink.RouteGet(net.IPv4(203, 0, 113, 1))
	if err != nil {
		return err
	}
	index, gateway := eth0.Attrs().Index, routes[0].Gw
	neighbours, err := netlink.NeighList(index, netlink.FAMILY_V4)
	if err != nil {
		return err
	}
	for _, n := range neighbours {
		if n.IP.Equal(gateway) && n.HardwareAddr != nil {
			p.gateway = n.HardwareAddr
			return nil
		}
	}
	resolve := netlink.NeighSet(&netlink.Neigh{LinkIndex: index, IP: gateway, Flags: netlink.NTF_USE})
	return errors.Join(resolve, errors.New("the gateway has not answered ARP"))
}

func dropAllButDiscovery() error {
	const firstDiscoveryType = 130
	var nft nftables.Conn
	drop := nftables.ChainPolicyDrop
	table := nft.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "deaf"})
	chain := nft.AddChain(&nftables.Chain{
		Table: table, Name: "input", Type: nftables.ChainTypeFilter, Policy: &drop,
		Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter,
	})
	nft.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_ICMPV6}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Len: 1},
		&expr.Cmp{Op: expr.CmpOpGte, Register: 1, Data: []byte{firstDiscoveryType}},
		&expr.Verdict{Kind: expr.VerdictAccept},
	}})
	return nft.Flush()
}

func (p *puppet) send(packets ...wire.Packet) error { return p.SendIP(p.gateway, packets...) }

func (p *puppet) saw(text string) bool { return p.Count(wire.Containing(text)) > 0 }

func at(host *lab.Host, f lab.Family, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(host.Addr(f), port)
}

var portsTaken atomic.Uint32

// freshPort returns a port that no rule names and no recent flow has had.
func freshPort() uint16 { return uint16(40000 + portsTaken.Add(1)%20000) }

// A lane leads from one puppet to another, and policy leaves openPort open along it.
type lane struct {
	from, to *puppet
	family   lab.Family
}

func (l lane) back() lane { return lane{l.to, l.from, l.family} }

func (l lane) src() netip.Addr { return l.from.Addr(l.family) }
func (l lane) dst() netip.Addr { return l.to.Addr(l.family) }

// ends returns the source and destination of a new flow to a port.
func (l lane) ends(port uint16) (src, dst netip.AddrPort) {
	return netip.AddrPortFrom(l.src(), freshPort()), netip.AddrPortFrom(l.dst(), port)
}

// flush returns once an allowed datagram has followed all that was sent before it.
func (l lane) flush(t *testing.T) {
	t.Helper()
	src, dst := l.ends(openPort)
	l.expect(t, true, func(mark string) wire.Packet { return wire.UDP(src, dst, mark) })
}

// expect sends a packet that carries a fresh mark, and checks whether it arrives.
func (l lane) expect(t *testing.T, passes bool, build func(mark string) wire.Packet) {
	t.Helper()
	l.expectAll(t, passes, func(mark string) []wire.Packet { return []wire.Packet{build(mark)} })
}

// expectAll is expect for several packets, of which one or more carry the mark.
func (l lane) expectAll(t *testing.T, passes bool, build func(mark string) []wire.Packet) {
	t.Helper()
	mark := rand.Text()
	must.NoError(t, l.from.send(build(mark)...))
	if passes {
		must.Become(t, "the packet from "+l.src().String()+" arrived", func() bool { return l.to.saw(mark) })
		return
	}
	l.flush(t)
	if l.to.saw(mark) {
		t.Errorf("a forbidden packet from %s reached %s", l.src(), l.dst())
	}
}

// eachLane runs a test in both families, from each of two puppets to the other.
func eachLane(t *testing.T, pod, far *puppet, test func(*testing.T, lane)) {
	t.Helper()
	for _, f := range lab.Families {
		t.Run(f.String()+" out", func(t *testing.T) { test(t, lane{pod, far, f}) })
		t.Run(f.String()+" in", func(t *testing.T) { test(t, lane{far, pod, f}) })
	}
}

// converse opens a UDP flow and answers it. It returns a builder of further replies.
func (l lane) converse(t *testing.T, port uint16) func(mark string) wire.Packet {
	t.Helper()
	src, dst := l.ends(port)
	reply := func(mark string) wire.Packet { return wire.UDP(dst, src, mark) }
	l.expect(t, true, func(mark string) wire.Packet { return wire.UDP(src, dst, mark) })
	l.back().expect(t, true, reply)
	return reply
}

// A dialogue is a made-up TCP connection. Both sides keep one sequence number throughout.
type dialogue struct {
	lane
	client, server netip.AddrPort
}

const sequence = 1 << 24

func (l lane) dialogue(port uint16) dialogue {
	client, server := l.ends(port)
	return dialogue{l, client, server}
}

// play sends segments such as ">S" from the client and "<SA" from the server, which must all arrive.
func (d dialogue) play(t *testing.T, script string) {
	t.Helper()
	for segment := range strings.FieldsSeq(script) {
		d.try(t, true, segment)
	}
}

func (d dialogue) try(t *testing.T, passes bool, segment string) {
	t.Helper()
	way, src, dst := d.lane, d.client, d.server
	if segment[0] == '<' {
		way, src, dst = way.back(), dst, src
	}
	way.expect(t, passes, func(mark string) wire.Packet { return wire.TCP(src, dst, segment[1:], sequence, sequence, mark) })
}

const handshake = ">S <SA >A "
