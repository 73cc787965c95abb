package model

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestASwampedNodeExpectsNoPodUntilHalfHaveGone(t *testing.T) {
	s, bound := NewState(), 0
	s.Here = "here"
	key := func(n int) Key { return Key{Namespace: "shop", Name: fmt.Sprint("pod-", n)} }
	for _, step := range []struct {
		pods, expected int
		recompiles     bool
	}{{1024, 1024, true}, {1025, 0, true}, {1024, 0, false}, {1025, 0, false}, {513, 0, false}, {512, 512, true}} {
		for ; bound < step.pods; bound++ {
			s.Apply(Update{Pods: map[Key]*Pod{key(bound): {Key: key(bound), Node: "here", Pending: true}}})
		}
		for ; bound > step.pods; bound-- {
			s.Apply(Update{Pods: map[Key]*Pod{key(bound - 1): nil}})
		}
		if got, changed := len(slices.Collect(s.Expected())), s.TakeChanges().Sandboxes; got != step.expected || changed != step.recompiles {
			t.Errorf("%+v: %d are expected, and that changed: %v", step, got, changed)
		}
	}
}

func TestAManifestWithoutAStatusIsOfAPendingPod(t *testing.T) {
	for phase, want := range map[corev1.PodPhase]bool{"": true, corev1.PodPending: true, corev1.PodRunning: false, corev1.PodFailed: false} {
		if got := FromPod(&corev1.Pod{Status: corev1.PodStatus{Phase: phase}}).Pending; got != want {
			t.Errorf("in the phase %q, Pending is %t", phase, got)
		}
	}
}
