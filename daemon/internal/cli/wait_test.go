package cli

import (
	"strings"
	"testing"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/internal/must"
)

func TestWaitTellsAFullStatusFromASilentHub(t *testing.T) {
	full := v1alpha1.PolicyList{Omitted: 1, Policies: []v1alpha1.PolicyEntry{{Kind: model.KindNetworkPolicy, Name: "other", ResourceVersion: "10"}}}
	for version, want := range map[uint64]string{9: "status is full", 11: "is latch-hub running?"} {
		var out strings.Builder
		w := &awaited{Kind: model.KindNetworkPolicy, Name: "db", version: version}
		must.NoError(t, w.update(full))
		(&app{out: &printer{w: &out}}).printAwaited(w)
		if !strings.Contains(out.String(), want) {
			t.Errorf("version %d: got %q, want %q", version, &out, want)
		}
	}
}
