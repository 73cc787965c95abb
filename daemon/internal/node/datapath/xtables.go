package datapath

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/google/nftables/xt"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// xtables attaches the verdict as xt_bpf matches in an nftables table.
//
// Anyone's `nft flush ruleset` removes that. So from_pod marks the packets that
// await a verdict, the table clears the mark, and a routing rule drops those
// that still have it.
type xtables struct {
	matchNew, matchOld *ebpf.Program
	id                 ebpf.ProgramID // matchNew's
	mark               uint32
	tidy               bool // the routing rules of earlier daemons have been removed
}

// The node's packets to itself keep whatever mark they have.
const loopbackIndex = 1

var nftTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: "latch"}

type nftChain struct {
	chain *nftables.Chain
	rules [][]expr.Any
}

func (*xtables) kind() Hook { return XtBPF }

func (x *xtables) attach() (missing bool, _ error) {
	// The rules come first: the new table would not clear the mark of an earlier daemon, which is still being set.
	missing, err := addMarkRules(x.mark)
	if err == nil && !x.tidy {
		err = removeMarkRules(x.mark)
	}
	if err != nil {
		return missing, err
	}
	x.tidy = true

	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return missing, err
	}
	defer conn.CloseLasting() //nolint:errcheck // every change has been acknowledged
	comment := userdata.AppendString(nil, userdata.TypeComment, fmt.Sprint("program ", x.id))
	if !x.intact(conn, comment) {
		missing = true
		loadMatch()
		// Starting over is for a table that someone has reshaped: it unhooks the chains for a moment.
		if err := x.write(conn, comment, false); err != nil || !x.intact(conn, comment) {
			if err := x.write(conn, comment, true); err != nil {
				return true, fmt.Errorf("write nftables table inet latch (needs the modules nft_compat, nft_ct and xt_bpf): %w", err)
			}
		}
	}
	return missing, nil
}

// loadMatch has the kernel load xt_bpf, which it does for a request about
// IPv4 but not for a rule in an inet table. If it cannot, the rule will fail.
func loadMatch() {
	ask := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFT_COMPAT<<8, unix.NLM_F_ACK) // its only message
	ask.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_INET})
	ask.AddData(nl.NewRtAttr(unix.NFTA_COMPAT_NAME, nl.ZeroTerminated("bpf")))
	ask.AddData(nl.NewRtAttr(unix.NFTA_COMPAT_REV, nl.BEUint32Attr(1)))
	ask.AddData(nl.NewRtAttr(unix.NFTA_COMPAT_TYPE, nl.BEUint32Attr(0)))
	_, _ = ask.Execute(unix.NETLINK_NETFILTER, 0)
}

func (*xtables) present() bool {
	rules, _ := (&nftables.Conn{}).GetRules(nftTable, &nftables.Chain{Name: "postrouting"}) // none, if that fails
	return len(rules) > 0
}

func (x *xtables) intact(conn *nftables.Conn, comment []byte) bool {
	table, err := conn.ListTableOfFamily(nftTable.Name, nftTable.Family)
	if err != nil || table.Flags != 0 { // the one flag that can be set later is dormant
		return false
	}
	for _, c := range x.chains() {
		rules, err := conn.GetRules(nftTable, c.chain)
		foreign := func(r *nftables.Rule) bool { return !slices.Equal(r.UserData, comment) }
		if err != nil || len(rules) != len(c.rules) || slices.ContainsFunc(rules, foreign) {
			return false
		}
	}
	return true
}

// write replaces the table's rules in one transaction.
func (x *xtables) write(conn *nftables.Conn, comment []byte, startOver bool) error {
	if startOver {
		conn.DelTable(nftTable)
	}
	conn.AddTable(nftTable)
	conn.FlushTable(nftTable)
	for _, c := range x.chains() {
		conn.AddChain(c.chain)
		for _, rule := range c.rules {
			conn.AddRule(&nftables.Rule{Table: nftTable, Chain: c.chain, Exprs: rule, UserData: comment})
		}
	}
	return conn.Flush()
}

func (x *xtables) chains() []nftChain {
	chain := func(name string, hook *nftables.ChainHook, priority nftables.ChainPriority, rules ...[]expr.Any) nftChain {
		return nftChain{&nftables.Chain{Table: nftTable, Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: &priority}, rules}
	}
	rules := [][]expr.Any{dropIf(expr.CmpOpNeq, x.matchNew), dropIf(expr.CmpOpEq, x.matchOld)}
	return []nftChain{
		chain("prerouting", nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw, []expr.Any{
			&expr.Meta{Key: expr.MetaKeyIIF, Register: 1},
			&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: binary.NativeEndian.AppendUint32(nil, loopbackIndex)},
			&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
			mask(^x.mark),
			&expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true},
		}),
		chain("postrouting", nftables.ChainHookPostrouting, postroutingPriority, rules...),
		chain("input", nftables.ChainHookInput, inputPriority, rules...),
	}
}

// dropIf is `ct state & (new|untracked) OP 0`, the program's match, and a drop.
func dropIf(op expr.CmpOp, program *ebpf.Program) []expr.Any {
	// struct xt_bpf_info_v1: a mode, a descriptor, and room for what other modes need.
	const size, byDescriptor = 528, 2
	info := make(xt.Unknown, size)
	binary.NativeEndian.PutUint16(info, byDescriptor)
	binary.NativeEndian.PutUint32(info[4:], uint32(program.FD()))
	return []expr.Any{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		mask(expr.CtStateBitNEW | expr.CtStateBitUNTRACKED),
		&expr.Cmp{Op: op, Register: 1, Data: make([]byte, 4)},
		&expr.Match{Name: "bpf", Rev: 1, Info: &info},
		&expr.Verdict{Kind: expr.VerdictDrop},
	}
}

func mask(bits uint32) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: binary.NativeEndian.AppendUint32(nil, bits), Xor: make([]byte, 4)}
}

func (*xtables) detach() error {
	if err := removeMarkRules(0); err != nil {
		return err
	}
	conn := &nftables.Conn{}
	if table, _ := conn.ListTableOfFamily(nftTable.Name, nftTable.Family); table == nil {
		return nil // no table, or no nftables
	}
	conn.DelTable(nftTable)
	return conn.Flush()
}
