package model

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
	"time"
)

// Sandbox is a pod's network namespace on this node. What it says of the
// pod's addresses is first-hand, and it lasts even if the pod's object goes.
type Sandbox struct {
	// Pod is the latest version seen of the pod that the sandbox was made for.
	Pod   *Pod
	Addrs []netip.Addr
	Since time.Time
}

// Party is one end of a connection: a pod, a node, or with neither, an external address.
type Party struct {
	Addr netip.Addr
	// Pod is never on the host's network: such a pod counts as its node.
	Pod  *Pod
	Node *Node
	// Evidence is that for Node.
	Evidence Evidence
}

// Packed is an address as the key of a large map. It is two thirds the size, and
// has no pointer for the collector to follow. The model has no zones or mapped IPv4.
type Packed [16]byte

// Pack returns an address's packed form.
func Pack(addr netip.Addr) Packed { return addr.As16() }

// Addr undoes Pack.
func (p Packed) Addr() netip.Addr { return netip.AddrFrom16(p).Unmap() }

// claimant is one of possibly several objects that list an address.
type claimant struct {
	pod     *Pod
	node    *Node
	sandbox *Sandbox
	since   time.Time
	// nodeRank is set with node.
	nodeRank rank
}

// rank orders the claims to an address. The first is believed.
type rank uint8

const (
	rankSandbox rank = iota
	rankPrimary
	rankPod
	// AWS lists the addresses that a node holds for pods, even after they have gone to another node.
	rankSecondary
	rankTerminating
	rankLent // in a node's status, and in that of one of its own pods
	rankTunnel
	rankGateway
	rankLocal
	rankReported
)

// Same reports whether p and q are versions of one pod, not just two pods of one name.
func (p *Pod) Same(q *Pod) bool {
	return p != nil && q != nil && p.Key == q.Key && p.UID == q.UID
}

// Lists reports whether the kubelet reports addr as the pod's.
func (p *Pod) Lists(addr netip.Addr) bool {
	return slices.ContainsFunc(p.Claims, func(c Claim) bool { return c.Addr == addr && !c.Unconfirmed })
}

// Owner returns who has addr now.
func (s *State) Owner(addr netip.Addr) Party {
	if pod := s.sole.Get(Pack(addr)); pod != nil {
		return Party{Addr: addr, Pod: pod}
	}
	claimants := s.claimants.Get(addr)
	if len(claimants) == 0 {
		return Party{Addr: addr}
	}
	best := slices.MinFunc(claimants, func(a, b claimant) int {
		return cmp.Or(cmp.Compare(a.rank(claimants), b.rank(claimants)), b.since.Compare(a.since), cmp.Compare(a.name(), b.name()))
	})
	party := Party{Addr: addr, Pod: best.pod, Node: best.node}
	switch {
	case best.nodeRank == rankReported && len(claimants) > 1:
		party.Evidence = Contested
	case best.nodeRank >= rankLocal:
		party.Evidence = Reported
	}
	return party
}

func (c claimant) rank(others []claimant) rank {
	switch {
	case c.sandbox != nil:
		return rankSandbox
	case c.pod != nil && c.pod.Terminating:
		return rankTerminating
	case c.pod != nil:
		return rankPod
	case c.nodeRank < rankLent && slices.ContainsFunc(others, func(r claimant) bool { return r.pod != nil && r.pod.Node == c.node.Name }):
		return rankLent
	}
	return c.nodeRank
}

func (c claimant) name() string {
	if c.node != nil {
		return c.node.Name
	}
	return c.pod.String() + "/" + c.pod.UID
}

// Addrs yields every address that has an owner, in no order.
func (s *State) Addrs() iter.Seq[netip.Addr] {
	return func(yield func(netip.Addr) bool) {
		for packed := range s.sole.Keys() {
			if !yield(packed.Addr()) {
				return
			}
		}
		for addr := range s.claimants.Keys() {
			if !yield(addr) {
				return
			}
		}
	}
}

// AddrsOf returns the addresses that pod owns now, IPv4 first.
func (s *State) AddrsOf(pod *Pod) []netip.Addr {
	var addrs []netip.Addr
	for _, claim := range pod.Claims {
		addrs = append(addrs, claim.Addr)
	}
	for _, sandbox := range s.sandboxesOf(pod) {
		addrs = append(addrs, sandbox.Addrs...)
	}
	addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return !pod.Same(s.Owner(addr).Pod) })
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

// Sandbox returns the sandbox with this id, or nil.
func (s *State) Sandbox(id string) *Sandbox { return s.sandboxes.Get(id) }

// Sandboxes yields this node's sandboxes by id, in no order.
func (s *State) Sandboxes() iter.Seq2[string, *Sandbox] { return s.sandboxes.All() }

// SetSandbox adds or replaces a sandbox, or with nil removes it.
func (s *State) SetSandbox(id string, sandbox *Sandbox) {
	old := s.sandboxes.Get(id)
	set(&s.sandboxes, id, sandbox)
	s.changes.Sandboxes = true
	if old != nil {
		s.editMembers(old.Pod.Namespace, nil, func(m *Members) { m.sandboxes.Delete(id) })
		for _, addr := range old.Addrs {
			s.withdraw(addr, func(c claimant) bool { return c.sandbox == old })
		}
		s.storePod(old.Pod.Key, s.Pod(old.Pod.Key))
	}
	if sandbox != nil {
		s.editMembers(sandbox.Pod.Namespace, sandbox.Pod, func(m *Members) { m.sandboxes.Set(id, sandbox) })
		for _, addr := range sandbox.Addrs {
			s.claim(addr, claimant{pod: sandbox.Pod, sandbox: sandbox, since: sandbox.Since})
		}
		s.storePod(sandbox.Pod.Key, s.Pod(sandbox.Pod.Key))
	}
}

// HasSandbox reports whether pod, which may be nil, runs on this node.
func (s *State) HasSandbox(pod *Pod) bool { return s.sandboxesOf(pod) != nil }

func (s *State) sandboxesOf(pod *Pod) map[string]*Sandbox {
	if pod == nil {
		return nil
	}
	var found map[string]*Sandbox
	for id, sandbox := range s.Members(pod.Namespace).sandboxes.All() {
		if sandbox.Pod.Same(pod) {
			if found == nil {
				found = map[string]*Sandbox{}
			}
			found[id] = sandbox
		}
	}
	return found
}

func (s *State) setPod(key Key, pod *Pod) {
	s.indexHostPorts(s.Pod(key), pod)
	s.changes.Sandboxes = s.changes.Sandboxes || s.expects(pod) || s.expects(s.Pod(key))
	s.storePod(key, pod)
	s.countLocalPods()
	for id, sandbox := range s.sandboxesOf(pod) {
		s.SetSandbox(id, &Sandbox{Pod: pod, Addrs: sandbox.Addrs, Since: sandbox.Since})
	}
}

// storePod stores pod under key, and renews what its status claims. The status
// counts only while the pod has no sandbox here, which would know better.
func (s *State) storePod(key Key, pod *Pod) {
	if old := s.Pod(key); old != nil {
		for _, claim := range old.Claims {
			s.withdraw(claim.Addr, func(c claimant) bool { return c.pod == old && c.sandbox == nil })
		}
		if s.isLocal(old) {
			s.localPods.Delete(key)
		} else if old.Node == "" {
			s.unbound.Delete(key)
		}
	}
	s.editMembers(key.Namespace, pod, func(m *Members) { set(&m.pods, key.Name, pod) })
	if pod == nil {
		return
	}
	if s.isLocal(pod) {
		s.localPods.Set(key, pod)
	} else if pod.Node == "" && s.Here != "" && !pod.HostNetwork {
		s.unbound.Set(key, pod)
	}
	if pod.HostNetwork || s.HasSandbox(pod) {
		return
	}
	for _, claim := range pod.Claims {
		s.claim(claim.Addr, claimant{pod: pod, since: claim.Since.Time()})
	}
}

// claim and withdraw never change a list of claimants in place, since clones share it.
func (s *State) claim(addr netip.Addr, c claimant) {
	s.changes.Addrs[addr] = true
	others := s.claimants.Get(addr)
	if pod := s.sole.Get(Pack(addr)); pod != nil {
		s.sole.Delete(Pack(addr))
		first := slices.IndexFunc(pod.Claims, func(c Claim) bool { return c.Addr == addr })
		others = []claimant{{pod: pod, since: pod.Claims[first].Since.Time()}}
	}
	if others == nil && c.sandbox == nil && c.node == nil {
		s.sole.Set(Pack(addr), c.pod)
	} else {
		s.claimants.Set(addr, append(slices.Clip(others), c))
	}
}

func (s *State) withdraw(addr netip.Addr, match func(claimant) bool) {
	s.changes.Addrs[addr] = true
	if pod := s.sole.Get(Pack(addr)); pod != nil {
		if match(claimant{pod: pod}) {
			s.sole.Delete(Pack(addr))
		}
	} else if others := slices.DeleteFunc(slices.Clone(s.claimants.Get(addr)), match); len(others) > 0 {
		s.claimants.Set(addr, others)
	} else {
		s.claimants.Delete(addr)
	}
}
