package explain

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

// ErrNotFound is wrapped by the errors for a pod, node or Service that does not exist.
var ErrNotFound = errors.New("not found")

// Request is a request whose names have been looked up.
type Request struct {
	// Senders has the parties that From stands for, less those that policy cannot tell apart.
	Senders []model.Party
	// Kernel, if set, looks one side of a path up in the kernel. It returns nil if it cannot.
	Kernel func(q policy.Query, dir model.Direction, side *adminv1.Side) *adminv1.KernelAnswer

	state *model.State
	from  string
	ipv6  bool
	to    destination
	// port is the one that the sender dials. Each receiver resolves its name.
	port model.Port
	// domains are the names that the sender is assumed to have resolved.
	domains []string
	// frontends is nil until it is needed.
	frontends *frontends
	paths     []path
	// obstacle is why the connection fails whatever the paths' policies say.
	obstacle string
	// maybeService is set if the destination may be a Service that the state lacks.
	maybeService bool
	// unreadService stands for a destination that the user may not read.
	unreadService *model.Service
	// assumptions are those of the notes that say what could not be known.
	notes, assumptions []string
}

// Parse looks up the ends and the port that req names, and finds the paths between them.
func Parse(s *model.State, req *adminv1.ExplainRequest) (*Request, error) {
	q := &Request{state: s, from: strings.TrimSpace(req.From)}
	q.standIn(q.from)
	q.standIn(strings.TrimSpace(req.To))
	senders, err := q.find(q.from)
	if err != nil {
		return nil, fmt.Errorf("from: %w", err)
	}
	if err := q.findDestination(strings.TrimSpace(req.To), senders); err != nil {
		return nil, fmt.Errorf("to: %w", err)
	}
	// IPv4 is the default, unless an end lacks it.
	receivers := q.to.addressed(s)
	q.ipv6 = req.Ipv6 || !hasFamily(senders, false) || !hasFamily(receivers, false)
	if !hasFamily(senders, q.ipv6) || !hasFamily(receivers, q.ipv6) {
		if req.Ipv6 {
			return nil, fmt.Errorf("%s and %s do not both have an IPv6 address", req.From, req.To)
		}
		return nil, fmt.Errorf("%s and %s have no IP family in common", req.From, req.To)
	}
	if err := q.parseDomains(req.Domains); err != nil {
		return nil, fmt.Errorf("domain: %w", err)
	}
	if err := q.parsePort(strings.TrimSpace(req.Port)); err != nil {
		return nil, fmt.Errorf("port: %w", err)
	}
	if svc := q.unreadService; svc != nil {
		svc.Ports = []model.ServicePort{{Name: q.port.Name, Protocol: cmp.Or(q.port.Protocol, model.TCP), Port: max(q.port.First, 1), TargetPort: max(q.port.First, 1)}}
	}
	if err := q.findPaths(q.inFamily(senders)); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *Request) notef(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(q.notes, note) {
		q.notes = append(q.notes, note)
	}
}

func (q *Request) assumef(format string, args ...any) {
	before := len(q.notes)
	q.notef(format, args...)
	q.assumptions = append(q.assumptions, q.notes[before:]...)
}

// Assumptions returns the notes of the answer that say what could not be known.
func (q *Request) Assumptions() []string { return q.assumptions }

// fits counts an address that is not known as being of either family.
func fits(addr netip.Addr, ipv6 bool) bool { return !addr.IsValid() || addr.Is6() == ipv6 }

func hasFamily(parties []model.Party, ipv6 bool) bool {
	return len(parties) == 0 || slices.ContainsFunc(parties, func(p model.Party) bool { return fits(p.Addr, ipv6) })
}

// inFamily keeps the first address that each pod or node has in the request's family.
func (q *Request) inFamily(parties []model.Party) []model.Party {
	parties = slices.DeleteFunc(slices.Clone(parties), func(p model.Party) bool { return !fits(p.Addr, q.ipv6) })
	return slices.CompactFunc(parties, func(a, b model.Party) bool { return a.Pod.Same(b.Pod) || a.Node != nil && a.Node == b.Node })
}

// firstOfFamily returns the zero address if there is none.
func (q *Request) firstOfFamily(addrs []netip.Addr) netip.Addr {
	if i := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Is6() == q.ipv6 }); i >= 0 {
		return addrs[i]
	}
	return netip.Addr{}
}

// parsePort reads 80, 80/udp, a port that the destination names, icmp or proto:47.
func (q *Request) parsePort(text string) (err error) {
	if number, ok := strings.CutPrefix(text, "proto:"); ok || strings.EqualFold(text, "icmp") || strings.EqualFold(text, "icmpv6") {
		q.port.Protocol, err = model.ParseProtocol(number)
		if err == nil && policy.HasPorts(q.port.Protocol) {
			return fmt.Errorf("%s needs a port, as in 80/tcp", q.port.Protocol)
		}
		if q.port.Protocol == model.ICMP && q.ipv6 {
			q.port.Protocol = model.ICMPv6
		}
		return err
	}
	q.port, err = policy.ParsePort(text)
	if q.port.Name == "" {
		q.port.Protocol = cmp.Or(q.port.Protocol, model.TCP)
	}
	return err
}

// asksFor reports whether the request's port is the one with this name and number.
func (q *Request) asksFor(name string, protocol model.Protocol, number uint16) bool {
	if q.port.Name == "" {
		return q.port.Protocol == protocol && q.port.First == number && number != 0
	}
	return q.port.Name == name && cmp.Or(q.port.Protocol, protocol) == protocol
}

// portOn returns the request's port on a receiver.
func (q *Request) portOn(to model.Party) (model.NamedPort, error) {
	if q.port.Name == "" {
		return model.NamedPort{Protocol: q.port.Protocol, Port: q.port.First}, nil
	}
	if to.Pod != nil {
		for _, named := range to.Pod.Ports {
			if q.asksFor(named.Name, named.Protocol, named.Port) {
				return named, nil
			}
		}
	}
	return model.NamedPort{}, fmt.Errorf("port: %q is not a port from 1 to 65535 (80, 53/udp), a port that the destination names, icmp or proto:NUMBER", q.port.Name)
}

// domainName is lax, since a resolver answers for more names than a rule can hold.
var domainName = regexp.MustCompile(`^(\*\.)?[\w-]+(\.[\w-]+)*\.?$`)

func (q *Request) parseDomains(names []string) error {
	for _, name := range names {
		name = strings.TrimSpace(name)
		if !domainName.MatchString(name) {
			return fmt.Errorf("%q is not a name such as api.example.com", name)
		}
		q.domains = append(q.domains, name)
	}
	return nil
}
