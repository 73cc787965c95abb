package endpoint

import (
	"net/netip"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
)

func TestARestKeepsPoliciesAndLabelsTogether(t *testing.T) {
	key, addr := model.Key{Namespace: "shop", Name: "client"}, netip.MustParseAddr("10.0.0.1")
	update := func(role string, claims ...model.Claim) model.Update {
		return model.Update{
			Pods:     map[model.Key]*model.Pod{key: {Key: key, Labels: labels.Set{"role": role}, Claims: claims}},
			Policies: map[model.Key]*model.Policy{key: {Key: key, UID: role}},
		}
	}
	for name, end := range map[string]func(*Manager){
		"its end": func(m *Manager) { m.endRest("shop") },
		"a change of the namespace": func(m *Manager) {
			m.take(model.Update{Namespaces: map[string]*model.Namespace{"shop": {Name: "shop"}}})
		},
	} {
		m := &Manager{state: model.NewState()}
		expect := func(when, role string) {
			if pod := m.state.Owner(addr).Pod; pod == nil || pod.Labels["role"] != role || m.state.Policy(key).UID != role {
				t.Errorf("%s %s: the address is %+v's and the policy is %s, want %s for both", when, name, pod, m.state.Policy(key).UID, role)
			}
		}
		m.take(update("a"))
		m.resting = map[string]*rest{"shop": {update("a"), make(chan struct{})}}
		m.take(update("b", model.Claim{Addr: addr}))
		expect("before", "a")
		end(m)
		expect("after", "b")
	}
}

func TestAPendingPodWaitsOutItsNamespacesRest(t *testing.T) {
	m := &Manager{state: model.NewState()}
	m.state.Here = "here"
	m.resting = map[string]*rest{"shop": {model.Update{Pods: map[model.Key]*model.Pod{}}, make(chan struct{})}}
	key := model.Key{Namespace: "shop", Name: "new"}
	m.take(model.Update{Pods: map[model.Key]*model.Pod{key: {Key: key, Node: "here", Pending: true}}})
	if expected := slices.Collect(m.state.Expected()); expected != nil || m.state.Pod(key) == nil {
		t.Errorf("during the rest the model has %v and expects %v", m.state.Pod(key), expected)
	}
	m.endRest("shop")
	if expected := slices.Collect(m.state.Expected()); len(expected) != 1 {
		t.Errorf("after the rest the model expects %v", expected)
	}
}

func TestASandboxGetsTheLabelsThatItsPodHadWhenItWentDuringARest(t *testing.T) {
	key := model.Key{Namespace: "shop", Name: "client"}
	m, trusted := &Manager{state: model.NewState()}, &model.Pod{Key: key, Labels: labels.Set{"role": "trusted"}}
	m.take(model.Update{Pods: map[model.Key]*model.Pod{key: trusted}})
	m.state.SetSandbox("a", &model.Sandbox{Pod: trusted})
	m.resting = map[string]*rest{"shop": {model.Update{Pods: map[model.Key]*model.Pod{}}, make(chan struct{})}}
	m.take(model.Update{Pods: map[model.Key]*model.Pod{key: {Key: key, Labels: labels.Set{"role": "quarantined"}}}})
	m.take(model.Update{Pods: map[model.Key]*model.Pod{key: nil}})
	m.endRest("shop")
	if role := m.state.Sandbox("a").Pod.Labels["role"]; role != "quarantined" {
		t.Errorf("the sandbox is left %s", role)
	}
}
