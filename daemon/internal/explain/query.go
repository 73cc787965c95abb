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

// ErrNotFound is wrapped by the errors for a pod or node that does not exist.
var ErrNotFound = errors.New("not found")

// Request is a request whose names have been looked up.
type Request struct {
	policy.Query
	// Notes say what was assumed.
	Notes []string
}

// end is a party with all its addresses, before one is chosen.
type end struct {
	model.Party
	addrs []netip.Addr
}

// Parse looks up the ends and the port that req names.
func Parse(s *model.State, req *adminv1.ExplainRequest) (*Request, error) {
	q := &Request{}
	from, err := q.find(s, strings.TrimSpace(req.From))
	if err != nil {
		return nil, fmt.Errorf("from: %w", err)
	}
	to, err := q.find(s, strings.TrimSpace(req.To))
	if err != nil {
		return nil, fmt.Errorf("to: %w", err)
	}
	// IPv4 is the default, unless an end lacks it.
	ipv6 := req.Ipv6 || !from.hasFamily(false) || !to.hasFamily(false)
	if !from.hasFamily(ipv6) || !to.hasFamily(ipv6) {
		if req.Ipv6 {
			return nil, fmt.Errorf("%s and %s do not both have an IPv6 address", req.From, req.To)
		}
		return nil, fmt.Errorf("%s and %s have no IP family in common", req.From, req.To)
	}
	q.From, q.To = from.in(ipv6), to.in(ipv6)
	if err := q.parseDomains(req.Domains); err != nil {
		return nil, fmt.Errorf("domain: %w", err)
	}
	resolved := policy.Resolved(s, q.From, q.To)
	q.Domains = append(q.Domains, resolved...)
	if len(resolved) > 0 {
		q.notef("%s has resolved %s to %s", q.From.Pod.Key, strings.Join(resolved, ", "), q.To.Addr)
	}
	if err := q.parsePort(strings.TrimSpace(req.Port)); err != nil {
		return nil, fmt.Errorf("port: %w", err)
	}
	if q.Protocol == model.ICMP && ipv6 {
		q.Protocol = model.ICMPv6
	}
	return q, nil
}

// hasFamily counts an end without addresses as having both families.
func (e end) hasFamily(ipv6 bool) bool { return len(e.addrs) == 0 || e.in(ipv6).Addr.IsValid() }

func (e end) in(ipv6 bool) model.Party {
	party := e.Party
	party.Addr = netip.Addr{}
	if i := slices.IndexFunc(e.addrs, func(a netip.Addr) bool { return a.Is6() == ipv6 }); i >= 0 {
		party.Addr = e.addrs[i]
	}
	return party
}

func (q *Request) notef(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(q.Notes, note) {
		q.Notes = append(q.Notes, note)
	}
}

func (q *Request) find(s *model.State, text string) (end, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		addr = addr.Unmap().WithZone("")
		return end{s.Owner(addr), []netip.Addr{addr}}, nil
	}
	if name, ok := strings.CutPrefix(text, "node:"); ok {
		node := s.Node(name)
		if node == nil {
			return end{}, fmt.Errorf("node %q %w", name, ErrNotFound)
		}
		return end{model.Party{Node: node}, node.Addrs}, nil
	}
	namespace, name, _ := strings.Cut(text, "/")
	if _, err := netip.ParsePrefix(text); err == nil || namespace == "" || name == "" {
		return end{}, fmt.Errorf("%q is not NAMESPACE/POD, node:NAME or one IP address", text)
	}
	pod := findPod(s, model.Key{Namespace: namespace, Name: name})
	if pod == nil {
		return end{}, fmt.Errorf("pod or workload %q %w", text, ErrNotFound)
	}
	if pod.Name != name {
		q.notef("pod %s stands for %s", pod.Key, pod.Workload)
	}
	e := end{policy.PartyOf(s, pod, netip.Addr{}), s.AddrsOf(pod)}
	if pod.HostNetwork {
		q.notef("%s is on the host's network, so it counts as its node and no pod selector matches it", pod.Key)
		for _, claim := range pod.Claims {
			e.addrs = append(e.addrs, claim.Addr)
		}
		e.addrs = append(e.addrs, e.Node.Addrs...)
	}
	return e, nil
}

// findPod returns the pod under key, even if only its sandbox is left, or else
// a pod of the workload that key names, as "web" or "Deployment/web".
func findPod(s *model.State, key model.Key) *model.Pod {
	if pod := s.Pod(key); pod != nil {
		return pod
	}
	for _, sandbox := range s.Sandboxes() {
		if sandbox.Pod.Key == key {
			return sandbox.Pod
		}
	}
	var found *model.Pod
	running := func(p *model.Pod) bool { return !p.Terminating && len(p.Claims) > 0 }
	for pod := range s.Pods() {
		_, workload, _ := strings.Cut(pod.Workload, "/")
		if pod.Namespace != key.Namespace || workload != key.Name && !strings.EqualFold(pod.Workload, key.Name) {
			continue
		}
		if found == nil || running(pod) && !running(found) || running(pod) == running(found) && pod.Name < found.Name {
			found = pod
		}
	}
	return found
}

// parsePort reads 80, 80/udp, a port that the destination names, icmp or proto:47.
func (q *Request) parsePort(text string) (err error) {
	if number, ok := strings.CutPrefix(text, "proto:"); ok || strings.EqualFold(text, "icmp") || strings.EqualFold(text, "icmpv6") {
		q.Protocol, err = model.ParseProtocol(number)
		if err == nil && policy.HasPorts(q.Protocol) {
			return fmt.Errorf("%s needs a port, as in 80/tcp", q.Protocol)
		}
		return err
	}
	port, err := policy.ParsePort(text)
	if err != nil {
		return err
	}
	if port.Name == "" {
		q.Protocol, q.Port = cmp.Or(port.Protocol, model.TCP), port.First
		return nil
	}
	if q.To.Pod != nil {
		for _, named := range q.To.Pod.Ports {
			if named.Name == port.Name && (port.Protocol == 0 || named.Protocol == port.Protocol) {
				q.Protocol, q.Port = named.Protocol, named.Port
				return nil
			}
		}
	}
	return fmt.Errorf("%q is not a port from 1 to 65535 (80, 53/udp), a port that the destination names, icmp or proto:NUMBER", text)
}

// domainName is lax, since a resolver answers for more names than a rule can hold.
var domainName = regexp.MustCompile(`^(\*\.)?[\w-]+(\.[\w-]+)*\.?$`)

func (q *Request) parseDomains(names []string) error {
	for _, name := range names {
		name = strings.TrimSpace(name)
		if !domainName.MatchString(name) {
			return fmt.Errorf("%q is not a name such as api.example.com", name)
		}
		q.Domains = append(q.Domains, name)
	}
	return nil
}
