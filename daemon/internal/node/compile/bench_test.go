package compile

import (
	"fmt"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

func BenchmarkRefusal(b *testing.B) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	start(s, pod("greedy", 0, nil))
	enormous := enormousRules()
	for b.Loop() {
		admit(s, "greedy", "enormous", enormous...)
		c.Update(s)
	}
}

func BenchmarkNewRuleSet(b *testing.B) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	for n := range 1000 {
		r := fromPods(labels.Set{"app": fmt.Sprint(n)})
		r.AnyPort, r.Ports = false, []model.Port{tcp(n+1, n+1)}
		admit(s, "db", fmt.Sprint("policy-", n), r)
		addPods(s, pod("web", 1+n, labels.Set{"app": fmt.Sprint(n)}))
	}
	start(s, pod("db", 0, nil))
	canary := *s.Policy(admit(s, "db", "canary", fromHost(0)))
	canary.Subject.Pods = labels.Set{"track": "canary"}.AsSelector()
	s.Apply(model.Update{Policies: map[model.Key]*model.Policy{canary.Key: &canary}})
	for b.Loop() {
		b.StopTimer()
		s.SetSandbox("db/pod-2000", nil)
		c.Update(s)
		b.StartTimer()
		start(s, pod("db", 2000, labels.Set{"track": "canary"}))
		c.Update(s)
	}
}
