package datapath

import (
	"slices"
	"testing"
)

// watchedHook attaches as the real hook does, and notes in which order.
type watchedHook struct {
	vethHook
	order []string
}

func (h *watchedHook) attach(ifindex int, s side) error {
	h.order = append(h.order, map[bool]string{true: "from_pod", false: "to_pod"}[s.fromPod])
	return h.vethHook.attach(ifindex, s)
}

func TestToPodIsAttachedFirstAndReplacedLast(t *testing.T) {
	d, ifindex := mustOpen(t, testConfig(t)), mustVeths(t, 1)[0]
	hook := &watchedHook{vethHook: d.veth}
	d.veth = hook
	must(t, d.Attach(ifindex))
	must(t, d.Attach(ifindex))
	if want := []string{"to_pod", "from_pod", "from_pod", "to_pod"}; !slices.Equal(hook.order, want) {
		t.Errorf("attached %v, want %v", hook.order, want)
	}
}
