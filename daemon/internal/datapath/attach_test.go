package datapath

import (
	"errors"
	"slices"
	"testing"
)

// watchedHook attaches as the real hook does, or fails, and notes in which order.
type watchedHook struct {
	vethHook
	fault error
	order []string
}

func (h *watchedHook) attach(ifindex int, s side) error {
	h.order = append(h.order, map[bool]string{true: "from_pod", false: "to_pod"}[s.fromPod])
	if h.fault != nil {
		return h.fault
	}
	return h.vethHook.attach(ifindex, s)
}

func TestToPodIsAttachedFirstAndReplacedLast(t *testing.T) {
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	kernel, fault := d.veth, errors.New("injected")
	for i, step := range []struct {
		fault error
		want  []string
	}{
		{fault, []string{"to_pod", "from_pod"}},
		{nil, []string{"to_pod", "from_pod"}},
		{fault, []string{"from_pod"}},
		{nil, []string{"from_pod", "to_pod"}},
	} {
		hook := &watchedHook{vethHook: kernel, fault: step.fault}
		d.veth = hook
		if err := d.Attach(ifindex); !errors.Is(err, step.fault) || !slices.Equal(hook.order, step.want) {
			t.Errorf("step %d: tried %v with error %v, want %v with %v", i, hook.order, err, step.want, step.fault)
		}
	}
}
