package reject

import (
	"net/netip"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
)

func TestWhichUnknownAddressesMayBeNewPods(t *testing.T) {
	s := model.NewState()
	s.Here = "here"
	s.Apply(model.Update{Nodes: map[string]*model.Node{
		"here": {Name: "here", PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")}},
		"there": {
			Name: "there", PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.244.2.0/24")},
			Addrs: []netip.Addr{netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("10.0.7.7")},
		},
	}})
	for name, c := range map[string]struct {
		own, peer   string
		known, want bool
	}{
		"in a node's range": {"10.244.1.5", "10.244.2.5", false, true},
		"a known pod":       {"10.244.1.5", "10.244.2.5", true, false},
		"outside the ranges that the primary uses": {"10.244.1.5", "10.244.99.5", false, false},
		"near a pod that is in no range":           {"10.0.5.5", "10.0.9.9", false, true},
		"far from it":                              {"10.0.5.5", "10.1.9.9", false, false},
		"near a pod in another node's range":       {"10.244.2.9", "10.244.99.5", false, true},
		"a node":                                   {"10.0.5.5", "10.0.0.2", true, false},
		"an address that a node holds for pods":    {"10.0.5.5", "10.0.7.7", true, true},
	} {
		var e datapath.Event
		e.Query.Peer, e.Result.KnowsPeer = netip.MustParseAddr(c.peer), c.known
		if got := mayBeNewPod(s, netip.MustParseAddr(c.own), e); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
