package endpoint

import (
	"log/slog"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"github.com/latch-policy/latch/daemon/internal/sandboxed"
)

func TestMain(m *testing.M) { sandboxed.Main(m) }

// Adoption seeds twice, and a connection can open between the reads of either round.
func TestAKnownBackendBeatsAGuessInEitherOrder(t *testing.T) {
	config := datapath.DefaultConfig()
	config.Dir = sandboxed.BPFDir(t)
	dp, err := datapath.Open(config, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	defer dp.Close()
	const ifindex = 7
	if err := dp.Apply(tables.Tables{Endpoints: map[int]tables.Endpoint{ifindex: {Owner: 4, Pod: ifindex, Learning: true}}}); err != nil {
		t.Fatal(err)
	}
	s := &seeder{Node: &Node{Datapath: dp}}
	sandbox := &reconcile.Sandbox{Interfaces: []reconcile.Interface{{Veth: podnet.Veth{Index: ifindex}}}}
	service, backend := netip.MustParseAddrPort("10.96.0.1:80"), netip.MustParseAddrPort("10.244.2.2:8080")
	for port, guesses := range map[uint16][]bool{40000: {true, false}, 40001: {false, true}} {
		local := netip.AddrPortFrom(netip.MustParseAddr("10.244.1.2"), port)
		for _, guessed := range guesses {
			c := podnet.Connection{Protocol: unix.IPPROTO_TCP, Local: local, Remote: service, Far: backend, Outbound: true, Guessed: guessed}
			if guessed {
				c.Far = service
			}
			if err := s.seedOne(sandbox, c); err != nil {
				t.Fatal(err)
			}
		}
		q, _ := dp.Query(datapath.Tuple{Pod: ifindex, Local: local, Remote: service, Protocol: unix.IPPROTO_TCP})
		if got := netip.AddrPortFrom(q.Peer, q.Port); got != backend {
			t.Errorf("after guesses %v the flow leads to %s", guesses, got)
		}
	}
}
