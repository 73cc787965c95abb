package compile

import (
	"sync"
	"testing"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
	"k8s.io/apimachinery/pkg/labels"
)

func TestAResultNeverChanges(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, 500)
	db := start(s, pod("db", 0, nil))
	key := admit(s, "db", "from-web", fromPods(labels.Set{"app": "web"}), fromHost(0))
	split(s, 600)
	c.Update(s)
	first := c.Result()
	want, set := first.Tables(), first.Pod(db).RuleSets[model.Ingress]

	var reading sync.WaitGroup
	reading.Go(func() { first.Tables() })
	deletePods(s, "churn", 1000, 1300)
	c.Update(s)
	deletePolicy(s, key)
	c.Update(s)
	reading.Wait()
	if diff := tables.Diff(first.Tables(), want); diff.Len() != 0 || first.Pod(db).RuleSets[model.Ingress] != set {
		t.Errorf("later updates changed %d entries of a result", diff.Len())
	}
	if origin, ok := c.Result().Origin(set, tables.Decide(2, tables.Accept)); !ok || origin.Policy != key || origin.Index != 1 {
		t.Errorf("a rule set that has just gone has the origin %+v", origin)
	}
}

func TestOnlySoManyRuleSetsKeepTheirOrigins(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	db := start(s, pod("db", 0, nil))
	for n := range 3 * maxRetiredSets {
		// Every other version is the first, which so comes back after it has gone.
		admit(s, "db", "hosts", fromHost(n%2*n))
		c.Update(s)
		if _, ok := c.Result().Origin(c.Result().Pod(db).RuleSets[model.Ingress], tables.Decide(1, tables.Accept)); !ok {
			t.Fatalf("version %d has no origins", n)
		}
	}
	if got := c.Result().ruleSets.Len(); got != maxRetiredSets+2 {
		t.Errorf("the result has %d rule sets", got)
	}
}

func TestDomainsChangeOnlyWithTheEgressRuleSet(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	db := start(s, pod("db", 0, nil))
	allow := func(domain string) *Domains {
		p := &model.Policy{Kind: clusterKey.Kind, Key: clusterKey.Key, Subject: *fromPods(nil).Peers[0].Pods}
		p.Sides[model.Egress].Rules = []model.Rule{{Action: model.Accept, AnyPort: true, Peers: []model.Peer{{Domain: domain}}}}
		s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{p.ObjectID(): p}})
		c.Update(s)
		return c.Result().Pod(db).Domains
	}
	first := allow("a.example")
	admit(s, "db", "ingress", fromHost(0))
	start(s, pod("web", 1, nil))
	if again := allow("a.example"); first == nil || again != first {
		t.Errorf("equal rules have domains %p, then %p", first, again)
	}
	if other := allow("b.example"); other == first || len(other.Matching("b.example")) != 1 || !c.Reassigned() {
		t.Errorf("other rules have domains %+v", other)
	}
}
