package compile

import (
	"fmt"
	"runtime"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

func BenchmarkReplacement(b *testing.B) {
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
	s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{canary.ObjectID(): &canary}})
	for b.Loop() {
		b.StopTimer()
		s.SetSandbox("db/pod-2000", nil)
		c.Update(s)
		b.StartTimer()
		start(s, pod("db", 2000, labels.Set{"track": "canary"}))
		c.Update(s)
	}
}

// largeCluster has 150,000 pods, of which one runs here and admits a third of them.
func largeCluster() (*model.State, *model.Policy) {
	s := model.NewState()
	for n := range 150_000 {
		p := pod(fmt.Sprint("tenant-", n/30), n, labels.Set{"tier": fmt.Sprint(n % 3), "app": fmt.Sprint(n / 5)})
		p.Claims[0].Addr = host(n).Addr()
		addPods(s, p)
		label(s, p.Namespace, nil)
	}
	start(s, pod("db", 0, nil))
	return s, s.Policy(admit(s, "db", "broad", fromPods(labels.Set{"tier": "0"})))
}

func BenchmarkColdStart(b *testing.B) {
	for b.Loop() {
		b.StopTimer()
		s, _ := largeCluster()
		runtime.GC()
		b.StartTimer()
		New(Salt{}, defaultBudget, defaultRoom).Update(s)
	}
}

func BenchmarkRewrite50000Addresses(b *testing.B) {
	s, broad := largeCluster()
	c := New(Salt{}, defaultBudget, defaultRoom)
	c.Update(s)
	for n := 0; b.Loop(); n++ {
		s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{broad.ObjectID(): []*model.Policy{nil, broad}[n%2]}})
		c.Update(s)
	}
}

func BenchmarkOnePodChanges(b *testing.B) {
	s, _ := largeCluster()
	c := New(Salt{}, defaultBudget, defaultRoom)
	c.Update(s)
	for n := 0; b.Loop(); n++ {
		addPods(s, pod("web", 1, labels.Set{"tier": fmt.Sprint(n % 2)}))
		c.Update(s)
	}
}
