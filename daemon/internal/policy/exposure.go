package policy

import (
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Exposure sums up what a pod's enforced policies do in one direction.
type Exposure uint8

// The exposures, from least to most closed.
const (
	// Open lets everything pass.
	Open Exposure = iota
	// Filtered lets pass whatever no rule denies.
	Filtered
	// DefaultDeny denies what no rule allows: to everyone, or under a cluster policy to every pod.
	DefaultDeny
)

// Exposed returns the exposure under policies, which come from Applying.
func Exposed(policies []*model.Policy, dir model.Direction) Exposure {
	exposure := Open
	for _, tier := range tiers {
		inTier := inTier(policies, tier, dir)
		found, decided := exposedByRules(inTier, dir)
		exposure = max(exposure, found)
		if decided {
			return exposure
		}
		if tier == model.TierNetworkPolicy && len(inTier) > 0 {
			return DefaultDeny
		}
	}
	return exposure
}

// exposedByRules also reports whether the rules leave nothing to the lower tiers.
func exposedByRules(policies []*model.Policy, dir model.Direction) (exposure Exposure, decided bool) {
	passes := false
	for _, p := range policies {
		for _, rule := range p.Sides[dir].Rules {
			everyone := rule.AnyPort && (rule.AnyPeer || coversBothFamilies(rule.Peers))
			switch {
			case rule.Action == model.Pass:
				passes = true
			case rule.Action == model.Deny && (everyone || rule.AnyPort && slices.ContainsFunc(rule.Peers, model.Peer.IsEveryPod)):
				return DefaultDeny, true
			case rule.Action == model.Deny:
				exposure = Filtered
			}
			if everyone {
				return exposure, !passes
			}
		}
	}
	return exposure, false
}

func coversBothFamilies(peers []model.Peer) bool {
	covers := func(ipv4 bool) bool {
		return slices.ContainsFunc(peers, func(p model.Peer) bool { return IsWholeFamily(p) && p.Block.Net.Addr().Is4() == ipv4 })
	}
	return covers(true) && covers(false)
}

// IsWholeFamily reports whether p is all addresses of one IP family.
func IsWholeFamily(p model.Peer) bool {
	return p.Block != nil && p.Block.Net.Bits() == 0 && len(p.Block.Except) == 0
}
