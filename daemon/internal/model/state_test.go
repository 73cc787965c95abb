package model

import (
	"fmt"
	"testing"

	"k8s.io/apimachinery/pkg/labels"
)

func forAll(key Key, tier Tier, priority int32) *Policy {
	return &Policy{Key: key, Tier: tier, Priority: priority,
		Subject: PodSelector{Namespace: key.Namespace, Namespaces: labels.Everything(), Pods: labels.Everything()}}
}

func (s *State) putPolicies(policies ...*Policy) {
	for _, p := range policies {
		s.Apply(Update{Policies: map[ObjectID]*Policy{p.ObjectID(): p}})
	}
}

func TestPoliciesComeByTierPriorityAndName(t *testing.T) {
	s := NewState()
	s.putPolicies(
		forAll(Key{"", "base"}, TierBaseline, 0), forAll(Key{"shop", "own"}, TierNetworkPolicy, 0),
		forAll(Key{"bank", "other"}, TierNetworkPolicy, 0),
		forAll(Key{"", "a"}, TierAdmin, 2), forAll(Key{"", "c"}, TierAdmin, 1), forAll(Key{"", "b"}, TierAdmin, 1))
	pod := podAt("web", "1", 0)
	if got, want := fmt.Sprint(s.PoliciesFor(pod)), "[b c a shop/own base]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got := s.PoliciesFor(edited(pod, func(p *Pod) { p.HostNetwork = true })); got != nil {
		t.Errorf("a pod on the host's network is subject to %v", got)
	}
}

func TestANamespacesAuditLabelCoversNoClusterPolicy(t *testing.T) {
	s := NewState()
	s.Apply(Update{Namespaces: map[string]*Namespace{"shop": {Name: "shop", Labels: LabelsOf(labels.Set{ModeLabel: ModeAudit})}}})
	for key, want := range map[Key]bool{{"shop", "p"}: true, {"bank", "p"}: false, {"", "shop"}: false} {
		if got := s.Audited(&Policy{Key: key}); got != want {
			t.Errorf("Audited(%s) = %v, want %v", key, got, want)
		}
	}
}

func TestChangesHoldAPolicyAsItWasWhenLastTaken(t *testing.T) {
	key := Key{"", "p"}
	s, first := NewState(), forAll(key, TierAdmin, 1)
	s.putPolicies(first)
	if old, changed := s.TakeChanges().Policies[first.ObjectID()]; !changed || old != nil {
		t.Errorf("a new policy was %v, changed %v", old, changed)
	}
	s.putPolicies(forAll(key, TierAdmin, 2), forAll(key, TierAdmin, 3))
	if old := s.TakeChanges().Policies[first.ObjectID()]; old != first {
		t.Errorf("the policy was %#v, want the first", old)
	}
}

func TestACloneIsIndependent(t *testing.T) {
	s, pod, later := NewState(), podAt("web", "1", 1, addrA), podAt("later", "2", 2, addrA)
	s.put(pod)
	s.put(later)
	s.putPolicies(forAll(Key{"", "first"}, TierAdmin, 1), forAll(Key{"", "last"}, TierAdmin, 3))
	clone := s.Clone()
	s.delete(later)
	s.Apply(Update{Policies: map[ObjectID]*Policy{{Key: Key{"", "first"}}: nil}})
	clone.putPolicies(forAll(Key{"", "middle"}, TierAdmin, 2))
	wantOwner(t, clone, addrA, later)
	wantOwner(t, s, addrA, pod)
	if clone.Pod(later.Key) != later || len(clone.PoliciesFor(pod)) != 3 || len(s.PoliciesFor(pod)) != 1 {
		t.Error("a change to one showed in the other")
	}
}

func TestTheModeLabelIgnoresLetterCase(t *testing.T) {
	for value, audit := range map[string]bool{"audit": true, "Audit": true, "AUDIT": true, "audti": false, "enforce": false, "": false} {
		set := labels.Set{ModeLabel: value}
		if IsAudit(set) != audit || (ModeProblem(set) == "") != audit {
			t.Errorf("%q: audit is %t, with the problem %q", value, IsAudit(set), ModeProblem(set))
		}
	}
	if IsAudit(Labels("")) || ModeProblem(Labels("")) != "" {
		t.Error("an object without the label is audited or reported")
	}
}
