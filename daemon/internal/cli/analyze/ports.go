// Package analyze examines a whole cluster: who can reach whom,
// what looks mistaken, what a change would do, and which policies recorded
// traffic needs. It is pure, and takes every verdict from package policy.
package analyze

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// Protocols and ports are numbered as points in one sequence: ports 1 to 65535
// of each protocol that has ports, then one point for all other protocols,
// which no rule can tell apart.
const (
	lastPort       = 65535
	otherProtocols = len(portProtocols) * lastPort
	pointCount     = otherProtocols + 1
)

var portProtocols = [...]model.Protocol{model.TCP, model.UDP, model.SCTP}

func pointOf(protocol model.Protocol, port uint16) int {
	i := slices.Index(portProtocols[:], protocol)
	if i < 0 {
		return otherProtocols
	}
	return i*lastPort + int(max(port, 1)) - 1
}

func portAt(point int) (model.Protocol, uint16) {
	if point == otherProtocols {
		return model.ICMP, 0
	}
	return portProtocols[point/lastPort], uint16(point%lastPort + 1)
}

// span is a half-open range of points.
type span struct{ start, end int }

// Ports is a set of protocols and ports. Its spans are in order and do not touch.
type Ports []span

var allPorts = Ports{{0, pointCount}}

func portRange(protocol model.Protocol, first, last uint16) Ports {
	return Ports{{pointOf(protocol, first), pointOf(protocol, last) + 1}}
}

// numberedPorts returns what a rule covers on any destination, which leaves out named ports.
func numberedPorts(rule *model.Rule) Ports {
	if rule.AnyPort {
		return allPorts
	}
	var all Ports
	for _, p := range rule.Ports {
		if p.Name == "" {
			all = all.union(portRange(p.Protocol, p.First, p.Last))
		}
	}
	return all
}

// Contains reports whether p holds a port, or a protocol that has none.
func (p Ports) Contains(protocol model.Protocol, port uint16) bool {
	return p.has(pointOf(protocol, port))
}

func (p Ports) has(point int) bool {
	return slices.ContainsFunc(p, func(s span) bool { return s.start <= point && point < s.end })
}

func (p Ports) union(q Ports) Ports {
	spans := slices.Concat(p, q)
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	var merged Ports
	for _, s := range spans {
		if last := len(merged) - 1; last >= 0 && s.start <= merged[last].end {
			merged[last].end = max(merged[last].end, s.end)
		} else {
			merged = append(merged, s)
		}
	}
	return merged
}

func (p Ports) complement() Ports {
	var gaps Ports
	start := 0
	for _, s := range slices.Concat(p, Ports{{pointCount, pointCount}}) {
		if start < s.start {
			gaps = append(gaps, span{start, s.start})
		}
		start = s.end
	}
	return gaps
}

func (p Ports) minus(q Ports) Ports { return p.intersect(q.complement()) }

func (p Ports) intersect(q Ports) Ports {
	var shared Ports
	for len(p) > 0 && len(q) > 0 {
		if s := (span{max(p[0].start, q[0].start), min(p[0].end, q[0].end)}); s.start < s.end {
			shared = append(shared, s)
		}
		if p[0].end < q[0].end {
			p = p[1:]
		} else {
			q = q[1:]
		}
	}
	return shared
}

// words lists p as 80/TCP, 80-90/TCP, any/UDP and "other", or as just "all".
func (p Ports) words() []string {
	if slices.Equal(p, allPorts) {
		return []string{"all"}
	}
	words := []string{}
	for _, s := range p {
		for start := s.start; start < min(s.end, otherProtocols); {
			end := min(s.end, (start/lastPort+1)*lastPort)
			protocol, first := portAt(start)
			_, last := portAt(end - 1)
			if end-start == lastPort {
				first = 0
			}
			words = append(words, policy.PortText(model.Port{Protocol: protocol, First: first, Last: last}))
			start = end
		}
		if s.end == pointCount {
			words = append(words, "other")
		}
	}
	return words
}

// String lists p, or what it lacks if that is shorter.
func (p Ports) String() string {
	words, lacking := p.words(), p.complement().words()
	switch {
	case len(p) == 0:
		return "none"
	case len(lacking) > 0 && len(lacking) < len(words) && p.Contains(model.ICMP, 0):
		return "all but " + strings.Join(lacking, ", ")
	default:
		return strings.Join(words, ", ")
	}
}

// MarshalJSON writes p as a list of words.
func (p Ports) MarshalJSON() ([]byte, error) { return json.Marshal(p.words()) }
