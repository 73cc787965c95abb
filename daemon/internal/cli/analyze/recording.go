package analyze

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// Recording gathers the connections that flow records describe. The zero value is empty.
type Recording struct {
	connections map[sockets]recorded
	// earlier are connections whose sockets other pods have used since.
	earlier map[sockets][]recorded
	// parties interns them, since a long recording has many connections between few parties.
	parties map[party]*party
	// services are the addresses and ports that were seen to lead to a backend.
	services map[netip.AddrPort]bool
	// dialled has the Service address that led to each backend that is no pod.
	dialled map[netip.AddrPort]netip.AddrPort

	// origins has what the sender of each connection dialled or resolved.
	origins map[sockets]origin
	// Reports hold further connections, from TrafficReports.
	Reports []Observed

	records evidence
	// minutes are those that have a record, counted from 1970.
	minutes map[int64]bool
}

type origin struct {
	service netip.Addr
	domain  string
}

// party is what a record says of one end, besides its socket.
type party struct {
	kind, namespace, pod, workload, node string
	// network is set if a report has folded several addresses into one.
	network netip.Prefix
}

// named reports whether p is a pod whose name the record has.
func (p *party) named() bool {
	return p != nil && p.kind == adminv1.KindPod && p.namespace != "" && cmp.Or(p.pod, p.workload) != ""
}

// evidence is how often something was seen, and between which Unix nanoseconds.
// The times are 0 if no record had one.
type evidence struct {
	count       int
	first, last int64
}

func (e *evidence) add(more evidence) {
	e.count += more.count
	if e.first == 0 || more.first != 0 && more.first < e.first {
		e.first = more.first
	}
	e.last = max(e.last, more.last)
}

func (e evidence) String() string {
	text := fmt.Sprintf("%d connections", e.count)
	switch e.count {
	case 0:
		return "always allowed, though none was recorded"
	case 1:
		text = "1 connection"
	}
	if e.last != 0 {
		text += fmt.Sprintf(", first seen %s, last seen %s", utcText(e.first), utcText(e.last))
	}
	return text
}

func utcText(nanos int64) string { return time.Unix(0, nanos).UTC().Format(time.RFC3339) }

// recorded is a connection as the records of each direction show it.
type recorded [2]struct {
	from, to *party
	seen     evidence
	// denied is the latest verdict.
	denied bool
}

// ends believes each node about its own pod, since the other may not have heard of it yet.
func (c *recorded) ends() (from, to *party) {
	from, to = c[model.Egress].from, c[model.Ingress].to
	if from == nil {
		from = c[model.Ingress].from
	}
	if to == nil {
		to = c[model.Egress].to
	}
	return from, to
}

func (c *recorded) denied() bool { return c[model.Egress].denied || c[model.Ingress].denied }

// seen counts a connection once, though each of its pods has a record.
func (c *recorded) seen() evidence {
	seen := c[model.Egress].seen
	seen.add(c[model.Ingress].seen)
	seen.count = max(c[model.Egress].seen.count, c[model.Ingress].seen.count, 1)
	return seen
}

func (r *Recording) all() iter.Seq2[sockets, recorded] {
	return func(yield func(sockets, recorded) bool) {
		for s, latest := range r.connections {
			for _, c := range append(slices.Clip(r.earlier[s]), latest) {
				if !yield(s, c) {
					return
				}
			}
		}
	}
}

// Add adds a record. Records that have times may come in any order.
func (r *Recording) Add(f *adminv1.Flow) error {
	var at int64
	if f.Time != nil {
		at = f.Time.AsTime().UnixNano()
		r.prepare()
		r.minutes[at/int64(time.Minute)] = true
	}
	r.records.add(evidence{1, at, at})
	switch f.Reason {
	case adminv1.ReasonSpoofed, adminv1.ReasonMalformed, adminv1.ReasonOrphanFragment, adminv1.ReasonOwnNode:
		// No rule decides these.
		return nil
	}
	s, dir, err := r.check(f)
	if err != nil {
		return err
	}
	c, from, to := r.connections[s], r.party(f.Source), r.party(f.Destination)
	side := &c[dir]
	replaced := func(before, now *party) bool { return before.named() && now.named() && before != now }
	if replaced(side.from, from) || replaced(side.to, to) {
		r.earlier[s], c = append(r.earlier[s], c), recorded{}
	}
	seen := evidence{0, at, at}
	// Files that overlap repeat records.
	if f.Verdict == adminv1.VerdictAllow && (at == 0 || at < side.seen.first || at > side.seen.last) {
		seen.count = 1
	}
	if at == 0 || at >= side.seen.last {
		side.from, side.to, side.denied = from, to, f.Verdict != adminv1.VerdictAllow
	}
	side.seen.add(seen)
	r.connections[s] = c
	return nil
}

// AddConnection adds an entry of the flow table, as it was at a time. Call it
// after Add, since a record has the better names and verdict.
func (r *Recording) AddConnection(entry *adminv1.Connection, at time.Time) error {
	// If a pod has not answered, only its own entry shows that it did not deny.
	unsure := entry.Evictable && entry.Direction == adminv1.DirectionEgress && entry.Destination.GetKind() == adminv1.KindPod
	if entry.Cut || unsure || entry.OwnNode {
		return nil
	}
	s, dir, err := r.check(&adminv1.Flow{
		Verdict: adminv1.VerdictAllow, Direction: entry.Direction, Protocol: entry.Protocol, Source: entry.Source, Destination: entry.Destination, Service: entry.Service,
		Domain: entry.Domain,
	})
	if err != nil {
		return err
	}
	c := r.connections[s]
	if c[dir].from == nil {
		c[dir].from, c[dir].to = r.party(entry.Source), r.party(entry.Destination)
	}
	c[dir].seen.add(evidence{0, at.Add(-entry.Age.AsDuration()).UnixNano(), at.Add(-entry.Idle.AsDuration()).UnixNano()})
	r.connections[s] = c
	return nil
}

func (r *Recording) prepare() {
	if r.connections == nil {
		r.connections, r.earlier, r.parties = map[sockets]recorded{}, map[sockets][]recorded{}, map[party]*party{}
		r.origins = map[sockets]origin{}
		r.services, r.dialled, r.minutes = map[netip.AddrPort]bool{}, map[netip.AddrPort]netip.AddrPort{}, map[int64]bool{}
	}
}

// check validates a record, and notes its Service.
func (r *Recording) check(f *adminv1.Flow) (s sockets, dir model.Direction, err error) {
	s, err = socketsOf(f.Protocol, f.Source, f.Destination)
	switch {
	case err != nil:
		return s, dir, err
	case f.Verdict != adminv1.VerdictAllow && f.Verdict != adminv1.VerdictDeny && f.Verdict != adminv1.VerdictCut:
		return s, dir, fmt.Errorf("unknown verdict %q", f.Verdict)
	case f.Direction == adminv1.DirectionEgress:
		dir = model.Egress
	case f.Direction == adminv1.DirectionIngress:
		dir = model.Ingress
	default:
		return s, dir, fmt.Errorf("unknown direction %q", f.Direction)
	}
	for _, p := range []*adminv1.Party{f.Source, f.Destination} {
		if p.Kind != adminv1.KindPod && p.Kind != adminv1.KindNode && p.Kind != adminv1.KindExternal {
			return s, dir, fmt.Errorf("unknown kind %q", p.Kind)
		}
	}
	r.prepare()
	service, err := netip.ParseAddrPort(f.Service)
	if err == nil || f.Domain != "" {
		r.origins[s] = origin{service.Addr(), f.Domain}
	}
	if err == nil {
		r.services[service] = true
		if f.Destination.Kind != adminv1.KindPod {
			r.dialled[s.to] = service
		}
	}
	return s, dir, nil
}

func (r *Recording) party(p *adminv1.Party) *party {
	key := party{kind: p.Kind, namespace: p.Namespace, pod: p.Pod, workload: p.Workload}
	if p.Kind == adminv1.KindNode {
		key.node = p.Node
	}
	if r.parties[key] == nil {
		r.parties[key] = new(key)
	}
	return r.parties[key]
}

// Span says which time the records cover. A file has no mark where its writer
// was down or a part is missing, so it names a gap of over a tenth of that time.
func (r *Recording) Span() string {
	if r.records.last == 0 {
		return "the records have no times, so the period that they cover is unknown"
	}
	length := time.Duration(r.records.last - r.records.first)
	text := fmt.Sprintf("the records cover %s to %s (%s)", utcText(r.records.first), utcText(r.records.last), length.Round(time.Second))
	var start, end int64
	minutes := slices.Sorted(maps.Keys(r.minutes))
	for i, minute := range minutes[1:] {
		if after := minutes[i] + 1; minute-after > end-start {
			start, end = after, minute
		}
	}
	if time.Duration(end-start)*time.Minute > length/10 {
		text += fmt.Sprintf(", with none from %s to %s", utcText(start*int64(time.Minute)), utcText(end*int64(time.Minute)))
	}
	return text
}
