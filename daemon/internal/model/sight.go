package model

import "slices"

// Sight says what a user who may not read the whole cluster has read. Nil stands for all of it.
type Sight struct {
	// Namespaces are those whose pods, policies and Services are known.
	Namespaces []string
	Nodes      bool
	// Hidden has, by namespace, the scopes of the cluster-wide policies that may apply there and could not be read.
	Hidden map[string][]string
}

// ScopeOf names one direction of one tier.
func ScopeOf(tier Tier, dir Direction) string { return tier.String() + " " + dir.String() }

// Sees reports whether a namespace's objects are known.
func (s *Sight) Sees(namespace string) bool {
	return s == nil || slices.Contains(s.Namespaces, namespace)
}

// Hides reports whether unread policies of a tier may apply to a namespace.
func (s *Sight) Hides(namespace string, tier Tier, dir Direction) bool {
	return s != nil && slices.Contains(s.Hidden[namespace], ScopeOf(tier, dir))
}
