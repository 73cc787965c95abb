package model

import (
	"cmp"
	"iter"
	"maps"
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

// Party is one end of a connection: a pod, a node, or with neither, a stranger.
type Party struct {
	Addr netip.Addr
	// Pod is never on the host's network: such a pod counts as its node.
	Pod  *Pod
	Node *Node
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
}

// Same reports whether p and q are versions of one pod, not just namesakes.
func (p *Pod) Same(q *Pod) bool {
	return p != nil && q != nil && p.Key == q.Key && p.UID == q.UID
}

// Lists reports whether the kubelet reports addr as the pod's.
func (p *Pod) Lists(addr netip.Addr) bool {
	return slices.ContainsFunc(p.Claims, func(c Claim) bool { return c.Addr == addr && !c.Unconfirmed })
}

// Owner returns who has addr now.
func (s *State) Owner(addr netip.Addr) Party {
	if pod := s.sole[Pack(addr)]; pod != nil {
		return Party{Addr: addr, Pod: pod}
	}
	claimants := s.claimants[addr]
	if len(claimants) == 0 {
		return Party{Addr: addr}
	}
	best := slices.MinFunc(claimants, func(a, b claimant) int {
		return cmp.Or(cmp.Compare(a.doubt(claimants), b.doubt(claimants)), b.since.Compare(a.since), cmp.Compare(a.name(), b.name()))
	})
	return Party{Addr: addr, Pod: best.pod, Node: best.node}
}

// doubt ranks claims from first-hand to likely stale.
func (c claimant) doubt(rivals []claimant) int {
	switch {
	case c.sandbox != nil:
		return 0
	case c.node != nil:
		// A cloud provider may list the addresses that a node has lent to its pods.
		if slices.ContainsFunc(rivals, func(r claimant) bool { return r.pod != nil && r.pod.Node == c.node.Name }) {
			return 4
		}
		return 1
	case !c.pod.Terminating:
		return 2
	default:
		return 3
	}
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
		for packed := range s.sole {
			if !yield(packed.Addr()) {
				return
			}
		}
		for addr := range s.claimants {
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
func (s *State) Sandbox(id string) *Sandbox { return s.sandboxes[id] }

// Sandboxes yields this node's sandboxes by id, in no order.
func (s *State) Sandboxes() iter.Seq2[string, *Sandbox] { return maps.All(s.sandboxes) }

// SetSandbox adds or replaces a sandbox, or with nil removes it.
func (s *State) SetSandbox(id string, sandbox *Sandbox) {
	old := s.sandboxes[id]
	set(s.sandboxes, id, sandbox)
	s.changes.Sandboxes = true
	if old != nil {
		s.house(old.Pod.Namespace, nil, func(r *Residents) { delete(r.sandboxes, id) })
		for _, addr := range old.Addrs {
			s.withdraw(addr, func(c claimant) bool { return c.sandbox == old })
		}
		s.restate(old.Pod.Key, s.Pod(old.Pod.Key))
	}
	if sandbox != nil {
		s.house(sandbox.Pod.Namespace, sandbox.Pod, func(r *Residents) { r.sandboxes[id] = sandbox })
		for _, addr := range sandbox.Addrs {
			s.claim(addr, claimant{pod: sandbox.Pod, sandbox: sandbox, since: sandbox.Since})
		}
		s.restate(sandbox.Pod.Key, s.Pod(sandbox.Pod.Key))
	}
}

// HasSandbox reports whether pod, which may be nil, runs on this node.
func (s *State) HasSandbox(pod *Pod) bool { return s.sandboxesOf(pod) != nil }

func (s *State) sandboxesOf(pod *Pod) map[string]*Sandbox {
	if pod == nil {
		return nil
	}
	var found map[string]*Sandbox
	for id, sandbox := range s.Residents(pod.Namespace).sandboxes {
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
	s.changes.Sandboxes = s.changes.Sandboxes || s.expects(pod) || s.expects(s.Pod(key))
	s.restate(key, pod)
	s.countPodsHere()
	for id, sandbox := range s.sandboxesOf(pod) {
		s.SetSandbox(id, &Sandbox{Pod: pod, Addrs: sandbox.Addrs, Since: sandbox.Since})
	}
}

// restate stores pod under key, and renews what its status claims. The status
// counts only while the pod has no sandbox here, which would know better.
func (s *State) restate(key Key, pod *Pod) {
	if old := s.Pod(key); old != nil {
		for _, claim := range old.Claims {
			s.withdraw(claim.Addr, func(c claimant) bool { return c.pod == old && c.sandbox == nil })
		}
		if delete(s.podsOn[old.Node], old); len(s.podsOn[old.Node]) == 0 {
			delete(s.podsOn, old.Node)
		}
	}
	s.house(key.Namespace, pod, func(r *Residents) { set(r.pods, key.Name, pod) })
	if pod == nil {
		return
	}
	if s.podsOn[pod.Node] == nil {
		s.podsOn[pod.Node] = map[*Pod]bool{}
	}
	s.podsOn[pod.Node][pod] = true
	if pod.HostNetwork || s.HasSandbox(pod) {
		return
	}
	for _, claim := range pod.Claims {
		s.claim(claim.Addr, claimant{pod: pod, since: claim.Since})
	}
}

func (s *State) setNode(name string, node *Node) {
	if old := s.nodes[name]; old != nil {
		for _, addr := range old.Addrs {
			s.withdraw(addr, func(c claimant) bool { return c.node == old })
		}
	}
	set(s.nodes, name, node)
	if node != nil {
		for _, addr := range node.Addrs {
			s.claim(addr, claimant{node: node})
		}
	}
}

func (s *State) claim(addr netip.Addr, c claimant) {
	s.changes.Addrs[addr] = true
	rivals := s.claimants[addr]
	if pod := s.sole[Pack(addr)]; pod != nil {
		delete(s.sole, Pack(addr))
		first := slices.IndexFunc(pod.Claims, func(c Claim) bool { return c.Addr == addr })
		rivals = []claimant{{pod: pod, since: pod.Claims[first].Since}}
	}
	if rivals == nil && c.sandbox == nil && c.node == nil {
		s.sole[Pack(addr)] = c.pod
	} else {
		s.claimants[addr] = append(rivals, c)
	}
}

func (s *State) withdraw(addr netip.Addr, match func(claimant) bool) {
	s.changes.Addrs[addr] = true
	if pod := s.sole[Pack(addr)]; pod != nil {
		if match(claimant{pod: pod}) {
			delete(s.sole, Pack(addr))
		}
	} else if rest := slices.DeleteFunc(s.claimants[addr], match); len(rest) > 0 {
		s.claimants[addr] = rest
	} else {
		delete(s.claimants, addr)
	}
}
