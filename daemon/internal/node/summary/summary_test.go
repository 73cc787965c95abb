package summary

import (
	"maps"
	"path/filepath"
	"testing"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/internal/must"
)

func egress(namespace, verdict, reason string) *adminv1.Flow {
	return &adminv1.Flow{
		Verdict: verdict, Reason: reason, Direction: adminv1.DirectionEgress, Protocol: "TCP",
		Source:      &adminv1.Party{Kind: adminv1.KindPod, Namespace: namespace, Pod: "web", Node: "here"},
		Destination: &adminv1.Party{Kind: adminv1.KindExternal, Address: "203.0.113.7", Port: 443},
	}
}

func TestAFloodThatMakesNoEntryBearsItsOwnLoss(t *testing.T) {
	notSYN := datapath.Event{Outcome: datapath.Denied, Tuple: datapath.Tuple{Protocol: uint8(model.TCP)}}
	for _, reason := range []string{adminv1.ReasonIsolated, adminv1.ReasonSpoofed} {
		s := New(Config{Node: "here", Outbox: must.Get(OpenOutbox(filepath.Join(t.TempDir(), "summaries.json")))})
		s.Observe(egress("quiet", adminv1.VerdictAllow, adminv1.ReasonNotIsolated), datapath.Event{Outcome: datapath.Allowed})
		for range 10 {
			s.Observe(egress("noisy", adminv1.VerdictDeny, reason), notSYN)
		}
		s.shareOut(7)
		if due, lost := s.Outbox.due(true); len(due) != 1 || !maps.Equal(lost, map[string]uint32{"noisy": 7}) {
			t.Errorf("%s: %d entries, and the loss is %v", reason, len(due), lost)
		}
	}
}
