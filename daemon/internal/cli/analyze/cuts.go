package analyze

import (
	"fmt"
	"net/netip"
	"slices"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// Cut is an open connection that a change would forbid.
type Cut struct {
	Connection *adminv1.Connection
	Because    string
	// Maybe is set if that depends on which domain name led to the connection.
	Maybe bool
}

// sockets identifies a connection in the records of both its ends.
type sockets struct {
	protocol model.Protocol
	from, to netip.AddrPort
}

func socketsOf(protocol string, source, destination *adminv1.Party) (sockets, error) {
	number, err := model.ParseProtocol(protocol)
	if err != nil {
		return sockets{}, err
	}
	from, err := socketOf(source)
	if err != nil {
		return sockets{}, fmt.Errorf("source: %w", err)
	}
	to, err := socketOf(destination)
	if err != nil {
		return sockets{}, fmt.Errorf("destination: %w", err)
	}
	return sockets{number, from, to}, nil
}

func socketOf(p *adminv1.Party) (netip.AddrPort, error) {
	addr, err := netip.ParseAddr(p.GetAddress())
	if err != nil || p.GetPort() > lastPort {
		return netip.AddrPort{}, fmt.Errorf("address %q with port %d is not valid", p.GetAddress(), p.GetPort())
	}
	return netip.AddrPortFrom(addr.Unmap().WithZone(""), uint16(p.GetPort())), nil
}

// carriesData reports whether an entry of the flow table is still open.
func carriesData(c *adminv1.Connection) bool {
	return !c.Cut && c.State != "closed" && c.State != "reset"
}

// Cuts returns the open connections that pass before and not after, each once.
func Cuts(before, after *model.State, connections []*adminv1.Connection, opts Options) ([]Cut, error) {
	var cuts []Cut
	seen := map[sockets]bool{}
	for _, c := range connections {
		s, err := socketsOf(c.Protocol, c.Source, c.Destination)
		if err != nil {
			return nil, fmt.Errorf("a connection on node %s: %w", c.Node, err)
		}
		if !carriesData(c) || c.OwnNode || seen[s] || !opts.covers(c.Source.Namespace) && !opts.covers(c.Destination.Namespace) {
			continue
		}
		seen[s] = true
		cut := Cut{Connection: c}
		for _, domains := range candidateDomains(before, s) {
			q := s.query(after)
			q.Domains = domains
			result := policy.Evaluate(after, q)
			verdict := result.Enforced
			if opts.AfterAudit {
				verdict = result.Audited
			}
			cut.Maybe = cut.Maybe || verdict.Allowed()
			for _, dir := range directions {
				if !verdict[dir].Allowed && cut.Because == "" {
					cut.Because = portDecision{Decision: verdict[dir], dir: dir}.because()
				}
			}
		}
		if cut.Because != "" {
			cuts = append(cuts, cut)
		}
	}
	return cuts, nil
}

// query is for a connection that the destination's node did not open itself.
func (s sockets) query(state *model.State) policy.Query {
	return policy.Query{From: state.Owner(s.from.Addr()), To: state.Owner(s.to.Addr()), Protocol: s.protocol, Port: s.to.Port(), Forwarded: true}
}

// candidateDomains returns each list of domain names that may be allowing a
// connection. Only the sender's daemon knows the real one, so without it
// every name that would explain the connection is tried.
func candidateDomains(state *model.State, s sockets) [][]string {
	q := s.query(state)
	if q.From.Pod != nil {
		if names := state.Resolved(model.Resolution{Pod: q.From.Pod.ID(), Addr: q.To.Addr}); names != nil {
			q.Domains = slices.Concat(names.Fresh, names.Expired)
		}
	}
	if policy.Evaluate(state, q).Enforced.Allowed() {
		return [][]string{q.Domains}
	}
	var guesses [][]string
	enforced, _ := policy.Applying(state, q.From)
	for at := range rulesOf(enforced...) {
		for _, peer := range at.rule().Peers {
			q.Domains = []string{peer.Domain}
			if peer.Domain != "" && policy.Evaluate(state, q).Enforced.Allowed() {
				guesses = append(guesses, q.Domains)
			}
		}
	}
	return guesses
}
