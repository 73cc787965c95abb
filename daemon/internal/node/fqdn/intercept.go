package fqdn

import (
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

const (
	dnsPort = 53
	// interceptionLifetime is how long after its last answer a cache counts as running.
	interceptionLifetime = 10 * time.Minute
)

// interceptions records a cache such as kindnet's, which takes pods' queries before they are routed
// and answers under the address that they dialled. The verdict program never sees those queries.
type interceptions struct {
	mu         sync.Mutex
	ipv4, ipv6 interception
}

type interception struct {
	dialled netip.Addr
	seen    time.Time
}

func (i *interceptions) inFamilyOf(addr netip.Addr) *interception {
	if addr.Is4() {
		return &i.ipv4
	}
	return &i.ipv6
}

// note takes the source of an answer that the node has made, and that had no flow.
// It reports whether the node was answering for a Service or an outside resolver.
func (i *interceptions) note(s *model.State, source netip.Addr) bool {
	owner := s.Owner(source)
	if owner.Node != nil || owner.Pod != nil || source.Is6() && source.IsLinkLocalUnicast() {
		return false
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	*i.inFamilyOf(source) = interception{source, time.Now()}
	return true
}

// dialledFrom returns the address at which a cache intercepts the queries from a pod's address.
func (i *interceptions) dialledFrom(addr netip.Addr) (_ netip.Addr, running bool) {
	i.mu.Lock()
	defer i.mu.Unlock()
	last := i.inFamilyOf(addr)
	return last.dialled, time.Since(last.seen) < interceptionLifetime
}

// Bypass says how a sandbox can look names up although its policy forbids that, or is empty.
func (s *Snooper) Bypass(state *model.State, sandbox *reconcile.Sandbox) string {
	for _, addr := range sandbox.Addrs() {
		dialled, running := s.interceptions.dialledFrom(addr)
		if running && !mayLookUp(state, model.Party{Addr: addr, Pod: sandbox.Pod}, dialled) {
			return fmt.Sprintf("a DNS cache on the node takes queries to %s before Latch evaluates them, "+
				"so the pod can look names up against its egress policy; turn that cache off", dialled)
		}
	}
	return ""
}

// mayLookUp reports whether a pod's egress policy lets it query an address, or a DNS pod that may be behind it.
func mayLookUp(s *model.State, from model.Party, dialled netip.Addr) bool {
	enforced, _ := policy.Applying(s, from)
	allowed := func(to model.Party) bool {
		return policy.Decide(s, policy.Query{From: from, To: to, Protocol: model.UDP, Port: dnsPort}, model.Egress, enforced).Allowed
	}
	for pod, addr := range s.Members("kube-system").Claims() {
		if isClusterDNS(pod) && addr.Is4() == dialled.Is4() && allowed(model.Party{Addr: addr, Pod: pod}) {
			return true
		}
	}
	return allowed(model.Party{Addr: dialled})
}
