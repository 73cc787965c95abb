package model

import (
	"iter"
	"net/netip"
	"strings"
)

// PodID tells a pod from every other, those of the same name included.
type PodID struct {
	Key
	UID string
}

// ID returns the pod's identifier.
func (p *Pod) ID() PodID { return PodID{p.Key, p.UID} }

// Resolution is one address that one pod has had from DNS.
type Resolution struct {
	Pod  PodID
	Addr netip.Addr
}

// Names are the domain names that led to an address, in the form of Peer.Domain.
type Names struct {
	Fresh []string
	// Expired names allow no new connection, but keep open ones alive.
	Expired []string
}

// SetResolved records what led to an address, or with nil forgets it.
func (s *State) SetResolved(r Resolution, names *Names) {
	set(&s.resolved, r, names)
}

// Resolved returns the names that led to an address, or nil.
func (s *State) Resolved(r Resolution) *Names { return s.resolved.Get(r) }

// ResolvedBy yields the addresses that a pod has had from DNS, in no order.
func (s *State) ResolvedBy(pod PodID) iter.Seq[netip.Addr] {
	return func(yield func(netip.Addr) bool) {
		for r := range s.resolved.Keys() {
			if r.Pod == pod && !yield(r.Addr) {
				return
			}
		}
	}
}

// CanonicalName returns a DNS name as rules hold it: in lower case, and without the final dot.
func CanonicalName(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

// DomainsCovering returns each Domain that would match a name.
func DomainsCovering(name string) []string {
	domains := []string{name}
	for i := 1; i < len(name); i++ {
		if name[i] == '.' {
			domains = append(domains, "*"+name[i:])
		}
	}
	return domains
}

// MatchesDomain reports whether the peer covers a name. A star spans one or more labels.
func (p Peer) MatchesDomain(name string) bool {
	if suffix, wild := strings.CutPrefix(p.Domain, "*"); wild {
		return len(name) > len(suffix) && strings.HasSuffix(name, suffix)
	}
	return p.Domain != "" && p.Domain == name
}
