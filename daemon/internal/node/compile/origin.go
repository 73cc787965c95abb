package compile

import (
	"github.com/latch-policy/latch/daemon/internal/model"
)

// Origin names what made a decision: a rule, isolation, or with neither a
// Policy nor Isolating, the allowance when nothing matches.
type Origin struct {
	Tier   model.Tier
	Policy model.ObjectID
	// Index counts the policy's rules of that direction, from zero.
	Index int
	Name  string
	// Isolating lists the policies that isolate the pod.
	Isolating []model.ObjectID
}
