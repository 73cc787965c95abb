package traffic

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
)

// anyPod is a pod that is hidden or unknown, or several pods.
var anyPod = v1alpha1.End{Namespace: v1alpha1.Any, Workload: v1alpha1.Any}

// ManyPorts is the Port in the Key of a scan.
const ManyPorts = -1

// MaxIsolating is how many of the policies that isolate a pod a decision names.
const MaxIsolating = 3

// Subject returns the end whose policy a daemon's summary is about.
func Subject(c v1alpha1.Connection) v1alpha1.End {
	if c.Egress != nil {
		return c.From
	}
	return c.To
}

// Edge is who connects to what, whatever the verdict.
type Edge struct {
	From, To         v1alpha1.End
	Domain, Protocol string
	Port             int32
}

// Key tells one entry from another.
type Key struct {
	Edge
	Verdict v1alpha1.Verdict
	// AtSource is set if the source's own policy stopped it.
	AtSource bool
}

// KeyOf leaves out what merging widens or replaces: a range of ports, a network, and a domain's address.
func KeyOf(c v1alpha1.Connection) Key {
	k := Key{Edge{keyEnd(c.From), keyEnd(c.To), "", c.Protocol, c.Port}, c.Verdict, c.Egress != nil && c.Egress.Verdict.Stops()}
	if c.EndPort != 0 {
		k.Port = ManyPorts
	}
	if c.Domain != "" && c.To.IsOutside() {
		k.Domain, k.To.Address = c.Domain, ""
	}
	return k
}

func keyEnd(e v1alpha1.End) v1alpha1.End {
	switch {
	case !isNetwork(e):
	case strings.Contains(e.Address, ":"):
		e.Address = "::/0"
	default:
		e.Address = "0.0.0.0/0"
	}
	return e
}

func isNetwork(e v1alpha1.End) bool { return strings.Contains(e.Address, "/") }

// Folded reports whether c stands for several ports or addresses, or for pods that it does not name.
// A rule made from it would allow more than was seen.
func Folded(c v1alpha1.Connection) bool {
	return c.EndPort != 0 || isNetwork(c.From) || isNetwork(c.To) || c.From == anyPod || c.To == anyPod
}

// Set holds one namespace's entries, one for each Key.
type Set struct {
	namespace string
	entries   map[Key]v1alpha1.Connection
	// scans has when each folded entry was last seen. It outlasts the entry, so that a scan stays folded.
	scans map[Key]time.Time
}

// NewSet returns an empty set.
func NewSet(namespace string) *Set {
	return &Set{namespace: namespace, entries: map[Key]v1alpha1.Connection{}, scans: map[Key]time.Time{}}
}

// Len returns the number of entries.
func (s *Set) Len() int { return len(s.entries) }

// Get returns the entry that has a key.
func (s *Set) Get(k Key) (v1alpha1.Connection, bool) {
	c, found := s.entries[k]
	return c, found
}

// Delete removes the entry that has a key.
func (s *Set) Delete(k Key) { delete(s.entries, k) }

// Add merges c into the entry that has its key, and returns that key.
func (s *Set) Add(c v1alpha1.Connection) Key {
	k := KeyOf(c)
	if old, found := s.entries[k]; found {
		c = merge(old, c)
	}
	s.entries[k] = c
	if Folded(c) {
		s.scans[k] = c.LastSeen.Time
	}
	return k
}

// merge takes details from the entry that was seen last, where that has them.
func merge(old, c v1alpha1.Connection) v1alpha1.Connection {
	if old.LastSeen.After(c.LastSeen.Time) {
		old, c = c, old
	}
	c.Egress, c.Ingress = cmp.Or(c.Egress, old.Egress), cmp.Or(c.Ingress, old.Ingress)
	c.Service, c.Domain = cmp.Or(c.Service, old.Service), cmp.Or(c.Domain, old.Domain)
	c.Port, c.EndPort = min(c.Port, old.Port), max(c.EndPort, old.EndPort)
	c.From.Address, c.To.Address = enclose(c.From, old.From), enclose(c.To, old.To)
	if old.FirstSeen.Before(&c.FirstSeen) {
		c.FirstSeen = old.FirstSeen
	}
	c.Count += old.Count
	return c
}

// enclose returns the smallest network that holds two, or else a's address.
func enclose(a, b v1alpha1.End) string {
	if !isNetwork(a) {
		return a.Address
	}
	p, _ := netip.ParsePrefix(a.Address)
	q, _ := netip.ParsePrefix(b.Address)
	for bits := min(p.Bits(), q.Bits()); bits >= 0; bits-- {
		if network := netip.PrefixFrom(p.Addr(), bits).Masked(); network.Contains(q.Addr()) {
			return network.String()
		}
	}
	return a.Address
}

// List returns the entries: denials first, then audited ones, each newest first.
func (s *Set) List() []v1alpha1.Connection {
	rank := map[v1alpha1.Verdict]int{v1alpha1.VerdictAudit: 1, v1alpha1.VerdictAllow: 2}
	return slices.SortedFunc(maps.Values(s.entries), func(a, b v1alpha1.Connection) int {
		if order := cmp.Or(cmp.Compare(rank[a.Verdict], rank[b.Verdict]), b.LastSeen.Compare(a.LastSeen.Time)); order != 0 {
			return order
		}
		return cmp.Or(compareEnds(a.From, b.From), compareEnds(a.To, b.To), cmp.Compare(a.Port, b.Port), cmp.Compare(a.Protocol, b.Protocol))
	})
}

func compareEnds(a, b v1alpha1.End) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Workload, b.Workload), cmp.Compare(a.Node, b.Node), cmp.Compare(a.Address, b.Address))
}

// Expire removes the entries that were last seen before a time.
func (s *Set) Expire(before time.Time) {
	maps.DeleteFunc(s.entries, func(_ Key, c v1alpha1.Connection) bool { return c.LastSeen.Time.Before(before) })
	maps.DeleteFunc(s.scans, func(_ Key, last time.Time) bool { return last.Before(before) })
}
