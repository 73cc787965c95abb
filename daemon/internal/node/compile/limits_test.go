package compile

import (
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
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
	if change := c.Update(s); change.Len() != 0 || c.work != 0 {
		t.Errorf("a policy without a pod here made %d writes and took %v", change.Len(), c.work)
	}
	admit(s, "db", "narrow", fromPods(labels.Set{"app": "app-7", "managed-by": "helm"}))
	if change := c.Update(s); len(change.Addresses) != 5 || c.work > 5000 {
		t.Errorf("a selector for five pods bound %d addresses and took %v", len(change.Addresses), c.work)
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
	if change := c.Update(s); len(replaced(c))+len(overflowing(c)) != 0 || len(change.Peers) != 4000 || len(change.Nets) < 10_000 {
		t.Errorf("replaced %d policies, overflowing %v, with %d and %d rows", len(replaced(c)), overflowing(c), len(change.Peers), len(change.Nets))
	}
}

// Each of these would take minutes or gigabytes. The cap on time is one on steps, which no load changes.
func TestEnormousPoliciesAreReplacedWithLittleWork(t *testing.T) {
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
			before := compiler.Result().Pod(modest).RuleSets
			for n := range c.copies {
				admit(s, "greedy", fmt.Sprint("huge-", n), c.rules...)
			}
			var start, end runtime.MemStats
			runtime.ReadMemStats(&start)
			change := compiler.Update(s)
			runtime.ReadMemStats(&end)
			replaced := replaced(compiler)
			if len(replaced) != c.copies || replaced[len(replaced)-1].Namespace != "greedy" || compiler.Result().Pod(modest).RuleSets != before || change.Len() > 20 {
				t.Errorf("replaced %v, and made %d writes", replaced, change.Len())
			}
			const maxSteps, maxBytes = 1 << 26, 768 << 20
			steps, bytes := compiler.work, end.TotalAlloc-start.TotalAlloc
			if steps > maxSteps || bytes > maxBytes || !compiler.Costly() {
				t.Errorf("it took %d steps and %d MiB; costly: %v", steps, bytes>>20, compiler.Costly())
			}
		})
	}
}

// confine gives a whole namespace a LatchNetworkPolicy with these egress rules.
func confine(s *model.State, namespace, name string, rules ...model.Rule) {
	p := &model.Policy{
		Kind: model.KindLatchPolicy, Key: model.Key{Namespace: namespace, Name: name}, Tier: model.TierNetworkPolicy,
		Subject: model.PodSelector{Namespace: namespace, Pods: labels.Everything()},
		Sides:   [2]model.Side{model.Egress: {Isolates: true, Rules: rules}},
	}
	s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{p.ObjectID(): p}})
}

func TestSmallPoliciesThatNameMillionsOfBackendsAreReplacedInLittleMemory(t *testing.T) {
	for name, c := range map[string]struct{ policies, peers, slices int }{
		"one policy":    {1, 2000, 1},
		"many policies": {2000, 1, 1},
		"many slices":   {1, 2000, 2000},
	} {
		t.Run(name, func(t *testing.T) {
			service := &model.Service{Key: model.Key{Namespace: "greedy", Name: "many"}, Ports: []model.ServicePort{{Protocol: model.TCP, Port: 80}}}
			for n := range c.slices {
				service.Slices = append(service.Slices, &model.EndpointSlice{Ports: []model.NamedPort{{Protocol: model.TCP, Port: uint16(1 + n)}}})
			}
			for n := range 2000 {
				slice := service.Slices[n%c.slices]
				slice.Endpoints = append(slice.Endpoints, model.Endpoint{Addr: host(n).Addr()})
			}
			s, compiler := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
			s.Apply(model.Update{Services: map[model.Key]*model.Service{service.Key: service}})
			start(s, pod("greedy", 0, nil))
			for n := range c.policies {
				confine(s, "greedy", fmt.Sprint(n), model.Rule{Action: model.Accept, AnyPort: true, Peers: slices.Repeat([]model.Peer{{Service: &service.Key}}, c.peers)})
			}
			var start, end runtime.MemStats
			runtime.ReadMemStats(&start)
			compiler.Update(s)
			runtime.ReadMemStats(&end)
			if mib := (end.TotalAlloc - start.TotalAlloc) >> 20; len(replaced(compiler)) == 0 || mib > 256 {
				t.Errorf("replaced %d policies, and allocated %d MiB", len(replaced(compiler)), mib)
			}
		})
	}
}

func TestATenantsRulesWithDomainNamesAreCapped(t *testing.T) {
	for count, fits := range map[int]bool{8000: true, 8200: false} {
		s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
		start(s, pod("shop", 0, nil))
		confine(s, "shop", "names", rules(count, func(n int) model.Rule {
			return model.Rule{Action: model.Accept, Ports: []model.Port{tcp(n+1, n+1)}, Peers: []model.Peer{{Domain: "*.test"}}}
		})...)
		if c.Update(s); (len(replaced(c)) == 0) != fits {
			t.Errorf("%d rules: replaced %v", count, replaced(c))
		}
	}
}

func TestAPolicyThatCanNeverFitIsReplacedBeforeItsTablesAreMade(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	start(s, pod("greedy", 0, nil))
	enormous := admit(s, "greedy", "enormous", enormousRules()...)
	c.Update(s)
	if !slices.Equal(replaced(c), []model.ObjectID{enormous}) || c.work > c.capOf("greedy").steps+c.capOf("greedy").steps/8 {
		t.Errorf("replaced %v after %d steps", replaced(c), c.work)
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

// clusterPolicy gives every pod a cluster policy's ingress rules.
func clusterPolicy(s *model.State, rules ...model.Rule) {
	policy := &model.Policy{Kind: clusterKey.Kind, Key: clusterKey.Key, Subject: *fromPods(nil).Peers[0].Pods}
	policy.Sides[model.Ingress].Rules = rules
	s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{policy.ObjectID(): policy}})
}

// apart starts pods that each have a policy, and so a rule set, of their own.
func apart(s *model.State, namespace string, count int, rules ...model.Rule) (last model.PodID) {
	for n := range count {
		set := labels.Set{"n": fmt.Sprint(n)}
		last = start(s, pod(namespace, 100+n, set))
		p := *s.Policy(admit(s, namespace, fmt.Sprint("own-", n), rules...))
		p.Subject.Pods = set.AsSelector()
		s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{p.ObjectID(): &p}})
	}
	return last
}

func TestNoTenantPushesAnotherPastItsCap(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 10_000, defaultRoom)
	apart(s, "victim", 12, fromPods(labels.Set{"app": "web"}))
	c.Update(s)
	split(s, 1000)
	c.Update(s)
	if len(replaced(c)) != 0 || !slices.Equal(overflowing(c), []string{"churn"}) {
		t.Errorf("replaced %v, overflowing %v", replaced(c), overflowing(c))
	}
}

func TestAnAuditedPolicyIsReplacedBeforeAnEnforcedOne(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 2000, defaultRoom)
	start(s, pod("db", 0, nil))
	admit(s, "db", "long", rules(100, fromHost)...)
	wide := model.Rule{Action: model.Accept, AnyPeer: true, Ports: []model.Port{tcp(101, 65534)}}
	short := *s.Policy(admit(s, "db", "short", wide))
	short.Audit = true
	s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{short.ObjectID(): &short}})
	c.Update(s)
	if !slices.Equal(replaced(c), []model.ObjectID{short.ObjectID()}) {
		t.Errorf("replaced %v", replaced(c))
	}
}

func TestASelectorIsChargedOnlyWhereItLooks(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	populate(s)
	start(s, pod("db", 0, nil))
	admit(s, "db", "teams", rules(30, func(n int) model.Rule {
		r := fromPods(nil)
		r.Peers[0].Pods.Namespaces = fromMatching(t, fmt.Sprint("team-", n)).Peers[0].Pods.Pods
		return r
	})...)
	clusterPolicy(s, fromPods(labels.Set{"managed-by": "helm"}))
	c.Update(s)
	if c.spent["db"].steps > 100_000 {
		t.Errorf("beside a selector for all pods, it was charged %d steps", c.spent["db"].steps)
	}
}

func TestSelectorsThatNoIndexHelpsAreLimitedBeforeTheyHavePods(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	start(s, pod("db", 0, nil))
	loose := admit(s, "db", "loose", rules(5000, func(n int) model.Rule { return fromMatching(t, fmt.Sprint("!key-", n)) })...)
	c.Update(s)
	if !slices.Equal(replaced(c), []model.ObjectID{loose}) {
		t.Errorf("replaced %v", replaced(c))
	}
}

func TestATenantIsNotChargedForSelectorsThatItHasDropped(t *testing.T) {
	loose := func(prefix string) []model.Rule {
		return rules(2500, func(n int) model.Rule { return fromMatching(t, fmt.Sprint(prefix, n)) })
	}
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	for n, step := range [][2]string{{"first", "a"}, {"second", "a"}, {"first", "b"}} {
		start(s, pod(step[0], n, nil))
		admit(s, step[0], "loose", loose(step[1])...)
		c.Update(s)
		if len(replaced(c)) != 0 || len(c.unfilled) != 0 {
			t.Fatalf("at %v, replaced %v", step, replaced(c))
		}
	}
}

func TestPodsThatFillOthersRuleSetsOverflow(t *testing.T) {
	const budget = 10_000
	s, c := model.NewState(), New(Salt{}, budget, defaultRoom)
	for n := range 40 {
		start(s, pod(fmt.Sprint("victim-", n), n, nil))
		admit(s, fmt.Sprint("victim-", n), "from-web", fromPods(labels.Set{"app": "web"}))
	}
	split(s, 1000)
	c.Update(s)
	if len(replaced(c)) != 0 || !slices.Equal(overflowing(c), []string{"churn"}) || c.rows > budget {
		t.Errorf("replaced %v, overflowing %v, with %d rows", replaced(c), overflowing(c), c.rows)
	}
}

// splitOthers has "nosy" tell apart count pods of "churn", which "friend" admits.
func splitOthers(s *model.State, count int) (nosy, friend model.PodID) {
	split(s, count)
	own := policyID("churn", "split")
	admit(s, "nosy", "split", s.Policy(own).Sides[model.Ingress].Rules...)
	s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{own: nil}})
	admit(s, "friend", "from-web", fromPods(labels.Set{"app": "web"}))
	return start(s, pod("nosy", 1, nil)), start(s, pod("friend", 2, nil))
}

func audit(s *model.State, key model.ObjectID) {
	p := *s.Policy(key)
	p.Audit = true
	s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{key: &p}})
}

func TestSelectorsAreChargedForPodsThatComeLater(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
	start(s, pod("greedy", 0, nil))
	start(s, pod("modest", 1, nil))
	lurking := admit(s, "greedy", "lurking", rules(5000, func(n int) model.Rule { return fromMatching(t, fmt.Sprint("app=web,!key-", n)) })...)
	admit(s, "modest", "many-keys", rules(5000, func(n int) model.Rule { return fromMatching(t, fmt.Sprint("label-", n, "=x")) })...)
	c.Update(s)
	if len(replaced(c)) != 0 {
		t.Fatalf("while they cost nothing, replaced %v", replaced(c))
	}
	// A pod cannot have another charged for its many labels.
	many := labels.Set{}
	for n := range 5000 {
		many[fmt.Sprint("label-", n)] = "x"
	}
	addPods(s, pod("odd", 2, many))
	for n := range 1000 {
		addPods(s, pod("web", 10+n, labels.Set{"app": "web"}))
	}
	c.Update(s)
	if !slices.Equal(replaced(c), []model.ObjectID{lurking}) || len(c.Result().Tables().Addresses) != 1003 {
		t.Errorf("replaced %v, and bound %d addresses", replaced(c), len(c.Result().Tables().Addresses))
	}
}

// Rows by address that were cut short would let a denied host pass for any other.
func TestARuleSetThatWasCutShortIsCompleted(t *testing.T) {
	for range 8 { // which rule set is cut short is chance
		s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
		db := start(s, pod("db", 0, nil))
		both := *s.Policy(admit(s, "db", "both"))
		both.Sides[model.Egress] = model.Side{Isolates: true, Rules: rules(100, fromHost)}
		s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{both.ObjectID(): &both}})
		large := admit(s, "db", "large", rules(130, fromHost)...)
		c.Update(s)
		if nets := c.subjects[db].sets[model.Egress].nets; !slices.Equal(replaced(c), []model.ObjectID{large}) || len(nets) != 102 {
			t.Fatalf("replaced %v, and the other direction has %d rows by address", replaced(c), len(nets))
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

func label(s *model.State, namespace string, set labels.Set) {
	s.Apply(model.Update{Namespaces: map[string]*model.Namespace{namespace: {Name: namespace, Labels: model.LabelsOf(set)}}})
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

func TestOverflowEndsWhenItsSelectorGoes(t *testing.T) {
	for _, selector := range []string{"late=yes", "late"} {
		s, c := model.NewState(), New(Salt{}, defaultBudget, defaultRoom)
		split(s, maxIdentities)
		late := admit(s, "churn", "late", fromMatching(t, selector))
		c.Update(s)
		addPods(s, pod("churn", 1, labels.Set{"late": "yes"}))
		c.Update(s)
		if overflowPods(c) != 1 {
			t.Fatalf("%s: %d pods overflow", selector, overflowPods(c))
		}
		s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{late: nil}})
		c.Update(s)
		if overflowPods(c) != 0 {
			t.Errorf("%s: the pod kept the overflow identity", selector)
		}
	}
}
