package model

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/latch-policy/latch/api"
	"github.com/latch-policy/latch/internal/printable"
)

// Condition returns the pod condition that publishes s and the pod's addresses.
//
// Other nodes split its message at commas, and take every piece that is an
// address. So the explanation is one piece, which starts with the state's name.
func (s PodStatus) Condition(addrs []netip.Addr, now time.Time) corev1.PodCondition {
	texts := make([]string, len(addrs))
	for i, addr := range addrs {
		texts[i] = addr.String()
	}
	if s.State != Enforced {
		explanation := printable.Text(fmt.Sprintf(" %s (%s): %.1000s", s.State, s.Reason, s.Message))
		texts = append(texts, strings.ReplaceAll(explanation, ",", ";"))
	}
	status, reason := s.State.conditionFields()
	return corev1.PodCondition{
		Type:               api.PodCondition,
		Status:             status,
		Reason:             reason,
		Message:            strings.TrimSpace(strings.Join(texts, ",")),
		LastTransitionTime: metav1.NewTime(now),
	}
}

func (s PodState) conditionFields() (status corev1.ConditionStatus, reason string) {
	switch s {
	case Enforced:
		return corev1.ConditionTrue, "PolicyInForce"
	case Degraded:
		return corev1.ConditionTrue, s.String()
	default:
		return corev1.ConditionFalse, s.String()
	}
}

// publishedState returns zero for a condition that Latch would not write.
func publishedState(c corev1.PodCondition) PodState {
	for _, state := range PodStates {
		status, reason := state.conditionFields()
		if c.Status == status && c.Reason == reason {
			return state
		}
	}
	return 0
}

// publishedAddrs returns the pieces of a condition's message that may be addresses.
func publishedAddrs(c corev1.PodCondition) []string {
	if c.Status != corev1.ConditionTrue && publishedState(c) != Unenforced {
		return nil
	}
	return strings.Split(c.Message, ",")
}

// findCondition returns the zero condition if the pod has none of that type.
func findCondition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, c := range pod.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.PodCondition{}
}
