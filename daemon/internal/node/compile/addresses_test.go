package compile

import (
	"maps"
	"net/netip"
	"slices"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

func TestOnlyTheLargestNamespaceLacksAddresses(t *testing.T) {
	const room, flood = 100, 2 * tables.MaxOverflowNets
	s, c := model.NewState(), New(Salt{}, defaultBudget, room)
	for n := range flood {
		addPods(s, pod("flood", 1000+n, nil))
	}
	c.Update(s)
	for n := range 40 {
		addPods(s, pod("modest", n, nil))
	}
	local, node := pod("flood", 500, nil), &model.Node{Name: "node", Addrs: []netip.Addr{host(1).Addr()}}
	start(s, local)
	s.Apply(model.Update{Nodes: map[string]*model.Node{node.Name: node}})
	change, all := c.Update(s), c.Result().Tables()
	if !slices.Equal(c.quota.short(), []string{"flood"}) || !c.Tight() || len(all.Addresses) != room || len(change.Addresses) != 2*42 {
		t.Fatalf("short are %q, with %d addresses listed and %d written", c.quota.short(), len(all.Addresses), len(change.Addresses))
	}
	nets := func() (n int) {
		for key := range maps.Keys(c.Result().Tables().Nets) {
			if key.RuleSet == tables.OverflowNets {
				n++
			}
		}
		return n
	}
	if nets() > tables.MaxOverflowNets {
		t.Errorf("the rest take %d rows", nets())
	}
	for addr := range s.Addrs() {
		_, listed := all.Addresses[addr]
		if !listed && all.Nets[tables.NetKey{RuleSet: tables.OverflowNets, Net: netip.PrefixFrom(addr, 28).Masked()}] == 0 {
			t.Fatalf("%s passes for an external address", addr)
		}
	}

	for _, step := range []struct{ stay, rows int }{{68, 10}, {58, 0}} {
		for n := step.stay; n < flood; n++ {
			s.Apply(model.Update{Pods: map[model.Key]*model.Pod{pod("flood", 1000+n, nil).Key: nil}})
		}
		c.Update(s)
		if nets() != step.rows || len(c.Result().Tables().Addresses) != room || (c.Result().Problems == nil) != (step.rows == 0) {
			t.Errorf("with %d pods left, %d rows are for overflow, want %d", step.stay, nets(), step.rows)
		}
	}
}
