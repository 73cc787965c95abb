package traffic

import (
	"cmp"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
)

const (
	// probeCount is the most connections that a scanner makes to one port.
	probeCount = 3
	// scanSpan is the time within which entries must first be seen to count as one scan.
	scanSpan = 5 * time.Minute
	// scanGap is the pause after which a scan is over, and a new port or peer gets its own entry again.
	scanGap = 3 * time.Second
	// outsideGap is that pause for allowed outside addresses, which a public server or a crawler never runs out of.
	outsideGap = 2 * time.Hour
	// minGroup is the fewest entries that Shrink folds.
	minGroup = 8
	// keptDenials are the newest denials, which Shrink values as it does allowed connections.
	keptDenials = 16
)

// A fold is what a scan varies.
type fold struct{ ports, peers bool }

var folds = []fold{{ports: true}, {peers: true}, {ports: true, peers: true}}

// outbound reports whether c is about its source. Within the namespace, a receiver's summary is about the receiver.
func (s *Set) outbound(c v1alpha1.Connection) bool {
	return c.From.Namespace == s.namespace && (c.Egress != nil || c.To.Namespace != s.namespace)
}

// peer returns the end of c that a scan varies. The other is in the set's namespace.
func (s *Set) peer(c *v1alpha1.Connection) *v1alpha1.End {
	if s.outbound(*c) {
		return &c.To
	}
	return &c.From
}

// widen returns c as a part of a folded entry.
func (s *Set) widen(c v1alpha1.Connection, f fold) v1alpha1.Connection {
	c.Service = ""
	if f.ports && (c.Protocol == "TCP" || c.Protocol == "UDP" || c.Protocol == "SCTP") {
		c.EndPort = max(c.EndPort, c.Port, 1)
	}
	if !f.peers {
		return c
	}
	c.Domain = ""
	peer := s.peer(&c)
	if peer.IsPod() {
		*peer = anyPod
	}
	if peer.Node != "" {
		peer.Node = v1alpha1.Any
	}
	if addr, err := netip.ParseAddr(peer.Address); err == nil {
		peer.Address = netip.PrefixFrom(addr, addr.BitLen()).String()
	}
	return c
}

// threshold returns how many entries like c may differ in what f varies, and the pause that ends such a scan.
// Allowed connections get more room, since policies are suggested from them.
func (s *Set) threshold(c v1alpha1.Connection, f fold) (limit int, gap time.Duration) {
	switch {
	case f.peers && !s.outbound(c) && c.From.IsPod(): // many clients are no scan, and each one's namespace must learn of its denial
		return math.MaxInt, -1
	case c.Verdict.Stops() && !f.peers:
		return 8, scanGap
	case c.Verdict.Stops() && !f.ports, !f.peers:
		return 16, scanGap
	case c.Verdict.Stops():
		return 32, scanGap
	case !s.peer(&c).IsOutside():
		return math.MaxInt, -1
	case !f.ports:
		return 32, outsideGap
	}
	return 64, scanGap
}

// probe reports whether c could be part of a scan, or is one of a public server's clients.
func probe(c v1alpha1.Connection) bool {
	return c.Count <= probeCount || Folded(c) || c.From.IsOutside()
}

// Record is Add, except that it folds a scan into one entry. It folds no entry
// that is in regular use or older than the scan.
func (s *Set) Record(c v1alpha1.Connection) Key {
	if _, found := s.entries[KeyOf(c)]; found || !probe(c) {
		return s.Add(c)
	}
	for _, f := range folds {
		wide := s.widen(c, f)
		_, gap := s.threshold(c, f)
		if last, found := s.scans[KeyOf(wide)]; found && c.LastSeen.Sub(last).Abs() <= gap {
			return s.Add(wide)
		}
	}
	k := s.Add(c)
	for _, f := range folds {
		entry := s.entries[k]
		limit, _ := s.threshold(entry, f)
		if len(s.entries) <= limit {
			continue
		}
		wide, own := KeyOf(s.widen(entry, f)), s.own(entry)
		var group []Key
		for other, e := range s.entries {
			alike := other.Verdict == k.Verdict && s.own(e) == own && e.FirstSeen.Sub(c.FirstSeen.Time).Abs() <= scanSpan
			if alike && other != wide && probe(e) && KeyOf(s.widen(e, f)) == wide {
				group = append(group, other)
			}
		}
		if len(group) > limit {
			s.fold(group, f)
			k = wide
		}
	}
	return k
}

func (s *Set) own(c v1alpha1.Connection) v1alpha1.End {
	if s.outbound(c) {
		return c.From
	}
	return c.To
}

func (s *Set) fold(group []Key, f fold) {
	for _, k := range group {
		c := s.entries[k]
		delete(s.entries, k)
		s.Add(s.widen(c, f))
	}
}

// Shrink leaves at most n entries, and returns how many it evicted. It gives up, in this order:
// denied scans, the detail of large groups, all but the newest denials, and what was seen longest ago.
func (s *Set) Shrink(n int) (evicted int) {
	evict := func(list []v1alpha1.Connection, wanted func(v1alpha1.Connection) bool) {
		for _, c := range slices.Backward(list) {
			if len(s.entries) > n && wanted(c) {
				s.Delete(KeyOf(c))
				evicted++
			}
		}
	}
	all := func(v1alpha1.Connection) bool { return true }
	evict(s.List(), func(c v1alpha1.Connection) bool { return c.Verdict.Stops() && Folded(c) })
	for _, eligible := range []func(v1alpha1.Connection) bool{probe, all} {
		for len(s.entries) > n {
			group, f := s.largestGroup(eligible)
			if len(group) < minGroup {
				break
			}
			s.fold(group, f)
		}
	}
	list := s.List()
	evict(list[min(keptDenials, len(list)):], func(c v1alpha1.Connection) bool { return c.Verdict.Stops() })
	list = s.List()
	slices.SortStableFunc(list, func(a, b v1alpha1.Connection) int {
		return cmp.Or(b.LastSeen.Compare(a.LastSeen.Time), cmp.Compare(b.Count, a.Count))
	})
	evict(list, all)
	return evicted
}

// largestGroup returns the most entries that differ only in their port, or only in their peer.
func (s *Set) largestGroup(eligible func(v1alpha1.Connection) bool) (largest []Key, by fold) {
	for _, f := range folds[:2] {
		groups := map[Key][]Key{}
		for k, c := range s.entries {
			if wide := KeyOf(s.widen(c, f)); wide != k && eligible(c) {
				groups[wide] = append(groups[wide], k)
				if len(groups[wide]) > len(largest) {
					largest, by = groups[wide], f
				}
			}
		}
	}
	return largest, by
}
