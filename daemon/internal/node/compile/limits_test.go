package compile

import (
	"fmt"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

const defaultBudget, defaultRoom = 1 << 18, 1 << 19

func rules(count int, rule func(n int) model.Rule) (all []model.Rule) {
	for n := range count {
		all = append(all, rule(n))
	}
	return all
}

func tcp(first, last int) model.Port {
	return model.Port{Protocol: model.TCP, First: uint16(first), Last: uint16(last)}
}

func host(n int) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{198, byte(n >> 16), byte(n >> 8), byte(n)}), 32)
}

func fromHost(n int) model.Rule {
	return model.Rule{Action: model.Accept, Ports: []model.Port{tcp(80, 80)}, Peers: []model.Peer{{Block: &model.Block{Net: host(n)}}}}
}

func fromMatching(t *testing.T, selector string) model.Rule {
	pods, err := labels.Parse(selector)
	if err != nil {
		t.Fatal(err)
	}
	r := fromPods(nil)
	r.Peers[0].Pods.Pods = pods
	return r
}

// populate adds 10,000 pods in 500 namespaces.
func populate(s *model.State) {
	for n := range 10_000 {
		addPods(s, pod(fmt.Sprint("tenant-", n%500), 1000+n, labels.Set{"app": fmt.Sprint("app-", n%2000), "managed-by": "helm"}))
	}
}

func TestWorkFollowsWhatASelectorCanMatch(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	populate(s)
	start(s, pod("db", 0, nil))
	c.Update(s)
	admit(s, "elsewhere", "broad", fromPods(labels.Set{"managed-by": "helm"}))
	if change := c.Update(s); change.Len() != 0 || len(c.effort) != 0 {
		t.Errorf("a policy without a pod here made %d writes and took %v", change.Len(), c.effort)
	}
	admit(s, "db", "narrow", fromPods(labels.Set{"app": "app-7", "managed-by": "helm"}))
	if change := c.Update(s); len(change.Addresses) != 5 || c.effort["db"] > 5000 {
		t.Errorf("a selector for five pods bound %d addresses and took %v", len(change.Addresses), c.effort)
	}
	admit(s, "db", "narrow", fromPods(labels.Set{"managed-by": "helm", "app": "app-7"}))
	if change := c.Update(s); change.Len() != 0 {
		t.Errorf("an equal policy changed %+v", change)
	}
}

func TestSelectorsThatNameNamespacesLookNowhereElse(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	populate(s)
	start(s, pod("db", 0, nil))
	c.Update(s)
	for selector, want := range map[string]int{"=tenant-7": 20, " in (tenant-8, tenant-9, absent)": 40} {
		r := fromPods(labels.Set{"managed-by": "helm"})
		r.Peers[0].Pods.Namespaces = fromMatching(t, "kubernetes.io/metadata.name"+selector).Peers[0].Pods.Pods
		admit(s, "db", selector, r)
		before := c.spent["db"].steps
		if change := c.Update(s); len(change.Addresses) != want || c.spent["db"].steps-before > 500 {
			t.Errorf("%s bound %d addresses in %d steps, want %d", selector, len(change.Addresses), c.spent["db"].steps-before, want)
		}
	}
}

func TestTenThousandPoliciesFitOnOnePod(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	start(s, pod("db", 0, nil))
	for n := range 10_000 {
		addPods(s, pod("db", 1+n, labels.Set{"app": fmt.Sprint(n)}))
		own := fromPods(labels.Set{"app": fmt.Sprint(n % 4000)})
		own.Peers[0].Pods.Namespace = "db"
		admit(s, "db", fmt.Sprint("policy-", n), own, fromHost(n))
	}
	if change := c.Update(s); len(c.Refused())+len(c.Crowded()) != 0 || len(change.Peers) != 4000 || len(change.Nets) < 10_000 {
		t.Errorf("refused %d policies, crowded %v, with %d and %d rows", len(c.Refused()), c.Crowded(), len(change.Peers), len(change.Nets))
	}
}

// Each of these would take minutes or gigabytes. The cap on time is one on steps, which no load changes.
func TestEnormousPoliciesAreRefusedWithLittleWork(t *testing.T) {
	manyPorts := model.Rule{Action: model.Accept, AnyPeer: true}
	manyHosts := model.Rule{Action: model.Accept, AnyPort: true}
	for n := range 30_000 {
		manyPorts.Ports = append(manyPorts.Ports, tcp(n+1, 65535-n))
		manyHosts.Peers = append(manyHosts.Peers, fromHost(n).Peers...)
	}
	open := func(int) model.Rule { return model.Rule{Action: model.Accept, AnyPeer: true, AnyPort: true} }
	sparse := func(n int) model.Rule {
		return model.Rule{Action: model.Accept, AnyPeer: true, Ports: []model.Port{tcp(2*n, 2*n)}}
	}
	for name, c := range map[string]struct {
		copies int
		rules  []model.Rule
	}{
		"many rows":             {1, append(rules(5000, fromHost), rules(5000, sparse)...)},
		"nested ranges":         {1, append(rules(5000, fromHost), manyPorts)},
		"many rules, one table": {1, append(rules(50_000, open), manyHosts)},
		"slow selectors":        {1, rules(20_000, func(n int) model.Rule { return fromMatching(t, fmt.Sprint("app notin (x", n, ")")) })},
		"many policies":         {32, append(rules(1000, fromHost), rules(1000, sparse)...)},
	} {
		t.Run(name, func(t *testing.T) {
			s, compiler := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
			populate(s)
			start(s, pod("greedy", 0, nil))
			modest := start(s, pod("modest", 1, nil))
			admit(s, "modest", "small", fromPods(labels.Set{"app": "app-1"}))
			compiler.Update(s)
			before := compiler.RuleSets(modest)
			for n := range c.copies {
				admit(s, "greedy", fmt.Sprint("huge-", n), c.rules...)
			}
			var start, end runtime.MemStats
			runtime.ReadMemStats(&start)
			change := compiler.Update(s)
			runtime.ReadMemStats(&end)
			refused := compiler.Refused()
			if len(refused) != c.copies || refused[len(refused)-1].Namespace != "greedy" || compiler.RuleSets(modest) != before || change.Len() > 20 {
				t.Errorf("refused %v, and made %d writes", refused, change.Len())
			}
			const maxSteps, maxBytes = 1 << 26, 768 << 20
			steps, bytes := compiler.effort["greedy"], end.TotalAlloc-start.TotalAlloc
			if steps > maxSteps || bytes > maxBytes || !compiler.Costly() {
				t.Errorf("it took %d steps and %d MiB; costly were %v", steps, bytes>>20, compiler.Costly())
			}
		})
	}
}

func TestAPolicyThatCanNeverFitIsRefusedBeforeItsTablesAreMade(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	start(s, pod("greedy", 0, nil))
	enormous := admit(s, "greedy", "enormous", enormousRules()...)
	if c.Update(s); !slices.Equal(c.Refused(), []model.Key{enormous}) || c.effort["greedy"] > c.share.steps+c.share.steps/8 {
		t.Errorf("refused %v after %d steps", c.Refused(), c.effort["greedy"])
	}
}

// enormousRules would need 20 million rows.
func enormousRules() []model.Rule {
	open := model.Rule{Action: model.Accept, AnyPeer: true}
	for n := range 4500 {
		open.Ports = append(open.Ports, tcp(10000+2*n, 10000+2*n))
	}
	return append([]model.Rule{open}, rules(4500, fromHost)...)
}

func TestLabelChurnMakesNoRowsForOthers(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
	start(s, pod("db", 0, nil))
	admit(s, "db", "from-apps", fromMatching(t, "app"))
	addPods(s, pod("churn", 1, labels.Set{"app": "first"}))
	c.Update(s)
	for n := range 2000 {
		addPods(s, pod("churn", 2+n, labels.Set{"app": fmt.Sprint(n), fmt.Sprint("key-", n): "x"}))
	}
	if change := c.Update(s); change.Len() != len(change.Addresses) {
		t.Errorf("%d rows changed", change.Len()-len(change.Addresses))
	}
}

// split gives the namespace "churn" count pods which its own policy tells all apart.
func split(s *model.State, count int) {
	const bits = 13
	start(s, pod("churn", 999, nil))
	admit(s, "churn", "split", rules(bits, func(bit int) model.Rule { return fromPods(labels.Set{fmt.Sprint("bit-", bit): "1"}) })...)
	for n := range count {
		set := labels.Set{"app": "web"}
		for bit := range bits {
			set[fmt.Sprint("bit-", bit)] = fmt.Sprint((n + 1) >> bit & 1)
		}
		addPods(s, pod("churn", 1000+n, set))
	}
}

func unknownPods(c *Compiler) (count int) {
	for _, binding := range c.bindings {
		if binding.Identity == unknownPod {
			count++
		}
	}
	return count
}

func TestPodsPastTheirNamespacesIdentitiesFailClosed(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	db := start(s, pod("db", 0, nil))
	admit(s, "db", "from-web", fromPods(labels.Set{"app": "web"}), fromPods(nil))
	deny := fromPods(labels.Set{"app": "rogue"})
	deny.Action, deny.AnyPort, deny.Ports = model.Deny, false, []model.Port{tcp(22, 22)}
	guardAll(s, deny)
	split(s, maxIdentities+10)
	other := pod("other", 1, labels.Set{"app": "web"})
	addPods(s, other)
	c.Update(s)
	if !slices.Equal(c.Crowded(), []string{"churn"}) || !c.LimitsChanged() || unknownPods(c) != 10 || c.bindings[model.Pack(other.Claims[0].Addr)].Identity == unknownPod {
		t.Fatalf("crowded %v, with %d unknown pods", c.Crowded(), unknownPods(c))
	}
	all, set := c.Tables(), c.RuleSets(db)[model.Ingress]
	table := all.Peers[tables.PeerKey{RuleSet: set, Identity: unknownPod}]
	ssh, rest := all.Ports[tables.PortKey{Table: table, Protocol: 6, Port: 22, Bits: 24}].Enforced, all.Ports[tables.PortKey{Table: table}].Enforced
	if origin, _ := c.Origin(set, rest.Lower); ssh.Admin != tables.Decide(1, tables.Deny) || rest.Admin != tables.NoDecision || origin.Index != 1 {
		t.Errorf("an unknown pod gets %+v on port 22, and else %+v; want the Deny, and else only the rule for every pod", ssh, rest)
	}

	for n := range 10 {
		s.Apply(model.Update{Pods: map[model.Key]*model.Pod{pod("churn", 1000+n, nil).Key: nil}})
	}
	if c.Update(s); len(c.Crowded()) != 0 || !c.LimitsChanged() || unknownPods(c) != 0 {
		t.Errorf("with room again, crowded %v, with %d unknown pods", c.Crowded(), unknownPods(c))
	}
}

// guardAll gives every pod a cluster policy's ingress rules.
func guardAll(s *model.State, rules ...model.Rule) {
	guard := &model.Policy{Key: model.Key{Name: "guard"}, Subject: *fromPods(nil).Peers[0].Pods}
	guard.Sides[model.Ingress].Rules = rules
	s.Apply(model.Update{Policies: map[model.Key]*model.Policy{guard.Key: guard}})
}

// apart starts pods that each have a policy, and so a rule set, of their own.
func apart(s *model.State, namespace string, count int, rules ...model.Rule) (last model.PodID) {
	for n := range count {
		set := labels.Set{"n": fmt.Sprint(n)}
		last = start(s, pod(namespace, 100+n, set))
		p := *s.Policy(admit(s, namespace, fmt.Sprint("own-", n), rules...))
		p.Subject.Pods = set.AsSelector()
		s.Apply(model.Update{Policies: map[model.Key]*model.Policy{p.Key: &p}})
	}
	return last
}

func TestCopiesOfAClusterPolicyCostOnlyTheTenantWhoMakesThem(t *testing.T) {
	const budget = 4000
	s, c := model.NewState(), New(Salt{}, budget, defaultRoom)
	guardAll(s, rules(100, fromHost)...)
	start(s, pod("modest", 0, nil))
	admit(s, "modest", "small", fromPods(nil))
	copier := apart(s, "copier", 50)
	c.Update(s)
	all, set := c.Tables(), c.RuleSets(copier)[model.Ingress]
	strangers := all.Ports[tables.PortKey{Table: all.Nets[tables.NetKey{RuleSet: set, Net: netip.MustParsePrefix("0.0.0.0/0")}]}]
	if len(c.Refused()) != 0 || c.rows > budget || strangers.Enforced.Lower.Action() != tables.Isolate || set&tables.Restricts == 0 {
		t.Errorf("refused %v, with %d rows; strangers get %+v", c.Refused(), c.rows, strangers)
	}
}

func TestNoTenantPushesAnotherPastItsShare(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 20_000, defaultRoom)
	apart(s, "victim", 12, fromPods(labels.Set{"app": "web"}))
	c.Update(s)
	split(s, 1000)
	if c.Update(s); len(c.Refused()) != 0 || !slices.Equal(c.Crowded(), []string{"churn"}) {
		t.Errorf("refused %v, crowded %v", c.Refused(), c.Crowded())
	}
}

func TestAnAuditedPolicyIsRefusedBeforeAnEnforcedOne(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 2000, defaultRoom)
	start(s, pod("db", 0, nil))
	admit(s, "db", "long", rules(100, fromHost)...)
	wide := model.Rule{Action: model.Accept, AnyPeer: true, Ports: []model.Port{tcp(101, 65534)}}
	short := *s.Policy(admit(s, "db", "short", wide))
	short.Audit = true
	s.Apply(model.Update{Policies: map[model.Key]*model.Policy{short.Key: &short}})
	if c.Update(s); !slices.Equal(c.Refused(), []model.Key{short.Key}) {
		t.Errorf("refused %v", c.Refused())
	}
}

func TestASelectorPaysOnlyWhereItLooks(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	populate(s)
	start(s, pod("db", 0, nil))
	admit(s, "db", "teams", rules(30, func(n int) model.Rule {
		r := fromPods(nil)
		r.Peers[0].Pods.Namespaces = fromMatching(t, fmt.Sprint("team-", n)).Peers[0].Pods.Pods
		return r
	})...)
	guardAll(s, fromPods(labels.Set{"managed-by": "helm"}))
	if c.Update(s); c.spent["db"].steps > 100_000 {
		t.Errorf("beside a selector for all pods, it paid %d steps", c.spent["db"].steps)
	}
}

func TestSelectorsThatNoIndexHelpsAreLimitedBeforeTheyHavePods(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	start(s, pod("db", 0, nil))
	loose := admit(s, "db", "loose", rules(5000, func(n int) model.Rule { return fromMatching(t, fmt.Sprint("!key-", n)) })...)
	if c.Update(s); !slices.Equal(c.Refused(), []model.Key{loose}) {
		t.Errorf("refused %v", c.Refused())
	}
}

func TestATenantIsNotRefusedForSelectorsThatItHasDropped(t *testing.T) {
	loose := func(prefix string) []model.Rule {
		return rules(2500, func(n int) model.Rule { return fromMatching(t, fmt.Sprint(prefix, n)) })
	}
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	for n, step := range [][2]string{{"first", "a"}, {"second", "a"}, {"first", "b"}} {
		start(s, pod(step[0], n, nil))
		admit(s, step[0], "loose", loose(step[1])...)
		if c.Update(s); len(c.Refused()) != 0 || len(c.unfilled) != 0 {
			t.Fatalf("at %v, refused %v", step, c.Refused())
		}
	}
}

func TestWhoeverFillsOthersRuleSetsPays(t *testing.T) {
	const budget = 10_000
	s, c := model.NewState(), New(Salt{}, budget, defaultRoom)
	for n := range 40 {
		start(s, pod(fmt.Sprint("victim-", n), n, nil))
		admit(s, fmt.Sprint("victim-", n), "from-web", fromPods(labels.Set{"app": "web"}))
	}
	split(s, 1000)
	if c.Update(s); len(c.Refused()) != 0 || !slices.Equal(c.Crowded(), []string{"churn"}) || c.rows > budget {
		t.Errorf("refused %v, crowded %v, with %d rows", c.Refused(), c.Crowded(), c.rows)
	}
}

// splitOthers has "nosy" tell apart count pods of "churn", which "friend" admits.
func splitOthers(s *model.State, count int) (nosy, friend model.PodID) {
	split(s, count)
	own := model.Key{Namespace: "churn", Name: "split"}
	admit(s, "nosy", "split", s.Policy(own).Sides[model.Ingress].Rules...)
	s.Apply(model.Update{Policies: map[model.Key]*model.Policy{own: nil}})
	admit(s, "friend", "from-web", fromPods(labels.Set{"app": "web"}))
	return start(s, pod("nosy", 1, nil)), start(s, pod("friend", 2, nil))
}

func admits(c *Compiler, to model.PodID, from *model.Pod) bool {
	return c.subjects[to].sets[model.Ingress].peers[c.bindings[model.Pack(from.Claims[0].Addr)].Identity] != 0
}

func TestWhoeverSplitsAnothersPodsBearsIt(t *testing.T) {
	for name, limit := range map[string]struct{ budget, pods, friends int }{"identities": {defaultBudget, maxIdentities + 10, 1}, "rows": {20_000, 1000, 12}} {
		t.Run(name, func(t *testing.T) {
			s, c := model.NewState(), New(Salt{}, limit.budget, defaultRoom)
			nosy, friend := splitOthers(s, limit.pods)
			apart(s, "popular", limit.friends, fromPods(labels.Set{"app": "web"}))
			peer := pod("churn", 1000, nil)
			if c.Update(s); len(c.Crowded())+len(c.Refused()) != 0 || !admits(c, friend, peer) || admits(c, nosy, peer) || !slices.Equal(c.Blinded()["churn"], []string{"namespace nosy"}) {
				t.Fatalf("crowded %v, refused %v, blinded %v", c.Crowded(), c.Refused(), c.Blinded())
			}

			admit(s, "friend", "from-web", fromPods(labels.Set{"bit-0": "1"}))
			if c.Update(s); !admits(c, friend, peer) {
				t.Error("a selector stayed blind when another namespace came to ask it")
			}
			for n := 10; n < limit.pods; n++ {
				s.Apply(model.Update{Pods: map[model.Key]*model.Pod{pod("churn", 1000+n, nil).Key: nil}})
			}
			if c.Update(s); len(c.Blinded()) != 0 || !c.LimitsChanged() || !admits(c, nosy, pod("churn", 1001, nil)) {
				t.Errorf("with room again, blinded %v", c.Blinded())
			}
		})
	}
}

func audit(s *model.State, key model.Key) {
	p := *s.Policy(key)
	p.Audit = true
	s.Apply(model.Update{Policies: map[model.Key]*model.Policy{key: &p}})
}

func TestAnAuditedClusterPolicyAltersNoEnforcement(t *testing.T) {
	guard := model.Key{Name: "guard"}
	for name, size := range map[string]struct{ tenants, hosts int }{"past a share": {1, 400}, "past the budget": {5, 200}} {
		s, c := model.NewState(), New(Salt{}, 2000, defaultRoom)
		for n := range size.tenants {
			start(s, pod(fmt.Sprint("db-", n), n, nil))
			admit(s, fmt.Sprint("db-", n), "own", rules(50, fromHost)...)
		}
		guardAll(s, rules(size.hosts, fromHost)...)
		audit(s, guard)
		if c.Update(s); len(c.Refused()) != 0 || !slices.Contains(slices.Collect(maps.Values(c.Stripped())), Unaudited) || c.rows > c.budget {
			t.Errorf("%s: refused %v, stripped %v, with %d rows", name, c.Refused(), c.Stripped(), c.rows)
		}
		guardAll(s, fromHost(0))
		audit(s, guard)
		if c.Update(s); len(c.Stripped()) != 0 || !c.LimitsChanged() {
			t.Errorf("%s: once it had shrunk, stripped %v", name, c.Stripped())
		}
	}

	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	splitOthers(s, maxIdentities+10)
	nosy := model.Key{Namespace: "nosy", Name: "split"}
	guardAll(s, s.Policy(nosy).Sides[model.Ingress].Rules...)
	audit(s, guard)
	s.Apply(model.Update{Policies: map[model.Key]*model.Policy{nosy: nil}})
	if c.Update(s); unknownPods(c) != 0 || !slices.Equal(c.Blinded()["churn"], []string{auditedAsker}) {
		t.Errorf("its selectors made %d pods unknown; blinded %v", unknownPods(c), c.Blinded())
	}
}

func TestAClusterPolicyThatCannotFitClosesOnlyItsPods(t *testing.T) {
	const budget = 1000
	s, c := model.NewState(), New(Salt{}, budget, defaultRoom)
	guardAll(s, append(rules(100, fromHost), denyHTTP)...)
	modest := start(s, pod("modest", 0, nil))
	c.Update(s)
	before := c.RuleSets(modest)
	copies(s, 20)
	c.Update(s)
	all, set := c.Tables(), c.RuleSets(pod("copier", 20, nil).ID())[model.Ingress]
	strangers := all.Ports[tables.PortKey{Table: all.Nets[tables.NetKey{RuleSet: set, Net: netip.MustParsePrefix("0.0.0.0/0")}]}]
	if !maps.Equal(c.Stripped(), map[string]Strip{"copier": Closed}) || c.rows > budget || c.RuleSets(modest) != before || strangers.Enforced.Admin != tables.Decide(1, tables.Deny) {
		t.Errorf("stripped %v, with %d rows; strangers get %+v", c.Stripped(), c.rows, strangers)
	}
	for n := range 19 {
		s.SetSandbox(pod("copier", 1+n, nil).String(), nil)
	}
	if c.Update(s); len(c.Stripped()) != 0 {
		t.Errorf("with room again, stripped %v", c.Stripped())
	}
}

func TestSelectorsPayForPodsThatComeLater(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	start(s, pod("greedy", 0, nil))
	start(s, pod("modest", 1, nil))
	lurking := admit(s, "greedy", "lurking", rules(5000, func(n int) model.Rule { return fromMatching(t, fmt.Sprint("app=web,!key-", n)) })...)
	admit(s, "modest", "many-keys", rules(5000, func(n int) model.Rule { return fromMatching(t, fmt.Sprint("label-", n, "=x")) })...)
	if c.Update(s); len(c.Refused()) != 0 {
		t.Fatalf("while they cost nothing, refused %v", c.Refused())
	}
	// A pod cannot make another pay by its many labels.
	many := labels.Set{}
	for n := range 5000 {
		many[fmt.Sprint("label-", n)] = "x"
	}
	addPods(s, pod("odd", 2, many))
	for n := range 1000 {
		addPods(s, pod("web", 10+n, labels.Set{"app": "web"}))
	}
	if c.Update(s); !slices.Equal(c.Refused(), []model.Key{lurking}) || len(c.Tables().Addresses) != 1003 {
		t.Errorf("refused %v, and bound %d addresses", c.Refused(), len(c.Tables().Addresses))
	}
}

// Rows by address that were cut short would let a denied host pass for any other.
func TestARuleSetThatWasCutShortIsCompleted(t *testing.T) {
	for range 8 { // which rule set is cut short is chance
		s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
		db := start(s, pod("db", 0, nil))
		both := *s.Policy(admit(s, "db", "both"))
		both.Sides[model.Egress] = model.Side{Isolates: true, Rules: rules(100, fromHost)}
		s.Apply(model.Update{Policies: map[model.Key]*model.Policy{both.Key: &both}})
		large := admit(s, "db", "large", rules(130, fromHost)...)
		c.Update(s)
		if nets := c.subjects[db].sets[model.Egress].nets; !slices.Equal(c.Refused(), []model.Key{large}) || len(nets) != 102 {
			t.Fatalf("refused %v, and the other direction has %d rows by address", c.Refused(), len(nets))
		}
	}
}

// byBits are rules that tell pods apart by the bits from first up to end.
func byBits(key string, first, end int) []model.Rule {
	return rules(end-first, func(n int) model.Rule { return fromPods(labels.Set{fmt.Sprint(key, first+n): "1"}) })
}

// addNumbered adds a pod to "churn" that spells a number in labels, for byBits.
func addNumbered(s *model.State, n int, numbers map[string]int) *model.Pod {
	set := labels.Set{"app": "web"}
	for key, number := range numbers {
		for bit := 0; number>>bit > 0; bit++ {
			set[fmt.Sprint(key, bit)] = fmt.Sprint(number >> bit & 1)
		}
	}
	p := pod("churn", 1000+n, set)
	addPods(s, p)
	return p
}

func TestAuditedSelectorsTakeNoEnforcedOnesWithThem(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	nosy := start(s, pod("nosy", 1, nil))
	admit(s, "nosy", "split", byBits("bit-", 0, 12)...)
	var peer *model.Pod
	for n := range 4200 {
		peer = addNumbered(s, n, map[string]int{"bit-": 1 + n%4000, "extra-": n / 4000})
	}
	c.Update(s)
	guardAll(s, byBits("extra-", 0, 1)...)
	audit(s, model.Key{Name: "guard"})
	if c.Update(s); unknownPods(c) != 0 || !admits(c, nosy, peer) {
		t.Errorf("%d pods are unknown; blinded %v", unknownPods(c), c.Blinded())
	}
}

func TestBlindingGoesOnWhilePodsAreUnknown(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	for n, namespace := range []string{"first", "second"} {
		start(s, pod(namespace, n, nil))
		admit(s, namespace, "split", byBits(namespace, 0, 13)...)
	}
	// The pods that get an identity show only how the first splits them.
	for n := range maxIdentities {
		addNumbered(s, n, map[string]int{"first": 1 + n})
	}
	c.Update(s)
	for n := range maxIdentities + 3 {
		addNumbered(s, maxIdentities+n, map[string]int{"second": 1 + n})
	}
	if c.Update(s); unknownPods(c) != 0 {
		t.Errorf("%d pods are unknown; blinded %v", unknownPods(c), c.Blinded())
	}
}

func TestNoTenantIsRefusedForHowOthersSplitItsPods(t *testing.T) {
	for name, size := range map[string]struct{ ruleSets, fillers int }{"past its share": {12, 0}, "past the budget": {9, 3}} {
		s, c := model.NewState(), New(Salt{}, 4000, defaultRoom)
		nosy, _ := splitOthers(s, 200)
		if size.fillers == 0 { // past the budget, it would be refused first
			audit(s, model.Key{Namespace: nosy.Namespace, Name: "split"})
		}
		for n := range size.fillers {
			start(s, pod(fmt.Sprint("filler-", n), 10+n, nil))
			admit(s, fmt.Sprint("filler-", n), "hosts", rules(300, fromHost)...)
		}
		apart(s, "churn", size.ruleSets, fromPods(labels.Set{"app": "web"}))
		if c.Update(s); len(c.Refused())+len(c.Crowded()) != 0 || c.Blinded()["churn"] == nil {
			t.Errorf("%s: refused %v, crowded %v, blinded %v", name, c.Refused(), c.Crowded(), c.Blinded())
		}
	}
}

func label(s *model.State, namespace string, set labels.Set) {
	s.Apply(model.Update{Namespaces: map[string]*model.Namespace{namespace: {Name: namespace, Labels: set}}})
}

func TestAPolicyRefusedForBeingAuditedIsTriedOnceEnforced(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
	label(s, "trial", labels.Set{model.ModeLabel: model.ModeAudit})
	start(s, pod("trial", 9, nil))
	small := admit(s, "trial", "small", fromHost(0))
	for n := range 3 {
		start(s, pod(fmt.Sprint("large-", n), n, nil))
		admit(s, fmt.Sprint("large-", n), "hosts", rules(130, fromHost)...)
	}
	if c.Update(s); !slices.Contains(c.Refused(), small) {
		t.Fatalf("refused %v", c.Refused())
	}
	label(s, "trial", nil)
	if c.Update(s); slices.Contains(c.Refused(), small) || !c.LimitsChanged() {
		t.Errorf("once enforced, refused %v", c.Refused())
	}
}

func TestANamespaceThatLeavesAnOversizedClusterPolicyOpens(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 100, defaultRoom)
	guarded := labels.Set{"guarded": "yes"}
	label(s, "db", guarded)
	start(s, pod("db", 0, nil))
	guardAll(s, rules(200, fromHost)...)
	s.Policy(model.Key{Name: "guard"}).Subject.Namespaces = guarded.AsSelector()
	if c.Update(s); c.Stripped()["db"] != Closed {
		t.Fatalf("stripped %v", c.Stripped())
	}
	label(s, "db", nil)
	if c.Update(s); len(c.Stripped()) != 0 {
		t.Errorf("outside the policy, stripped %v", c.Stripped())
	}
}

// copies starts pods that each resolve the port "http" differently.
func copies(s *model.State, count int) {
	for n := range count {
		copier := pod("copier", 1+n, nil)
		copier.Ports = []model.NamedPort{{Name: "http", Protocol: model.TCP, Port: uint16(8000 + n)}}
		start(s, copier)
	}
}

var denyHTTP = model.Rule{Action: model.Deny, AnyPeer: true, Ports: []model.Port{{Name: "http"}}}

func TestCopiesThatNearlyFillTheNodeCostOthersNoPolicy(t *testing.T) {
	for count := 5; count < 25; count++ {
		s, c := model.NewState(), New(Salt{}, 4000, defaultRoom)
		guardAll(s, append(rules(100, fromHost), denyHTTP)...)
		copies(s, count)
		for n := range 4 {
			start(s, pod(fmt.Sprint("modest-", n), 500+n, nil))
			admit(s, fmt.Sprint("modest-", n), "small", fromHost(0))
		}
		if c.Update(s); len(c.Refused()) != 0 || len(c.Tables().Nets) > c.budget {
			t.Errorf("beside %d copies, refused %v, with %d rows", count, c.Refused(), c.rows)
		}
	}
}

func TestCopiesCostTheirPeersNoIdentity(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 4000, defaultRoom)
	guardAll(s, slices.Concat(rules(100, fromHost), byBits("bit-", 0, 7), []model.Rule{denyHTTP})...)
	for n := range 100 {
		addNumbered(s, n, map[string]int{"bit-": 1 + n})
	}
	start(s, pod("modest", 0, nil)) // keeps the selectors in use
	copies(s, 50)
	if c.Update(s); unknownPods(c) != 0 || c.Stripped()["copier"] != Closed {
		t.Errorf("%d pods are unknown; stripped %v", unknownPods(c), c.Stripped())
	}
}

func TestCopiesEarnARestAndAreNotRemadeForEachPodThatGoes(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 20_000, defaultRoom)
	guardAll(s, append(rules(500, fromHost), denyHTTP)...)
	copies(s, 50)
	if c.Update(s); c.Stripped()["copier"] != Closed || !c.Costly() {
		t.Fatalf("stripped %v; costly were %v", c.Stripped(), c.Costly())
	}
	s.SetSandbox(pod("copier", 1, nil).String(), nil)
	if c.Update(s); c.LimitsChanged() || len(c.effort) != 0 {
		t.Errorf("one pod fewer took %v", c.effort)
	}
}

func TestUnknownPodsAreKnownOnceTheirSelectorGoes(t *testing.T) {
	for _, selector := range []string{"late=yes", "late"} {
		s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
		split(s, maxIdentities)
		late := admit(s, "churn", "late", fromMatching(t, selector))
		c.Update(s)
		addPods(s, pod("churn", 1, labels.Set{"late": "yes"}))
		if c.Update(s); unknownPods(c) != 1 {
			t.Fatalf("%s: %d pods are unknown", selector, unknownPods(c))
		}
		s.Apply(model.Update{Policies: map[model.Key]*model.Policy{late: nil}})
		if c.Update(s); unknownPods(c) != 0 {
			t.Errorf("%s: the pod stayed unknown", selector)
		}
	}
}
