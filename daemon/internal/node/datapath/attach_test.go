package datapath

import (
	"errors"
	"slices"
	"testing"

	"github.com/latch-policy/latch/internal/must"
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

func TestToPodIsAttachedAndReplacedFirst(t *testing.T) {
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	must.NoError(t, d.Apply(admitting(ifindex, 0)))
	kernel, fault := d.veth, errors.New("injected")
	attach := func() error { return d.Attach(ifindex) }
	for i, step := range []struct {
		run   func() error
		fault error
		want  []string
	}{
		{attach, fault, []string{"to_pod", "from_pod"}},
		{attach, nil, []string{"to_pod", "from_pod"}},
		{func() error { return d.attach(ifindex, true) }, fault, []string{"to_pod"}},
		{d.upgrade, nil, []string{"to_pod", "from_pod"}},
	} {
		hook := &watchedHook{vethHook: kernel, fault: step.fault}
		d.veth = hook
		if err := step.run(); !errors.Is(err, step.fault) || !slices.Equal(hook.order, step.want) {
			t.Errorf("step %d: tried %v with error %v, want %v with %v", i, hook.order, err, step.want, step.fault)
		}
	}
}
