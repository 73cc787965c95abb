package packets

import (
	"fmt"
	"net"
	"slices"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const defaultMark = 0x40

// expectMarkedSocketsConnect dials a host from the node, as software that marks its own sockets does.
func expectMarkedSocketsConnect(t *testing.T, node *lab.Node, to *lab.Host, mark int) {
	t.Helper()
	lab.Serve(t, to, lab.TCP(openPort))
	dialer := net.Dialer{Timeout: must.Patience(), Control: func(_, _ string, socket syscall.RawConn) (err error) {
		_ = socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, mark) })
		return err
	}}
	for _, addr := range lab.At(openPort, to.Addrs...) {
		must.NoError(t, node.Do(func() error {
			conn, err := dialer.Dial("tcp", addr.String())
			if err != nil {
				return fmt.Errorf("with mark %#x: %w", mark, err)
			}
			return conn.Close()
		}))
	}
}

// markForwarded gives every packet that enters the node a bit, as another firewall might.
func markForwarded(t *testing.T, node *lab.Node, bit uint32) {
	t.Helper()
	editRuleset(t, node, func(nft *nftables.Conn) {
		table := nft.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "other"})
		chain := nft.AddChain(&nftables.Chain{
			Table: table, Name: "prerouting", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityMangle,
		})
		nft.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
			&expr.Immediate{Register: 1, Data: binaryutil.NativeEndian.PutUint32(bit)},
			&expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true},
		}})
	})
}

func TestTheMarkSparesTheNodesPacketsAndCanBeMoved(t *testing.T) {
	t.Parallel()
	s := newSite(t, oldHooks)
	node := s.patientNode(lab.NodeConfig{})
	w, outside := s.workload(node), s.outside(2)
	expectMarkedSocketsConnect(t, node, outside, defaultMark)
	expectMarkedSocketsConnect(t, node, w.server.Host, defaultMark)

	// The first release's rule must go too.
	first := netlink.NewRule()
	first.Priority, first.Type, first.Mark, first.Mask = 1, unix.RTN_BLACKHOLE, defaultMark, new(uint32(defaultMark))
	const moved = 1 << 30
	traffic := s.startTraffic(w.client.Host, w.server.Host)
	node.Restart(fmt.Sprintf("--packet-mark=%#x", moved))
	traffic.stop(t)
	node.Kill()
	must.NoError(t, node.Do(func() error { return netlink.RuleAdd(first) }))
	node.Start(fmt.Sprintf("--packet-mark=%#x", moved))
	if rules := markRules(t, node); len(rules) == 0 || slices.ContainsFunc(rules, func(r netlink.Rule) bool { return r.Mark != moved }) {
		t.Errorf("the routing rules are %v", rules)
	}
	markForwarded(t, node, defaultMark)
	w.expectWell(t)

	node.Kill()
	editRuleset(t, node, (*nftables.Conn).FlushRuleset)
	lab.Expect(t, lab.Deny(w.client, w.untrusted, open...))
	expectMarkedSocketsConnect(t, node, outside, moved)
}
