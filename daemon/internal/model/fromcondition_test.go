package model

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	netutils "k8s.io/utils/net"
)

var dualStack = []netip.Addr{netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("fd00::2")}

func TestTheConditionCarriesEachState(t *testing.T) {
	for _, c := range []struct {
		status        PodStatus
		addrs, claims []netip.Addr
		want          string
	}{
		{PodStatus{State: Enforced}, dualStack, dualStack, "True|PolicyInForce|10.0.0.2,fd00::2"},
		{PodStatus{Degraded, "Overload", "too large"}, dualStack, dualStack, "True|Degraded|10.0.0.2,fd00::2, Degraded (Overload): too large"},
		{PodStatus{Unenforced, "Bypass", "net1, net2"}, dualStack, dualStack, "False|Unenforced|10.0.0.2,fd00::2, Unenforced (Bypass): net1; net2"},
		{PodStatus{Pending, "Adopting", "wait"}, dualStack, nil, "False|Pending|10.0.0.2,fd00::2, Pending (Adopting): wait"},
		{PodStatus{Pending, "NoSandbox", "wait"}, nil, nil, "False|Pending|Pending (NoSandbox): wait"},
	} {
		condition := c.status.Condition(c.addrs, time.Now())
		if got := string(condition.Status) + "|" + condition.Reason + "|" + condition.Message; got != c.want {
			t.Errorf("%v gives %q, want %q", c.status, got, c.want)
		}
		pod := FromPod(&corev1.Pod{Status: corev1.PodStatus{Conditions: []corev1.PodCondition{condition}}})
		sameAddr := func(claim Claim, addr netip.Addr) bool { return claim.Addr == addr }
		if pod.Published != c.status.State || !slices.EqualFunc(pod.Claims, c.claims, sameAddr) {
			t.Errorf("%v is read as %v with %v", c.status, pod.Published, pod.Claims)
		}
	}
}

// The rule is that of release 0.1, whose daemons read the condition during an upgrade.
func TestNoExplanationIsReadAsAnAddress(t *testing.T) {
	pieces := []string{",", ", ", " ", "\n", "\u00a0", "10.0.0.9", "010.0.0.9", "fd00::9", "::", ")", "\xff", strings.Repeat("x", 990)}
	random := rand.New(rand.NewPCG(1, 2))
	text := func() (s string) {
		for range random.IntN(8) {
			s += pieces[random.IntN(len(pieces))]
		}
		return s
	}
	for range 2000 {
		status := PodStatus{PodStates[random.IntN(len(PodStates))], text(), text()}
		want := dualStack[:random.IntN(3)]
		message := status.Condition(want, time.Now()).Message
		var got []netip.Addr
		for piece := range strings.SplitSeq(message, ",") {
			if addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(strings.TrimSpace(piece))); ok {
				got = append(got, addr.Unmap())
			}
		}
		if !slices.Equal(got, want) {
			t.Fatalf("%q is read as %v, want %v", message, got, want)
		}
	}
}
