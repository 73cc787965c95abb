package proxy

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const masqueradeBit = 0x4000

// syncRules replaces the tables of both families in one transaction.
func syncRules(mode Mode, services []Service) error {
	conn, err := nftables.New(nftables.WithSockOptions(largeBuffers))
	if err != nil {
		return err
	}
	for _, family := range []nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6} {
		r := ruleset{conn: conn, mode: mode, v4: family == nftables.TableFamilyIPv4}
		r.write(family, slices.DeleteFunc(slices.Clone(services), func(s Service) bool {
			return s.Frontend.Addr().Is4() != r.v4
		}))
	}
	return conn.Flush()
}

// largeBuffers makes room for a transaction of several hundred rules and their echoes.
func largeBuffers(conn *netlink.Conn) error {
	const size = 8 << 20
	return errors.Join(conn.SetWriteBuffer(size), conn.SetReadBuffer(size))
}

// A ruleset writes one family's rules. Outside nftables mode, its actions are
// the xtables targets that the iptables program would ask for.
type ruleset struct {
	conn *nftables.Conn
	mode Mode
	v4   bool
}

func (r ruleset) write(family nftables.TableFamily, services []Service) {
	// xtables targets insist on these table names.
	nat := r.conn.AddTable(&nftables.Table{Family: family, Name: "nat"})
	filter := r.conn.AddTable(&nftables.Table{Family: family, Name: "filter"})
	r.conn.FlushTable(nat)
	r.conn.FlushTable(filter)

	rewrite := r.conn.AddChain(&nftables.Chain{Table: nat, Name: "services"})
	r.add(r.hook(nat, "prerouting", nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest), jump(rewrite))
	r.add(r.hook(nat, "output", nftables.ChainHookOutput, nftables.ChainPriorityNATDest), jump(rewrite))
	postrouting := r.hook(nat, "postrouting", nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	r.add(postrouting, marked(), toggleMark(), r.masquerade())

	refuse := r.conn.AddChain(&nftables.Chain{Table: filter, Name: "no-endpoints"})
	forward := r.hook(filter, "forward", nftables.ChainHookForward, nftables.ChainPriorityFilter)
	r.add(r.hook(filter, "input", nftables.ChainHookInput, nftables.ChainPriorityFilter), inState(expr.CtStateBitNEW), jump(refuse))
	r.add(r.hook(filter, "output", nftables.ChainHookOutput, nftables.ChainPriorityFilter), inState(expr.CtStateBitNEW), jump(refuse))
	r.add(forward, inState(expr.CtStateBitNEW), jump(refuse))

	for _, s := range services {
		frontend := r.sentTo(s.Protocol, s.Frontend)
		if s.Masquerade {
			r.add(rewrite, frontend, toggleMark())
		}
		if r.mode == IPVS && !s.HostPort {
			for _, backend := range s.Backends {
				r.add(postrouting, r.sentFrom(backend.Addr()), r.sentTo(s.Protocol, backend), r.masquerade())
			}
			continue
		}
		if len(s.Backends) == 0 {
			r.add(refuse, frontend, r.reject())
		}
		for i, backend := range s.Backends {
			chosen := slices.Concat(frontend, oneIn(len(s.Backends)-i))
			if !s.Masquerade {
				r.add(rewrite, r.sentFrom(backend.Addr()), chosen, toggleMark(), r.dnat(backend))
			}
			r.add(rewrite, chosen, r.dnat(backend))
		}
	}
}

func (r ruleset) hook(table *nftables.Table, name string, hook *nftables.ChainHook, priority *nftables.ChainPriority) *nftables.Chain {
	return r.conn.AddChain(&nftables.Chain{Table: table, Name: name, Type: nftables.ChainType(table.Name), Hooknum: hook, Priority: priority})
}

func (r ruleset) add(chain *nftables.Chain, parts ...[]expr.Any) {
	r.conn.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: slices.Concat(parts...)})
}

func (r ruleset) sentFrom(addr netip.Addr) []expr.Any {
	if r.v4 {
		return field(expr.PayloadBaseNetworkHeader, 12, addr.AsSlice())
	}
	return field(expr.PayloadBaseNetworkHeader, 8, addr.AsSlice())
}

func (r ruleset) sentTo(protocol uint8, to netip.AddrPort) []expr.Any {
	offset := uint32(24)
	if r.v4 {
		offset = 16
	}
	return slices.Concat(
		field(expr.PayloadBaseNetworkHeader, offset, to.Addr().AsSlice()),
		[]expr.Any{&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, &expr.Cmp{Register: 1, Data: []byte{protocol}}},
		field(expr.PayloadBaseTransportHeader, 2, binaryutil.BigEndian.PutUint16(to.Port())),
	)
}

func (r ruleset) dnat(to netip.AddrPort) []expr.Any {
	ip := to.Addr().AsSlice()
	if r.mode != NFTables {
		return []expr.Any{&expr.Target{Name: "DNAT", Rev: 2, Info: &xt.NatRange2{NatRange: xt.NatRange{
			Flags: uint(xt.NatRangeMapIPs | xt.NatRangeProtoSpecified),
			MinIP: ip, MaxIP: ip, MinPort: to.Port(), MaxPort: to.Port(),
		}}}}
	}
	family := uint32(unix.NFPROTO_IPV6)
	if r.v4 {
		family = unix.NFPROTO_IPV4
	}
	return []expr.Any{
		&expr.Immediate{Register: 1, Data: ip},
		&expr.Immediate{Register: 2, Data: binaryutil.BigEndian.PutUint16(to.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: family, RegAddrMin: 1, RegProtoMin: 2},
	}
}

func (r ruleset) masquerade() []expr.Any {
	if r.mode == NFTables {
		return []expr.Any{&expr.Masq{FullyRandom: true}}
	}
	// struct nf_nat_range, or for IPv4 a list of one struct nf_nat_ipv4_range.
	info := append(word(uint32(xt.NatRangeProtoRandomFully)), make([]byte, 36)...)
	if r.v4 {
		info = slices.Concat(word(1), info[:20])
	}
	return []expr.Any{&expr.Target{Name: "MASQUERADE", Info: (*xt.Unknown)(&info)}}
}

// reject answers with "port unreachable".
func (r ruleset) reject() []expr.Any {
	code := uint8(4) // ICMPv6's code, which is also ip6t_REJECT's name for it
	if r.v4 {
		code = 3
	}
	if r.mode == NFTables {
		return []expr.Any{&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: code}}
	}
	info := append(word(uint32(code)), word(0)...)
	return []expr.Any{&expr.Target{Name: "REJECT", Info: (*xt.Unknown)(&info)}}
}

func field(base expr.PayloadBase, offset uint32, want []byte) []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: uint32(len(want))},
		&expr.Cmp{Register: 1, Data: want},
	}
}

func oneIn(n int) []expr.Any {
	return []expr.Any{
		&expr.Numgen{Register: 1, Modulus: uint32(n), Type: unix.NFT_NG_INCREMENTAL},
		&expr.Cmp{Register: 1, Data: word(0)},
	}
}

func inState(bit uint32) []expr.Any {
	return hasBit(&expr.Ct{Key: expr.CtKeySTATE, Register: 1}, bit)
}

func marked() []expr.Any {
	return hasBit(&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, masqueradeBit)
}

func hasBit(load expr.Any, bit uint32) []expr.Any {
	return []expr.Any{
		load,
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: word(bit), Xor: word(0)},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: word(0)},
	}
}

func toggleMark() []expr.Any {
	return []expr.Any{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: word(^uint32(0)), Xor: word(masqueradeBit)},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1},
	}
}

func jump(to *nftables.Chain) []expr.Any {
	return []expr.Any{&expr.Verdict{Kind: expr.VerdictJump, Chain: to.Name}}
}

func word(n uint32) []byte { return binaryutil.NativeEndian.PutUint32(n) }
