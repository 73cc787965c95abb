package podnet

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"slices"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/internal/nldump"
)

// Connection is an open connection of a pod.
type Connection struct {
	Protocol uint8
	// Local and Remote are as the pod sees them.
	Local, Remote netip.AddrPort
	Outbound      bool
	// Far is the other end before any translation: an outbound connection's
	// backend, or an inbound one's first sender.
	Far netip.AddrPort
	// FromNode is set if the node itself opened it.
	FromNode bool
	// Guessed is set if only a socket shows it.
	Guessed bool
}

type ends struct {
	protocol      uint8
	local, remote netip.AddrPort
}

// Tracker is what the node knew of connections at one moment.
type Tracker struct {
	nodeAddrs []netip.Addr
	byLocal   map[netip.Addr]map[ends]Connection
}

// NewTracker reads the node's conntrack table, which alone knows for certain
// who opened a connection and where a Service sent it.
func NewTracker() (*Tracker, error) {
	t := &Tracker{byLocal: map[netip.Addr]map[ends]Connection{}}
	own, err := nldump.Addresses(&netlink.Handle{})
	if err != nil {
		return nil, fmt.Errorf("list the node's addresses: %w", err)
	}
	for _, a := range own {
		t.nodeAddrs = append(t.nodeAddrs, addrOf(a.IP))
	}
	for _, family := range []netlink.InetFamily{unix.AF_INET, unix.AF_INET6} {
		flows, err := nldump.Whole(func() ([]*netlink.ConntrackFlow, error) {
			return netlink.ConntrackTableList(netlink.ConntrackTable, family)
		})
		// A node without conntrack translates nothing, so sockets tell enough.
		if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EPROTONOSUPPORT) {
			return nil, fmt.Errorf("read the node's conntrack table: %w", err)
		}
		for _, f := range flows {
			if tcp, is := f.ProtoInfo.(*netlink.ProtoInfoTCP); is && tcp.State >= nl.TCP_CONNTRACK_TIME_WAIT && tcp.State != nl.TCP_CONNTRACK_LISTEN {
				continue
			}
			from, to := endsOf(f.Forward)
			backend, sender := endsOf(f.Reverse)
			t.add(Connection{Protocol: f.Forward.Protocol, Local: from, Remote: to, Far: backend, Outbound: true})
			t.add(Connection{Protocol: f.Forward.Protocol, Local: backend, Remote: sender, Far: from, FromNode: t.isNode(from)})
		}
	}
	return t, nil
}

func endsOf(t netlink.IPTuple) (src, dst netip.AddrPort) {
	return netip.AddrPortFrom(addrOf(t.SrcIP), t.SrcPort), netip.AddrPortFrom(addrOf(t.DstIP), t.DstPort)
}

func (t *Tracker) add(c Connection) {
	if t.byLocal[c.Local.Addr()] == nil {
		t.byLocal[c.Local.Addr()] = map[ends]Connection{}
	}
	t.byLocal[c.Local.Addr()][ends{c.Protocol, c.Local, c.Remote}] = c
}

func (t *Tracker) isNode(end netip.AddrPort) bool { return slices.Contains(t.nodeAddrs, end.Addr()) }

// Connections returns the open connections of a pod. One may come twice. Read
// the sockets before making the tracker, so that it knows each one's backend.
func (t *Tracker) Connections(sockets []Socket, addrs []netip.Addr) []Connection {
	listening, bound := map[uint16]bool{}, map[uint16]bool{}
	for _, s := range sockets {
		if s.protocol == unix.IPPROTO_UDP {
			bound[s.local.Port()] = true
		} else if s.state == unix.BPF_TCP_LISTEN {
			listening[s.local.Port()] = true
		}
	}
	// Conntrack remembers connections long after they close, and floods that were
	// denied. So the sockets decide, and theirs come first in the pod's quota.
	var found []Connection
	for _, s := range sockets {
		if s.remote.Port() == 0 || s.state == unix.BPF_TCP_TIME_WAIT || !slices.Contains(addrs, s.local.Addr()) {
			continue
		}
		c, tracked := t.byLocal[s.local.Addr()][s.ends]
		if !tracked {
			inbound := s.protocol == unix.IPPROTO_TCP && listening[s.local.Port()]
			c = Connection{Protocol: s.protocol, Local: s.local, Remote: s.remote, Far: s.remote, Outbound: !inbound, FromNode: inbound && t.isNode(s.remote), Guessed: true}
		}
		found = append(found, c)
	}
	for _, addr := range addrs {
		for _, c := range t.byLocal[addr] {
			if c.Protocol == unix.IPPROTO_SCTP || c.Protocol == unix.IPPROTO_UDP && bound[c.Local.Port()] {
				found = append(found, c)
			}
		}
	}
	return found
}

// Tracked returns all that conntrack knows of an address, for a pod whose sockets cannot be read.
func (t *Tracker) Tracked(addr netip.Addr) []Connection {
	return slices.Collect(maps.Values(t.byLocal[addr]))
}

// Socket is a TCP or UDP socket in a pod.
type Socket struct {
	ends
	state uint64
}

// Local returns the address that the socket is bound to.
func (s Socket) Local() netip.Addr { return s.local.Addr() }

// Sockets returns the sockets in a namespace.
func Sockets(path string) (sockets []Socket, _ error) {
	err := ns.WithNetNSPath(path, func(ns.NetNS) error {
		proc, err := procfs.NewFS("/proc/thread-self")
		if err != nil {
			return err
		}
		tcp4, err1 := proc.NetTCP()  //nolint:staticcheck // sock_diag needs modules that a node may lack
		tcp6, err2 := proc.NetTCP6() //nolint:staticcheck // likewise
		udp4, err3 := proc.NetUDP()
		udp6, err4 := proc.NetUDP6()
		for protocol, lines := range map[uint8]procfs.NetIPSocket{
			unix.IPPROTO_TCP: procfs.NetIPSocket(append(tcp4, tcp6...)),
			unix.IPPROTO_UDP: procfs.NetIPSocket(append(udp4, udp6...)),
		} {
			for _, l := range lines {
				local := netip.AddrPortFrom(addrOf(l.LocalAddr), uint16(l.LocalPort))
				remote := netip.AddrPortFrom(addrOf(l.RemAddr), uint16(l.RemPort))
				sockets = append(sockets, Socket{ends{protocol, local, remote}, l.St})
			}
		}
		// Without IPv6, its files are missing.
		return errors.Join(slices.DeleteFunc([]error{err1, err2, err3, err4}, func(err error) bool { return errors.Is(err, fs.ErrNotExist) })...)
	})
	if err != nil {
		return nil, fmt.Errorf("read the sockets in %s: %w", path, err)
	}
	return sockets, nil
}
