package reconcile

import (
	"net/netip"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/model/modeltest"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
)

const here = "here"

func pod(namespace, name, node, app string, addrs ...string) *model.Pod {
	p := &model.Pod{Key: model.Key{Namespace: namespace, Name: name}, UID: name, Node: node, Labels: model.LabelsOf(labels.Set{"app": app}), Pending: addrs == nil}
	for _, addr := range addrs {
		p.Claims = append(p.Claims, model.Claim{Addr: netip.MustParseAddr(addr)})
	}
	return p
}

func updateOf(objects ...model.Object) model.Update {
	u := model.NewUpdate()
	for _, o := range objects {
		switch {
		case o.Pod != nil:
			u.Pods[o.Pod.Key] = o.Pod
		case o.Policy != nil:
			u.Policies[o.Policy.ObjectID()] = o.Policy
		default:
			u.Namespaces[o.Namespace.Name] = o.Namespace
		}
	}
	return u
}

func policyIn(namespace string) model.Object {
	subject := model.PodSelector{Namespace: namespace, Namespaces: labels.Everything(), Pods: labels.Everything()}
	return model.Object{Policy: &model.Policy{Key: model.Key{Namespace: namespace, Name: "p"}, Subject: subject}}
}

func namespace(name string) model.Object {
	return model.Object{Namespace: &model.Namespace{Name: name}}
}

func sandboxOf(p *model.Pod, index int) *Sandbox {
	return &Sandbox{ID: p.Name, Pod: p, Phase: Active, Interfaces: []Interface{{Veth: podnet.Veth{Index: index}}}}
}

func during(objects ...model.Object) (*Editor, *interval) {
	e, i := &Editor{state: model.NewState()}, &interval{}
	e.state.Here = here
	e.apply(updateOf(objects...))
	i.start()
	return e, i
}

func expectUpdate(t *testing.T, what string, got model.Update, want string) {
	t.Helper()
	if modeltest.Summary(got) != want {
		t.Errorf("%s: %q, want %q", what, modeltest.Summary(got), want)
	}
}

func TestTheIntervalHoldsRulesButNoAddressAndAnAddTakesItsOwn(t *testing.T) {
	e, i := during(namespace("shop"))
	now := i.admit(e, updateOf(policyIn("shop"), policyIn("noisy"), policyIn(""), namespace("shop"), namespace("new"),
		model.Object{Pod: pod("noisy", "remote", "there", "a", "10.0.0.1")},
		model.Object{Pod: pod("noisy", "pending", here, "a")}, model.Object{Pod: pod("shop", "pending", here, "a")}))
	expectUpdate(t, "at once", now, "namespace new, pod noisy/remote")
	expectUpdate(t, "for an ADD", i.release("shop"), "namespace shop, pod shop/pending, policy p, policy shop/p")
	expectUpdate(t, "at the end", i.end(), "pod noisy/pending, policy noisy/p")
	expectUpdate(t, "afterwards", i.admit(e, updateOf(policyIn("noisy"))), "policy noisy/p")
}

func TestALabelWaitsWithThePolicyThatItCameWithButItsAddressDoesNot(t *testing.T) {
	old := pod("shop", "web", "there", "old", "10.0.0.1")
	e, i := during(model.Object{Pod: old})
	e.apply(i.admit(e, updateOf(policyIn("shop"), model.Object{Pod: pod("shop", "web", "there", "new", "10.0.0.1")})))
	e.apply(i.admit(e, updateOf(model.Object{Pod: pod("shop", "web", "there", "new", "10.0.0.2")})))
	if owner := e.state.Owner(netip.MustParseAddr("10.0.0.2")).Pod; owner == nil || owner.Labels.Get("app") != "old" {
		t.Errorf("during the interval, the new address is %+v's", owner)
	}
	e.apply(i.end())
	if got := e.state.Pod(old.Key); got.Labels.Get("app") != "new" || !got.Lists(netip.MustParseAddr("10.0.0.2")) {
		t.Errorf("afterwards the pod is %+v", got)
	}
}

func TestASandboxKeepsLabelsThatWereHeldWhenItsPodWent(t *testing.T) {
	old := pod("shop", "web", here, "old", "10.0.0.1")
	e, i := during(model.Object{Pod: old})
	e.Put(sandboxOf(old, 7))
	e.apply(i.admit(e, updateOf(model.Object{Pod: pod("shop", "web", here, "last", "10.0.0.1")})))
	e.apply(i.admit(e, model.Update{Pods: map[model.Key]*model.Pod{old.Key: nil}}))
	e.apply(i.end())
	if e.state.Pod(old.Key) != nil || e.Get("web").Pod.Labels.Get("app") != "last" || e.state.Sandbox("web").Pod.Labels.Get("app") != "last" {
		t.Errorf("the model has %+v, and the sandbox %+v", e.state.Pod(old.Key), e.Get("web").Pod)
	}
}
