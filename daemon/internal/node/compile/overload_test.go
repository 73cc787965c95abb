package compile

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

var clusterKey = model.ObjectID{Kind: model.KindClusterPolicy, Key: model.Key{Name: "cluster"}}

// replaced returns the policies that some local pod does not have as written.
func replaced(c *Compiler) []model.ObjectID {
	keys := map[model.ObjectID]bool{}
	for _, s := range c.subjects {
		for _, key := range s.replaced {
			keys[key] = true
		}
	}
	return slices.SortedFunc(maps.Keys(keys), model.ObjectID.Compare)
}

func replacedIn(c *Compiler) []string { return slices.Sorted(maps.Keys(c.replaced)) }

func overflowing(c *Compiler) []string { return slices.Sorted(maps.Keys(c.overflowing)) }

func overflowPods(c *Compiler) (count int) {
	for _, binding := range c.Result().Tables().Addresses {
		if binding.Identity == tables.Overflow {
			count++
		}
	}
	return count
}

func identityOf(c *Compiler, p *model.Pod) tables.Identity {
	return c.bindings.get(p.Namespace, p.Claims[0].Addr).compiled().Identity
}

func admits(c *Compiler, to model.PodID, from *model.Pod) bool {
	return c.subjects[to].sets[model.Ingress].peers.Get(identityOf(c, from)) != 0
}

// fromExternal returns what a pod's ingress says about any external address.
func fromExternal(c *Compiler, to model.PodID) tables.Decisions {
	all, set := c.Result().Tables(), c.Result().Pod(to).RuleSets[model.Ingress]
	table := all.Nets[tables.NetKey{RuleSet: set, Net: netip.MustParsePrefix("0.0.0.0/0")}]
	return all.Ports[tables.PortKey{Table: table}].Enforced
}

func degraded(c *Compiler) []string {
	namespaces := map[string]bool{}
	for id := range c.subjects {
		if c.Result().Pod(id).Degraded != "" {
			namespaces[id.Namespace] = true
		}
	}
	return slices.Sorted(maps.Keys(namespaces))
}

func warned(c *Compiler) (names []string) {
	for _, event := range c.Result().Warnings {
		names = append(names, event.Object.Key.String())
	}
	return names
}

func expect(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s: %q, want %q", what, got, want)
	}
}

func deletePods(s *model.State, namespace string, first, end int) {
	for n := first; n < end; n++ {
		s.Apply(model.Update{Pods: map[model.Key]*model.Pod{pod(namespace, n, nil).Key: nil}})
	}
}

func deletePolicy(s *model.State, key model.ObjectID) {
	s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{key: nil}})
}

func compileAnew(s *model.State, like *Compiler) *Compiler {
	fresh, c := model.NewState(), New(like.salt, like.budget, like.room)
	for ns := range s.Namespaces() {
		label(fresh, ns.Name, ns.Labels.Set())
	}
	addPods(fresh, slices.Collect(s.Pods())...)
	for id, sandbox := range s.Sandboxes() {
		fresh.SetSandbox(id, sandbox)
	}
	for p := range s.Policies() {
		fresh.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{p.ObjectID(): p}})
	}
	c.Update(fresh)
	return c
}

func TestNoOverloadOutlivesItsCause(t *testing.T) {
	// Each scenario overloads a node, and returns what takes the cause away.
	for name, scenario := range map[string]struct {
		budget, room int
		needsRetry   bool
		overload     func(s *model.State) (end func())
	}{
		"a policy is deleted": {1000, defaultRoom, false, func(s *model.State) func() {
			start(s, pod("db", 0, nil))
			admit(s, "db", "first", rules(150, fromHost)...)
			admit(s, "db", "second", rules(300, fromHost)[150:]...)
			return func() { deletePolicy(s, policyID("db", "first")) }
		}},
		"copies of a cluster policy go, and the tenant's rows are its own again": {4000, defaultRoom, false, func(s *model.State) func() {
			clusterPolicy(s, rules(100, fromHost)...)
			apart(s, "copier", 50)
			return func() {
				for n := 2; n < 50; n++ {
					deletePolicy(s, policyID("copier", fmt.Sprint("own-", n)))
				}
			}
		}},
		"the namespace's last pod goes": {1000, defaultRoom, false, func(s *model.State) func() {
			start(s, pod("db", 0, nil))
			admit(s, "db", "large", rules(500, fromHost)...)
			return func() { s.SetSandbox("db/pod-0", nil) }
		}},
		"some of its pods go": {4000, defaultRoom, true, func(s *model.State) func() {
			clusterPolicy(s, append(rules(100, fromHost), denyHTTP)...)
			copies(s, 50)
			return func() {
				for n := 5; n <= 50; n++ {
					s.SetSandbox(pod("copier", n, nil).String(), nil)
				}
			}
		}},
		"another namespace frees rows": {1000, defaultRoom, true, func(s *model.State) func() {
			for n, size := range []int{120, 125, 130} {
				start(s, pod(fmt.Sprint("db-", n), n, nil))
				admit(s, fmt.Sprint("db-", n), "hosts", rules(size, fromHost)...)
			}
			return func() { deletePolicy(s, policyID("db-0", "hosts")) }
		}},
		"the pods that selectors told apart go": {defaultBudget, defaultRoom, true, func(s *model.State) func() {
			splitOthers(s, maxIdentities+1)
			return func() { deletePods(s, "churn", 1000, 1001) }
		}},
		"the pods that made selectors slow go": {defaultBudget, defaultRoom, true, func(s *model.State) func() {
			populate(s)
			start(s, pod("db", 0, nil))
			admit(s, "db", "slow", rules(500, func(n int) model.Rule { return fromMatching(t, fmt.Sprint("!key-", n)) })...)
			return func() {
				for _, p := range slices.Collect(s.Pods()) {
					s.Apply(model.Update{Pods: map[model.Key]*model.Pod{p.Key: nil}})
				}
			}
		}},
		"identities go": {defaultBudget, defaultRoom, false, func(s *model.State) func() {
			split(s, maxIdentities+10)
			return func() { deletePods(s, "churn", 1000, 1010) }
		}},
		"the rule sets that selected them go": {10_000, defaultRoom, false, func(s *model.State) func() {
			apart(s, "victim", 12, fromPods(labels.Set{"app": "web"}))
			split(s, 1000)
			return func() {
				for n := range 10 {
					s.SetSandbox(pod("victim", 100+n, nil).String(), nil)
				}
			}
		}},
		"addresses go": {defaultBudget, 100, false, func(s *model.State) func() {
			split(s, 200)
			return func() { deletePods(s, "churn", 1000, 1150) }
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s, c := model.NewState(), New(Salt{}, scenario.budget, scenario.room)
			end := scenario.overload(s)
			c.Update(s)
			if c.Result().Problems == nil {
				t.Fatal("nothing is overloaded")
			}
			end()
			if scenario.needsRetry {
				c.Retry()
			}
			c.Update(s)
			got, want := c.Result(), compileAnew(s, c)
			if got.Problems != nil || got.Warnings != nil || degraded(c) != nil || len(c.replaced)+len(c.overflowing)+c.overflowPods != 0 {
				t.Errorf("left are %q, degraded pods in %q, and %v", got.Problems, degraded(c), c.replaced)
			}
			if diff := tables.Diff(got.Tables(), want.Result().Tables()); diff.Len() != 0 {
				t.Errorf("%d entries differ from a fresh compile", diff.Len())
			}
			// A selector's steps are those of its search, when there may have been more pods.
			for _, compiler := range []*Compiler{c, want} {
				for namespace := range compiler.spent {
					compiler.repriceSelectors(namespace)
				}
			}
			if !reflect.DeepEqual(c.accounts, want.accounts) {
				t.Errorf("the accounts are %+v, and of a fresh compile %+v", c.accounts, want.accounts)
			}
		})
	}
}

func TestARetryThatFailsWritesNothingAndWaitsForAChange(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	splitOthers(s, maxIdentities+10)
	start(s, pod("greedy", 0, nil))
	admit(s, "greedy", "enormous", enormousRules()...)
	c.Update(s)
	for len(c.retries) > 0 {
		c.Retry()
		if change := c.Update(s); change.Len() != 0 || c.Reassigned() || !c.Costly() {
			t.Errorf("a retry made %d writes in %d steps", change.Len(), c.work)
		}
	}
	expect(t, "warned", warned(c), "greedy/enormous", "nosy/split")
	c.Retry()
	c.Update(s)
	if c.work != 0 {
		t.Errorf("with nothing changed, a retry took %d steps", c.work)
	}
	start(s, pod("modest", 3, nil))
	start(s, pod("greedy", 4, nil))
	c.Update(s)
	if c.Costly() {
		t.Errorf("two new pods took %d steps", c.work)
	}
}

func TestPodsPastTheirNamespacesIdentitiesFailClosed(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	db := start(s, pod("db", 0, nil))
	admit(s, "db", "from-web", fromPods(labels.Set{"app": "web"}))
	start(s, pod("apart", 2, nil))
	admit(s, "apart", "from-api", fromPods(labels.Set{"app": "api"}))
	split(s, maxIdentities)
	c.Update(s)
	expect(t, "at the cap, problems", c.Result().Problems)

	late, other := pod("churn", 3, labels.Set{"app": "web"}), pod("other", 1, labels.Set{"app": "web"})
	addPods(s, late, other)
	c.Update(s)
	if overflowPods(c) != 1 || identityOf(c, late) != tables.Overflow || admits(c, db, late) || !admits(c, db, other) || !c.Reassigned() {
		t.Fatalf("%d pods overflow, and the newest has identity %d", overflowPods(c), identityOf(c, late))
	}
	expect(t, "degraded", degraded(c), "db")
	expect(t, "warned", warned(c), "db/from-web")

	deny := fromPods(labels.Set{"app": "rogue"})
	deny.Action, deny.AnyPort, deny.Ports = model.Deny, false, []model.Port{tcp(22, 22)}
	clusterPolicy(s, deny, fromPods(nil))
	c.Update(s)
	all := c.Result().Tables()
	table := all.Peers[tables.PeerKey{RuleSet: c.Result().Pod(db).RuleSets[model.Ingress], Identity: tables.Overflow}]
	ssh := all.Ports[tables.PortKey{Table: table, Protocol: 6, Port: 22, Bits: 24}].Enforced
	if _, others := all.Ports[tables.PortKey{Table: table}]; ssh.Admin != tables.Decide(1, tables.Deny) || others {
		t.Errorf("an overflow peer gets %+v on port 22, and a row for other ports: %v; want only the Deny", ssh, others)
	}
	expect(t, "under a Deny, degraded", degraded(c), "apart", "churn", "db")
}

func TestALocalPodWithTheOverflowIdentityIsDegraded(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, 1)
	first := start(s, pod("db", 0, nil))
	c.Update(s)
	second := start(s, pod("db", 1, nil))
	c.Update(s)
	if a, b := c.Result().Pod(first).Degraded, c.Result().Pod(second).Degraded; a != "" || !strings.Contains(b, "overflow identity") {
		t.Errorf("the pod that fits is degraded by %q, and the other by %q", a, b)
	}
}

func TestIdentitiesCountAgainstTheNamespaceThatTellsThemApart(t *testing.T) {
	for name, size := range map[string]struct{ budget, pods, friends int }{"identities": {defaultBudget, maxIdentities + 10, 1}, "rows": {10_000, 1000, 12}} {
		t.Run(name, func(t *testing.T) {
			s, c := model.NewState(), New(Salt{}, size.budget, defaultRoom)
			nosy, friend := splitOthers(s, size.pods)
			admit(s, "nosy", "from-web", fromPods(labels.Set{"app": "web"}))
			admit(s, "friend", "shares-a-selector", fromPods(labels.Set{"bit-0": "1"}))
			apart(s, "popular", size.friends, fromPods(labels.Set{"app": "web"}))
			c.Update(s)
			if peer := pod("churn", 1001, nil); overflowPods(c) != 0 || !admits(c, friend, peer) || !admits(c, nosy, peer) {
				t.Errorf("%d pods overflow, or a policy that fits does not admit them", overflowPods(c))
			}
			expect(t, "warned", warned(c), "nosy/split")
			expect(t, "degraded", degraded(c), "nosy")
		})
	}
}

func TestSeveralNamespacesThatTellPodsApartAllLoseTheirPolicies(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	for n, namespace := range []string{"first", "second", "third"} {
		start(s, pod(namespace, n, nil))
		admit(s, namespace, "split", byBits(strings.Replace(namespace, "third", "second", 1), 0, 13)...)
	}
	for n := range maxIdentities {
		addNumbered(s, n, map[string]int{"first": 1 + n})
	}
	c.Update(s)
	for n := range maxIdentities + 3 {
		addNumbered(s, maxIdentities+n, map[string]int{"second": 1 + n})
	}
	c.Update(s)
	expect(t, "overflowing", overflowing(c))
	expect(t, "replaced in", replacedIn(c), "second", "third")
}

// A tenant can label its pods, or number their ports, against others' ordinary selectors.
func TestPodsThatSplitThemselvesCostOthersNoPolicy(t *testing.T) {
	t.Run("labels", func(t *testing.T) {
		s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
		for n := range 13 {
			start(s, pod(fmt.Sprint("victim-", n), n, nil))
			admit(s, fmt.Sprint("victim-", n), "one", byBits("bit-", n, n+1)...)
		}
		for n := range maxIdentities + 10 {
			addNumbered(s, n, map[string]int{"bit-": 1 + n})
		}
		c.Update(s)
		expect(t, "overflowing", overflowing(c), "churn")
		expect(t, "replaced in", replacedIn(c))
	})
	t.Run("ports", func(t *testing.T) {
		s, c := model.NewState(), New(Salt{}, 4000, defaultRoom)
		start(s, pod("victim", 0, nil))
		p := *s.Policy(admit(s, "victim", "to-http"))
		p.Sides[model.Egress] = model.Side{Isolates: true, Rules: []model.Rule{{Action: model.Accept, AnyPeer: true, Ports: []model.Port{{Name: "http"}}}}}
		s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{p.ObjectID(): &p}})
		for n := range 3000 {
			peer := pod("churn", 1000+n, nil)
			peer.Ports = []model.NamedPort{{Name: "http", Protocol: model.TCP, Port: uint16(1 + n)}}
			addPods(s, peer)
		}
		c.Update(s)
		expect(t, "overflowing", overflowing(c), "churn")
		expect(t, "replaced in", replacedIn(c))
	})
}

func TestManyRuleSetsCostTheirPeersNoIdentity(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 10_000, defaultRoom)
	split(s, 300)
	apart(s, "greedy", 100, fromPods(labels.Set{"app": "web"}))
	c.Update(s)
	expect(t, "overflowing", overflowing(c))
	expect(t, "replaced in", replacedIn(c), "greedy")
}

func TestNoTenantLosesAPolicyForHowOthersSplitItsPods(t *testing.T) {
	for _, size := range []struct{ ruleSets, fillers int }{{24, 0}, {9, 3}} {
		s, c := model.NewState(), New(Salt{}, 4000, defaultRoom)
		splitOthers(s, 200)
		for n := range size.fillers {
			start(s, pod(fmt.Sprint("filler-", n), 10+n, nil))
			admit(s, fmt.Sprint("filler-", n), "hosts", rules(300, fromHost)...)
		}
		apart(s, "churn", size.ruleSets, fromPods(labels.Set{"app": "web"}))
		c.Update(s)
		expect(t, fmt.Sprintf("with %+v, warned", size), warned(c), "nosy/split")
	}
}

func TestAnAuditedClusterPolicyAltersNoEnforcement(t *testing.T) {
	for name, size := range map[string]struct{ tenants, hosts int }{"past a cap": {1, 400}, "past the budget": {5, 200}} {
		s, c := model.NewState(), New(Salt{}, 2000, defaultRoom)
		for n := range size.tenants {
			start(s, pod(fmt.Sprint("db-", n), n, nil))
			admit(s, fmt.Sprint("db-", n), "own", rules(50, fromHost)...)
		}
		clusterPolicy(s, rules(size.hosts, fromHost)...)
		audit(s, clusterKey)
		c.Update(s)
		expect(t, name+", warned", warned(c), "cluster")
		expect(t, name+", degraded", degraded(c))
		clusterPolicy(s, fromHost(0))
		audit(s, clusterKey)
		c.Update(s)
		expect(t, name+", once it had shrunk, warned", warned(c))
	}
}

func TestAuditedSelectorsCostNoIdentityAndNoEnforcedPolicy(t *testing.T) {
	for _, kinds := range []int{4000, maxIdentities} {
		s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
		start(s, pod("nosy", 1, nil))
		admit(s, "nosy", "split", byBits("bit-", 0, 13)...)
		for n := range 4200 {
			addNumbered(s, n, map[string]int{"bit-": 1 + n%kinds, "extra-": n / kinds})
		}
		c.Update(s)
		clusterPolicy(s, byBits("extra-", 0, 1)...)
		audit(s, clusterKey)
		if change := c.Update(s); change.Len() != 0 {
			t.Errorf("beside %d identities, it made %d writes", kinds, change.Len())
		}
		expect(t, "warned", warned(c), "cluster")
		expect(t, "degraded", degraded(c))
	}
}

func TestAnAuditedPolicyThatFitsOutlastsAnEnforcedOneThatCannot(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
	label(s, "trial", labels.Set{model.ModeLabel: model.ModeAudit})
	start(s, pod("trial", 9, nil))
	admit(s, "trial", "small", fromHost(0))
	for n := range 3 {
		start(s, pod(fmt.Sprint("large-", n), n, nil))
		admit(s, fmt.Sprint("large-", n), "hosts", rules(130+n, fromHost)...)
	}
	c.Update(s)
	expect(t, "warned", warned(c), "large-2/hosts")
}

func TestAnAuditedPolicyThatDoesNotFitIsolatesOnlyOnceEnforced(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
	label(s, "trial", labels.Set{model.ModeLabel: model.ModeAudit})
	trial := start(s, pod("trial", 9, nil))
	admit(s, "trial", "large", rules(500, fromHost)...)
	for _, want := range []tables.Action{tables.Accept, tables.Isolate} {
		c.Update(s)
		if got := fromExternal(c, trial).Lower.Action(); got != want || (degraded(c) != nil) != (want == tables.Isolate) {
			t.Errorf("the action is %d, want %d; degraded are %q", got, want, degraded(c))
		}
		expect(t, "warned", warned(c), "trial/large")
		label(s, "trial", nil)
	}
}

func TestCopiesOfAClusterPolicyCloseOnlyTheTenantWhoMakesThem(t *testing.T) {
	for name, makeCopies := range map[string]func(*model.State) model.PodID{
		"by policies": func(s *model.State) model.PodID { return apart(s, "copier", 50) },
		"by named ports": func(s *model.State) model.PodID {
			copies(s, 50)
			return pod("copier", 50, nil).ID()
		},
	} {
		s, c := model.NewState(), New(Salt{}, 4000, defaultRoom)
		clusterPolicy(s, slices.Concat(rules(100, fromHost), byBits("bit-", 0, 7), []model.Rule{denyHTTP})...)
		for n := range 100 {
			addNumbered(s, n, map[string]int{"bit-": 1 + n})
		}
		modest := start(s, pod("modest", 0, nil))
		c.Update(s)
		before := c.Result().Pod(modest)
		copier := makeCopies(s)
		c.Update(s)
		if got := fromExternal(c, copier); c.rows > c.budget || c.Result().Pod(modest) != before || got.Admin != tables.Decide(1, tables.Deny) {
			t.Errorf("%s: with %d rows, external addresses get %+v, and the other tenant %+v", name, c.rows, got, c.Result().Pod(modest))
		}
		expect(t, name+", degraded", degraded(c), "copier")
		expect(t, name+", overflowing", overflowing(c))
	}
}

func TestCopiesThatNearlyFillTheNodeCostOthersNoPolicy(t *testing.T) {
	for count := 5; count < 25; count++ {
		s, c := model.NewState(), New(Salt{}, 4000, defaultRoom)
		clusterPolicy(s, append(rules(100, fromHost), denyHTTP)...)
		copies(s, count)
		for n := range 4 {
			start(s, pod(fmt.Sprint("modest-", n), 500+n, nil))
			admit(s, fmt.Sprint("modest-", n), "small", fromHost(0))
		}
		c.Update(s)
		if got := replacedIn(c); got != nil && !slices.Equal(got, []string{"copier"}) || c.rows > c.budget {
			t.Errorf("beside %d copies, policies are replaced in %q, with %d rows", count, got, c.rows)
		}
	}
}

func TestAnOversizedClusterPolicyClosesThePodsThatItSelects(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 100, defaultRoom)
	covered := labels.Set{"covered": "yes"}
	for n, namespace := range []string{"db", "web", "other"} {
		start(s, pod(namespace, n, nil))
	}
	label(s, "db", covered)
	label(s, "web", covered)
	clusterPolicy(s, append(rules(200, fromHost), denyHTTP)...)
	s.Policy(clusterKey).Subject.Namespaces = covered.AsSelector()
	c.Update(s)
	expect(t, "degraded", degraded(c), "db", "web")
	expect(t, "warned", warned(c), "cluster")
	label(s, "db", nil)
	c.Update(s)
	expect(t, "with one namespace outside the policy, degraded", degraded(c), "web")
}

// A thousand rule sets for 3,000 identities would need three million rows.
func TestAProductOfRuleSetsAndIdentitiesTakesBoundedWork(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget/8, defaultRoom)
	split(s, 3000)
	c.Update(s)
	apart(s, "greedy", 1000, fromPods(labels.Set{"app": "web"}))
	c.Update(s)
	expect(t, "replaced in", replacedIn(c), "greedy")
	expect(t, "overflowing", overflowing(c))
	// Each of three rounds may add and remove twice the budget.
	if limit := 16 * c.budget * stepsPerWrite; c.work > limit {
		t.Errorf("it took %d steps, want at most %d", c.work, limit)
	}
}
