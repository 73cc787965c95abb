package datapath

import (
	"encoding/binary"
	"net/netip"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// This file converts between plain values and the layouts of bpf/layout.h.

func bit[T ~uint8 | ~uint32](set bool) T {
	if set {
		return 1
	}
	return 0
}

func encodeAddr(addr netip.Addr) (a bpfAddr) {
	bytes := addr.As16()
	for i := range a.Word {
		a.Word[i] = binary.NativeEndian.Uint32(bytes[4*i:])
	}
	return a
}

func (a *bpfAddr) decode() netip.Addr {
	var bytes [16]byte
	for i, word := range a.Word {
		binary.NativeEndian.PutUint32(bytes[4*i:], word)
	}
	return netip.AddrFrom16(bytes).Unmap()
}

// Both tries match on 96 bits of their own before the part that varies.
const (
	fixedBits  = 96
	mappedBits = 96 // before an IPv4 address
)

func encodeNetKey(k tables.NetKey) bpfNetKey {
	is4 := k.Net.Addr().Is4()
	return bpfNetKey{
		Prefixlen: fixedBits + mappedBits*bit[uint32](is4) + uint32(k.Net.Bits()),
		IsIpv4:    bit[uint32](is4),
		Ruleset:   uint64(k.RuleSet),
		Addr:      encodeAddr(k.Net.Addr()),
	}
}

func (k *bpfNetKey) decode() tables.NetKey {
	addr := k.Addr.decode()
	if k.IsIpv4 == 0 {
		addr = netip.AddrFrom16(addr.As16())
	}
	return tables.NetKey{
		RuleSet: tables.RuleSet(k.Ruleset),
		Net:     netip.PrefixFrom(addr, int(k.Prefixlen-fixedBits-mappedBits*k.IsIpv4)),
	}
}

func encodePortKey(k tables.PortKey) bpfPortKey {
	return bpfPortKey{
		Prefixlen: fixedBits + uint32(k.Bits),
		Table:     uint64(k.Table),
		Protocol:  k.Protocol,
		Port:      [2]uint8{uint8(k.Port >> 8), uint8(k.Port)},
	}
}

func (k *bpfPortKey) decode() tables.PortKey {
	return tables.PortKey{
		Table:    tables.PortTable(k.Table),
		Protocol: k.Protocol,
		Port:     binary.BigEndian.Uint16(k.Port[:]),
		Bits:     uint8(k.Prefixlen - fixedBits),
	}
}

func encodeRow(r tables.Row) bpfRow {
	return bpfRow{
		Enforced: bpfDecisions{Admin: uint32(r.Enforced.Admin), Lower: uint32(r.Enforced.Lower)},
		Audited:  bpfDecisions{Admin: uint32(r.Audited.Admin), Lower: uint32(r.Audited.Lower)},
	}
}

func (r *bpfRow) decode() tables.Row {
	return tables.Row{
		Enforced: tables.Decisions{Admin: tables.Decision(r.Enforced.Admin), Lower: tables.Decision(r.Enforced.Lower)},
		Audited:  tables.Decisions{Admin: tables.Decision(r.Audited.Admin), Lower: tables.Decision(r.Audited.Lower)},
	}
}

func encodePeerKey(k tables.PeerKey) bpfPeerKey {
	return bpfPeerKey{Ruleset: uint64(k.RuleSet), Identity: uint64(k.Identity)}
}

func (k *bpfPeerKey) decode() tables.PeerKey {
	return tables.PeerKey{RuleSet: tables.RuleSet(k.Ruleset), Identity: tables.Identity(k.Identity)}
}

func encodeNameKey(k tables.NameKey) bpfNameKey {
	return bpfNameKey{Ruleset: uint64(k.RuleSet), Owner: uint64(k.Owner), Addr: encodeAddr(k.Addr)}
}

func (k *bpfNameKey) decode() tables.NameKey {
	return tables.NameKey{RuleSet: tables.RuleSet(k.Ruleset), Owner: tables.Owner(k.Owner), Addr: k.Addr.decode()}
}

func encodeNameTables(t tables.NameTables) bpfNameTables {
	return bpfNameTables{Opening: uint64(t.Opening), Ongoing: uint64(t.Ongoing)}
}

func (t *bpfNameTables) decode() tables.NameTables {
	return tables.NameTables{Opening: tables.PortTable(t.Opening), Ongoing: tables.PortTable(t.Ongoing)}
}

func encodePortTable(t tables.PortTable) uint64 { return uint64(t) }

func decodePortTable(t *uint64) tables.PortTable { return tables.PortTable(*t) }

func encodeHostPort(p tables.HostPort) bpfHostPort {
	return bpfHostPort{Node: uint64(p.Node), Addr: encodeAddr(p.Addr), Port: p.Port, Protocol: p.Protocol}
}

func (p *bpfHostPort) decode() tables.HostPort {
	port := tables.HostPort{Node: tables.Owner(p.Node), Port: p.Port, Protocol: p.Protocol}
	if p.Addr != (bpfAddr{}) {
		port.Addr = p.Addr.decode()
	}
	return port
}

func encodeDenial(d tables.Denial) bpfDenial {
	return bpfDenial{Target: uint64(d.Target), Sender: uint64(d.Sender)}
}

func (d *bpfDenial) decode() tables.Denial {
	return tables.Denial{Target: tables.Target(d.Target), Sender: tables.Owner(d.Sender)}
}

func encodeLocal(l tables.Local) bpfLocal {
	return bpfLocal{Owner: uint64(l.Owner), Ifindex: uint32(l.Ifindex)}
}

func (l *bpfLocal) decode() tables.Local {
	return tables.Local{Owner: tables.Owner(l.Owner), Ifindex: int(l.Ifindex)}
}

// at returns the version that is in force at an epoch.
func (a *bpfAddress) at(epoch uint64) tables.Binding {
	b := a.Now
	if epoch < a.Since {
		b = a.Before
	}
	return tables.Binding{Identity: tables.Identity(b.Identity), Owner: tables.Owner(b.Owner)}
}

func encodeBinding(b tables.Binding) bpfBinding {
	return bpfBinding{Identity: uint64(b.Identity), Owner: uint64(b.Owner)}
}

// at returns the version that is in force at an epoch.
func (e *bpfEndpoint) at(epoch uint64) tables.Endpoint {
	sets := e.Now
	if epoch < e.Since {
		sets = e.Before
	}
	return tables.Endpoint{
		RuleSets:  [2]tables.RuleSet{tables.RuleSet(sets[0]), tables.RuleSet(sets[1])},
		Owner:     tables.Owner(e.Owner),
		Pod:       int(e.Pod),
		Bridge:    e.BridgeMac,
		Rejects:   e.Flags&uint32(bpfEndpointFlagENDPOINT_REJECTS) != 0,
		Routes:    e.Flags&uint32(bpfEndpointFlagENDPOINT_ROUTES) != 0,
		Learning:  e.Flags&uint32(bpfEndpointFlagENDPOINT_LEARNING) != 0,
		ByAddress: e.Flags&uint32(bpfEndpointFlagENDPOINT_BY_ADDRESS) != 0,
	}
}

func encodeRuleSets(sets [2]tables.RuleSet) [2]uint64 {
	return [2]uint64{uint64(sets[0]), uint64(sets[1])}
}

func encodeEndpoint(e tables.Endpoint) bpfEndpoint {
	return bpfEndpoint{
		Now:       encodeRuleSets(e.RuleSets),
		Owner:     uint64(e.Owner),
		Pod:       uint32(e.Pod),
		BridgeMac: e.Bridge,
		Flags: uint32(bpfEndpointFlagENDPOINT_BRIDGED)*bit[uint32](e.Bridge != [6]byte{}) |
			uint32(bpfEndpointFlagENDPOINT_ROUTES)*bit[uint32](e.Routes) |
			uint32(bpfEndpointFlagENDPOINT_REJECTS)*bit[uint32](e.Rejects) |
			uint32(bpfEndpointFlagENDPOINT_LEARNING)*bit[uint32](e.Learning) |
			uint32(bpfEndpointFlagENDPOINT_BY_ADDRESS)*bit[uint32](e.ByAddress),
	}
}
