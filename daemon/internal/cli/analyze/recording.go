package analyze

import (
	"fmt"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
)

// Recording gathers the connections that flow records describe. The zero value is empty.
type Recording struct {
	connections map[sockets]recorded
	// parties interns them, since a long recording has many connections between few parties.
	parties map[party]*party
	// services are the addresses and ports that were seen to lead to a backend.
	services map[string]bool
}

// party is what a record says of one end, besides its socket.
type party struct{ kind, namespace, pod, workload string }

type recorded struct {
	from, to *party
	// These are each side's latest verdict. A connection needs both sides to allow it.
	deniedEgress, deniedIngress bool
}

// Add adds a record, which must be no older than those before it.
func (r *Recording) Add(f *adminv1.Flow) error {
	switch f.Reason {
	case adminv1.ReasonSpoofed, adminv1.ReasonMalformed, adminv1.ReasonOrphanFragment, adminv1.ReasonOwnNode:
		// No rule decides these.
		return nil
	}
	s, err := socketsOf(f.Protocol, f.Source, f.Destination)
	switch {
	case err != nil:
		return err
	case f.Verdict != adminv1.VerdictAllow && f.Verdict != adminv1.VerdictDeny && f.Verdict != adminv1.VerdictCut:
		return fmt.Errorf("unknown verdict %q", f.Verdict)
	case f.Direction != adminv1.DirectionEgress && f.Direction != adminv1.DirectionIngress:
		return fmt.Errorf("unknown direction %q", f.Direction)
	}
	for _, p := range []*adminv1.Party{f.Source, f.Destination} {
		if p.Kind != adminv1.KindPod && p.Kind != adminv1.KindNode && p.Kind != adminv1.KindExternal {
			return fmt.Errorf("unknown kind %q", p.Kind)
		}
	}
	if r.connections == nil {
		r.connections, r.parties, r.services = map[sockets]recorded{}, map[party]*party{}, map[string]bool{}
	}
	r.services[f.Service] = true
	from, to := r.party(f.Source), r.party(f.Destination)
	c, known := r.connections[s]
	if !known {
		c = recorded{from: from, to: to}
	}
	// Each node knows its own pod best: the other may not have heard of it yet.
	if denied := f.Verdict != adminv1.VerdictAllow; f.Direction == adminv1.DirectionEgress {
		c.from, c.deniedEgress = from, denied
	} else {
		c.to, c.deniedIngress = to, denied
	}
	r.connections[s] = c
	return nil
}

func (r *Recording) party(p *adminv1.Party) *party {
	key := party{p.Kind, p.Namespace, p.Pod, p.Workload}
	if r.parties[key] == nil {
		r.parties[key] = new(key)
	}
	return r.parties[key]
}

// AddConnection adds an entry of the flow table, which may be older than any record.
func (r *Recording) AddConnection(c *adminv1.Connection) error {
	// If a pod has not answered, only its own entry shows that it did not deny.
	unsure := c.Evictable && c.Direction == adminv1.DirectionEgress && c.Destination.GetKind() == adminv1.KindPod
	if c.Cut || unsure || c.OwnNode {
		return nil
	}
	return r.Add(&adminv1.Flow{
		Verdict: adminv1.VerdictAllow, Direction: c.Direction, Protocol: c.Protocol, Source: c.Source, Destination: c.Destination, Service: c.Service,
	})
}
