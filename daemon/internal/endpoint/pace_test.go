package endpoint

import (
	"log/slog"
	"net/netip"
	"slices"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/cluster"
	"github.com/latch-policy/latch/daemon/internal/datapath"
	"github.com/latch-policy/latch/daemon/internal/sandboxed"
)

func TestARestKeepsPoliciesAndLabelsTogether(t *testing.T) {
	key, addr := cluster.Key{Namespace: "shop", Name: "client"}, netip.MustParseAddr("10.0.0.1")
	update := func(role string, claims ...cluster.Claim) cluster.Update {
		return cluster.Update{
			Pods:     map[cluster.Key]*cluster.Pod{key: {Key: key, Labels: labels.Set{"role": role}, Claims: claims}},
			Policies: map[cluster.Key]*cluster.Policy{key: {Key: key, UID: role}},
		}
	}
	for name, end := range map[string]func(*Manager){
		"its end": func(m *Manager) { m.endRest("shop") },
		"a change of the namespace": func(m *Manager) {
			m.take(cluster.Update{Namespaces: map[string]*cluster.Namespace{"shop": {Name: "shop"}}})
		},
	} {
		m := &Manager{state: cluster.NewState()}
		expect := func(when, role string) {
			if pod := m.state.Owner(addr).Pod; pod == nil || pod.Labels["role"] != role || m.state.Policy(key).UID != role {
				t.Errorf("%s %s: the address is %+v's and the policy is %s, want %s for both", when, name, pod, m.state.Policy(key).UID, role)
			}
		}
		m.take(update("a"))
		m.resting = map[string]*rest{"shop": {update("a"), make(chan struct{})}}
		m.take(update("b", cluster.Claim{Addr: addr}))
		expect("before", "a")
		end(m)
		expect("after", "b")
	}
}

func TestAPendingPodWaitsOutItsNamespacesRest(t *testing.T) {
	m := &Manager{state: cluster.NewState()}
	m.state.Here = "here"
	m.resting = map[string]*rest{"shop": {cluster.Update{Pods: map[cluster.Key]*cluster.Pod{}}, make(chan struct{})}}
	key := cluster.Key{Namespace: "shop", Name: "new"}
	m.take(cluster.Update{Pods: map[cluster.Key]*cluster.Pod{key: {Key: key, Node: "here", Pending: true}}})
	if expected := slices.Collect(m.state.Expected()); expected != nil || m.state.Pod(key) == nil {
		t.Errorf("during the rest the model has %v and expects %v", m.state.Pod(key), expected)
	}
	m.endRest("shop")
	if expected := slices.Collect(m.state.Expected()); len(expected) != 1 {
		t.Errorf("after the rest the model expects %v", expected)
	}
}

func TestASandboxGetsTheLabelsThatItsPodHadWhenItWentDuringARest(t *testing.T) {
	key := cluster.Key{Namespace: "shop", Name: "client"}
	m, trusted := &Manager{state: cluster.NewState()}, &cluster.Pod{Key: key, Labels: labels.Set{"role": "trusted"}}
	m.take(cluster.Update{Pods: map[cluster.Key]*cluster.Pod{key: trusted}})
	m.state.SetSandbox("a", &cluster.Sandbox{Pod: trusted})
	m.resting = map[string]*rest{"shop": {cluster.Update{Pods: map[cluster.Key]*cluster.Pod{}}, make(chan struct{})}}
	m.take(cluster.Update{Pods: map[cluster.Key]*cluster.Pod{key: {Key: key, Labels: labels.Set{"role": "quarantined"}}}})
	m.take(cluster.Update{Pods: map[cluster.Key]*cluster.Pod{key: nil}})
	m.endRest("shop")
	if role := m.state.Sandbox("a").Pod.Labels["role"]; role != "quarantined" {
		t.Errorf("the sandbox is left %s", role)
	}
}

// A tenant could otherwise have its rules compiled without pause, by starting and stopping a pod.
func TestACostlyAddOrDelStartsARest(t *testing.T) {
	config := datapath.DefaultConfig()
	config.Dir = sandboxed.BPFDir(t)
	log := slog.New(slog.DiscardHandler)
	dp, err := datapath.Open(config, log)
	if err != nil {
		t.Fatal(err)
	}
	defer dp.Close()
	m, err := New(Config{RunDir: t.TempDir(), CheckInterval: time.Hour, SweepInterval: time.Hour}, nil, dp, log)
	if err != nil {
		t.Fatal(err)
	}
	defer m.forgetRests()

	key, rule := cluster.Key{Namespace: "shop", Name: "web"}, cluster.Rule{Action: cluster.Accept, AnyPeer: true}
	for n := range uint16(20_000) {
		rule.Ports = append(rule.Ports, cluster.Port{Protocol: cluster.TCP, First: 2 * n, Last: 2 * n})
	}
	m.state.Apply(cluster.Update{Policies: map[cluster.Key]*cluster.Policy{key: {
		Key: key, Tier: cluster.TierNetworkPolicy, Subject: cluster.PodSelector{Namespace: "shop", Pods: labels.Everything()},
		Sides: [2]cluster.Side{{Isolates: true, Rules: []cluster.Rule{rule}}},
	}}})
	m.mu.Lock()
	defer m.mu.Unlock()
	m.synced = true
	for _, step := range []struct {
		name    string
		sandbox *cluster.Sandbox
		rests   bool
	}{{"the start", nil, false}, {"ADD", &cluster.Sandbox{Pod: &cluster.Pod{Key: key}}, true}, {"DEL", nil, true}} {
		m.endRest("shop")
		m.state.SetSandbox("a", step.sandbox)
		if err := m.commit(); err != nil || (m.resting["shop"] != nil) != step.rests {
			t.Errorf("after %s, resting are %v (%v)", step.name, m.resting, err)
		}
	}
}
