package status

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// The view counts nodes by class. This looks at each in turn.
func TestAPolicysStateFollowsFromEachNode(t *testing.T) {
	id := model.ObjectID{Kind: model.KindNetworkPolicy, Key: model.Key{Namespace: "shop", Name: "db"}}
	met := map[v1alpha1.PolicyState]int{}
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		rare := func() bool { return random.Uint64N(1+seed) == 0 }
		s := &scope{namespace: "shop", versions: versions{20, 20}, policies: map[model.ObjectID]policy{id: {versions: versions{10, 10}, audit: seed%3 == 0}}}
		members, tracker := map[string]bool{}, &Tracker{daemons: map[string]*daemon{}}
		tracker.members = func() map[string]bool { return members }
		var lacking, troubled []string
		for n := range 40 {
			name, d := fmt.Sprintf("node-%02d", n), &daemon{versions: map[string]uint64{id.Kind: 10 + random.Uint64N(3), model.KindNamespace: 20}}
			members[name], tracker.daemons[name] = true, d
			ignores := false
			switch {
			case rare():
				delete(tracker.daemons, name)
				d.versions[id.Kind] = 0
			case rare():
				d.versions[model.KindNamespace]--
			case rare():
				d.unenforced, ignores = &hubv1.Cause{Reason: hubv1.ReasonNodeAudit}, seed%3 != 0
			case rare():
				d.unenforced, ignores = &hubv1.Cause{Reason: "Disabled"}, true
			}
			if rare() {
				d.degraded, ignores = map[model.ObjectID]*hubv1.Cause{id: {Reason: "OverLimit"}}, true
			}
			if d.versions[id.Kind] < 10 || d.versions[model.KindNamespace] < 20 {
				lacking = append(lacking, name)
			}
			if ignores && d.versions[id.Kind] >= 10 {
				troubled = append(troubled, name)
			}
		}
		state, blamed := v1alpha1.PolicyEnforced, lacking
		if troubled != nil {
			state, blamed = v1alpha1.PolicyDegraded, troubled
		} else if lacking != nil {
			state = v1alpha1.PolicyPending
		}
		met[state]++
		got := tracker.view().list(s).Policies[0]
		named := slices.EqualFunc(got.Nodes, blamed[:min(len(blamed), maxNamed)], func(n v1alpha1.NodeCause, name string) bool { return n.Name == name && n.Reason != "" })
		if got.State != state || int(got.NodeCount) != len(blamed) || !named {
			t.Fatalf("seed %d: got %+v, want %s on %v", seed, got, state, blamed)
		}
	}
	if len(met) != 3 {
		t.Errorf("the seeds gave only %v", met)
	}
}
