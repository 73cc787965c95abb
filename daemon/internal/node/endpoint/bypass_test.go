package endpoint

import (
	"strings"
	"testing"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

func TestAVethThatIsAddedLaterIsABypassAndIsAdoptedSoon(t *testing.T) {
	// No interface has these indexes, and so none has another's program.
	first, second := podnet.Veth{Index: 1 << 29, NetnsID: 7}, podnet.Veth{Index: 1<<29 + 1, NetnsID: 7}
	sandbox := &reconcile.Sandbox{Pod: &model.Pod{}, Interfaces: []reconcile.Interface{{Veth: first}}}
	a := &adopter{Node: &Node{Config: Config{CheckInterval: time.Hour}, Datapath: &datapath.Datapath{}, Health: health.New(nil)}}
	a.Health.Start()

	network := &podnet.Network{Veths: []podnet.Interface{{Name: "eth0", Veth: first}, {Name: "eth1", Veth: second}}}
	if way := a.bypassOf(sandbox, network); !strings.HasPrefix(way, "interface eth1 was added after ADD") {
		t.Errorf("the bypass is %q", way)
	}
	snapshot := &reconcile.Snapshot{Model: model.NewState(), Sandboxes: reconcile.Sandboxes{sandbox}}
	for veth, want := range map[podnet.Veth]time.Duration{second: unmanagedGrace, {Index: 1<<29 + 2, NetnsID: 8}: time.Hour} {
		if _, err := a.search(snapshot, podnet.Veths{first.Index: first, veth.Index: veth}); err != nil || a.untilNextCheck() != want {
			t.Errorf("with %+v, the next check is in %s, want %s (error %v)", veth, a.untilNextCheck(), want, err)
		}
	}
}
