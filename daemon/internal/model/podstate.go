package model

// PodState says how far a pod's policy is in force. The zero value stands for no state.
type PodState uint8

// The states, from best to worst.
const (
	// Enforced pods have every interface covered, by the current policy as written.
	Enforced PodState = 1 + iota
	// Degraded pods are covered, but by something stricter or older than what is written.
	Degraded
	// Pending pods have no sandbox yet, or are being adopted.
	Pending
	// Unenforced pods have some traffic that Latch has no means to stop.
	Unenforced
)

// PodStates lists every state.
var PodStates = []PodState{Enforced, Pending, Degraded, Unenforced}

func (s PodState) String() string {
	return [...]string{"", "Enforced", "Degraded", "Pending", "Unenforced"}[s]
}

// PodStatus is a pod's state with its cause. Only Enforced has none.
type PodStatus struct {
	State PodState
	// Reason is one word in CamelCase, for programs. Message is for people.
	Reason, Message string
}
