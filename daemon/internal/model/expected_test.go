package model

import (
	"fmt"
	"slices"
	"testing"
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
