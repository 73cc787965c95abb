package compile

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// What the tables mean is tested with the kernel, in package datapath. These
// tests are about their size, and the size of their changes.

func pod(namespace string, n int, set labels.Set) *model.Pod {
	return &model.Pod{
		Key: model.Key{Namespace: namespace, Name: fmt.Sprint("pod-", n)}, Labels: model.LabelsOf(set),
		Claims: []model.Claim{{Addr: netip.AddrFrom4([4]byte{10, 0, byte(n >> 8), byte(n)})}},
	}
}

func addPods(s *model.State, pods ...*model.Pod) {
	for _, p := range pods {
		s.Apply(model.Update{Pods: map[model.Key]*model.Pod{p.Key: p}})
	}
}

func start(s *model.State, p *model.Pod) model.PodID {
	s.SetSandbox(p.String(), &model.Sandbox{Pod: p, Addrs: []netip.Addr{p.Claims[0].Addr}})
	return p.ID()
}

// admit isolates a whole namespace for ingress, but for the rules.
func admit(s *model.State, namespace, name string, rules ...model.Rule) model.ObjectID {
	p := &model.Policy{
		Kind: model.KindNetworkPolicy, Key: model.Key{Namespace: namespace, Name: name}, Tier: model.TierNetworkPolicy,
		Subject: model.PodSelector{Namespace: namespace, Pods: labels.Everything()},
		Sides:   [2]model.Side{model.Ingress: {Isolates: true, Rules: rules}},
	}
	s.Apply(model.Update{Policies: map[model.ObjectID]*model.Policy{p.ObjectID(): p}})
	return p.ObjectID()
}

func policyID(namespace, name string) model.ObjectID {
	return model.ObjectID{Kind: model.KindNetworkPolicy, Key: model.Key{Namespace: namespace, Name: name}}
}

func fromPods(set labels.Set) model.Rule {
	peer := model.Peer{Pods: &model.PodSelector{Namespaces: labels.Everything(), Pods: set.AsSelector()}}
	return model.Rule{Action: model.Accept, AnyPort: true, Peers: []model.Peer{peer}}
}

func TestAPodOfAKnownIdentityCostsOneWrite(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
	start(s, pod("db", 0, nil))
	admit(s, "db", "from-web", fromPods(labels.Set{"app": "web"}))
	addPods(s, pod("web", 1, labels.Set{"app": "web", "pod-name": "web-1"}))
	c.Update(s)

	addPods(s, pod("web", 2, labels.Set{"app": "web", "pod-name": "web-2"}))
	if change := c.Update(s); change.Len() != 1 || len(change.Addresses) != 1 {
		t.Errorf("a second replica changed %+v", change)
	}
	addPods(s, pod("web", 2, labels.Set{"app": "web", "unselected": "x"}))
	admit(s, "elsewhere", "idle", fromPods(labels.Set{"app": "web"}))
	if change := c.Update(s); change.Len() != 0 {
		t.Errorf("a label that nothing selects and a policy for no pod here changed %+v", change)
	}
}

func TestAPendingPodsRowsComeBeforeItsSandboxAndGoIfItNeverStarts(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
	s.Here = "here"
	admit(s, "db", "from-web", fromPods(labels.Set{"app": "web"}))
	addPods(s, pod("web", 1, labels.Set{"app": "web"}))
	c.Update(s)
	pending := func(node string) *model.Pod {
		return &model.Pod{Key: pod("db", 0, nil).Key, Node: node, Pending: true}
	}

	addPods(s, pending("elsewhere"))
	if change := c.Update(s); change.Len() != 0 {
		t.Errorf("another node's pod changed %+v", change)
	}
	addPods(s, pending("here"))
	if change := c.Update(s); len(change.Peers) != 1 {
		t.Errorf("a pending pod changed %+v", change)
	}
	start(s, pod("db", 0, nil))
	if change := c.Update(s); change.Len() != 1 || len(change.Addresses) != 1 {
		t.Errorf("its sandbox changed %+v", change)
	}

	s.SetSandbox(pending("here").String(), nil)
	c.Update(s)
	s.Apply(model.Update{Pods: map[model.Key]*model.Pod{pending("here").Key: nil}})
	c.Update(s)
	if len(c.Result().Tables().Peers)+len(c.Result().Tables().Nets) != 0 {
		t.Errorf("it left %+v", c.Result().Tables())
	}
}

func TestPodsWithEqualRulesShareThem(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
	a, b, other := start(s, pod("db", 0, labels.Set{"n": "0"})), start(s, pod("db", 1, labels.Set{"n": "1"})), start(s, pod("web", 2, nil))
	admit(s, "db", "closed")
	c.Update(s)
	if c.Result().Pod(a).RuleSets != c.Result().Pod(b).RuleSets || c.Result().Pod(a).RuleSets[model.Ingress] == c.Result().Pod(other).RuleSets[model.Ingress] {
		t.Errorf("rule sets %v, %v and %v", c.Result().Pod(a).RuleSets, c.Result().Pod(b).RuleSets, c.Result().Pod(other).RuleSets)
	}
}

func TestARuleForEveryPodHasOneRow(t *testing.T) {
	s, c := model.NewState(), New(Salt{}, 1000, defaultRoom)
	start(s, pod("db", 0, nil))
	admit(s, "db", "from-all", fromPods(nil))
	for n := range 500 {
		addPods(s, pod(fmt.Sprint("tenant-", n), 1+n, nil))
	}
	if change := c.Update(s); len(change.Peers) != 1 {
		t.Errorf("%d rows by identity", len(change.Peers))
	}
}

func TestAPolicyThatDoesNotFitClosesOnlyItsOwnPods(t *testing.T) {
	const budget = 200
	s, c := model.NewState(), New(Salt{}, budget, defaultRoom)
	greedy, modest := start(s, pod("greedy", 0, nil)), start(s, pod("modest", 1, nil))
	admit(s, "modest", "small", fromPods(nil))
	admit(s, "greedy", "small", fromPods(nil))
	c.Update(s)
	before := c.Result().Pod(modest).RuleSets

	// Each block needs a table of its own, with a row for every port.
	ports := model.Rule{Action: model.Accept, AnyPeer: true}
	rules := []model.Rule{}
	for n := range 100 {
		ports.Ports = append(ports.Ports, model.Port{Protocol: model.TCP, First: uint16(2 * n), Last: uint16(2 * n)})
		block := &model.Block{Net: netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 51, 100, byte(n)}), 32)}
		rules = append(rules, model.Rule{Action: model.Accept, AnyPort: true, Peers: []model.Peer{{Block: block}}})
	}
	huge := admit(s, "greedy", "huge", append([]model.Rule{ports}, rules...)...)
	change := c.Update(s)
	if replaced := replaced(c); !slices.Equal(replaced, []model.ObjectID{huge}) {
		t.Fatalf("replaced %v", replaced)
	}
	all := c.Result().Tables()
	if rows := len(all.Ports) + len(all.Nets) + len(all.Peers); rows > budget || rows != c.rows || c.Result().Pod(modest).RuleSets != before {
		t.Errorf("%d rows, counted as %d; the other tenant has %v and had %v", rows, c.rows, c.Result().Pod(modest).RuleSets, before)
	}
	for key, row := range change.Ports {
		if row != all.Ports[key] {
			t.Fatalf("the change writes %v, which the tables lack", key)
		}
	}
	set := c.Result().Pod(greedy).RuleSets[model.Ingress]
	external := all.Ports[tables.PortKey{Table: all.Nets[tables.NetKey{RuleSet: set, Net: netip.MustParsePrefix("0.0.0.0/0")}]}]
	if external.Enforced.Lower.Action() != tables.Isolate || all.Peers[tables.PeerKey{RuleSet: set, Identity: tables.AnyPod}] == 0 {
		t.Error("the pod should be isolated, with its small policy still in force")
	}

	admit(s, "greedy", "huge", rules[0])
	c.Update(s)
	if len(replaced(c)) != 0 {
		t.Errorf("after the policy shrank, replaced %v", replaced(c))
	}
}

func TestManyMiddlingRuleSetsDoNotCostAnotherTenantItsPolicy(t *testing.T) {
	ports := func(count int, name string) model.Rule {
		r := model.Rule{Action: model.Accept, AnyPeer: true, Ports: []model.Port{{Protocol: model.TCP, Name: name}}}
		for n := range uint16(count) {
			r.Ports = append(r.Ports, model.Port{Protocol: model.TCP, First: 2 * n, Last: 2 * n})
		}
		return r
	}
	s, c := model.NewState(), New(Salt{}, 200, defaultRoom)
	for n, namespace := range []string{"first", "second"} {
		start(s, pod(namespace, n, nil))
		admit(s, namespace, "wide", ports(80, "none"))
	}
	c.Update(s)
	for n := range 10 {
		// Each pod resolves the name differently, and so has a rule set of its own.
		p := pod("late", 10+n, nil)
		p.Ports = []model.NamedPort{{Name: "http", Protocol: model.TCP, Port: uint16(8000 + n)}}
		start(s, p)
	}
	late := admit(s, "late", "middling", ports(40, "http"))
	c.Update(s)
	if !slices.Equal(replaced(c), []model.ObjectID{late}) {
		t.Errorf("replaced %v", replaced(c))
	}
}
