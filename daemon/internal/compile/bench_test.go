package compile

import (
	"fmt"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

func BenchmarkRefusal(b *testing.B) {
	s, c := cluster.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	start(s, pod("greedy", 0, nil))
	enormous := enormousRules()
	for b.Loop() {
		admit(s, "greedy", "enormous", enormous...)
		c.Update(s)
	}
}

func BenchmarkNewRuleSet(b *testing.B) {
	s, c := cluster.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	for n := range 1000 {
		r := fromPods(labels.Set{"app": fmt.Sprint(n)})
		r.AnyPort, r.Ports = false, []cluster.Port{tcp(n+1, n+1)}
		admit(s, "db", fmt.Sprint("policy-", n), r)
		addPods(s, pod("web", 1+n, labels.Set{"app": fmt.Sprint(n)}))
	}
	start(s, pod("db", 0, nil))
	for n := 0; b.Loop(); n++ {
		admit(s, "db", "own", fromHost(n))
		c.Update(s)
	}
}
