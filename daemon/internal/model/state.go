package model

import (
	"cmp"
	"iter"
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// State is the cluster as one node knows it. It is not safe for concurrent use.
type State struct {
	// AuditAll puts every policy in audit mode. Set it before the first change.
	AuditAll bool
	// Here is this node's name, if it is to expect pods. Set it as early.
	Here string

	residents  map[string]*Residents // by namespace
	policies   map[Key]*Policy
	ordered    map[string][]*Policy     // by namespace, in the order of evaluation; "" holds the cluster's
	podsOn     map[string]map[*Pod]bool // by node
	namespaces map[string]*Namespace
	nodes      map[string]*Node
	sandboxes  map[string]*Sandbox
	// Nearly every address is listed by one pod's status alone. The others are in claimants.
	sole      map[Packed]*Pod
	claimants map[netip.Addr][]claimant
	resolved  map[PodID]map[netip.Addr]*Names
	swamped   bool // by pods bound to this node, so that none is expected
	changes   Changes
}

// Changes says what to look at again.
type Changes struct {
	// Addrs have another owner, or the owner's labels or ports have changed.
	Addrs map[netip.Addr]bool
	// Policies holds each changed policy as it was before, nil if it is new.
	Policies map[Key]*Policy
	// Namespaces have other labels.
	Namespaces map[string]bool
	// Resolved have other names.
	Resolved map[Resolution]bool
	// Sandboxes is set if one has come or gone, or its pod has changed, or an expected pod has.
	Sandboxes bool
}

// NewState returns an empty cluster.
func NewState() *State {
	s := &State{
		residents:  map[string]*Residents{},
		policies:   map[Key]*Policy{},
		ordered:    map[string][]*Policy{},
		sole:       map[Packed]*Pod{},
		podsOn:     map[string]map[*Pod]bool{},
		namespaces: map[string]*Namespace{},
		nodes:      map[string]*Node{},
		sandboxes:  map[string]*Sandbox{},
		claimants:  map[netip.Addr][]claimant{},
		resolved:   map[PodID]map[netip.Addr]*Names{},
	}
	s.TakeChanges()
	return s
}

// Clone returns a copy that can be read or changed while s moves on.
func (s *State) Clone() *State {
	c := NewState()
	c.AuditAll, c.Here, c.swamped = s.AuditAll, s.Here, s.swamped
	c.namespaces, c.nodes, c.sandboxes = maps.Clone(s.namespaces), maps.Clone(s.nodes), maps.Clone(s.sandboxes)
	c.policies, c.sole = maps.Clone(s.policies), maps.Clone(s.sole)
	for ns, residents := range s.residents {
		c.residents[ns] = residents.clone()
	}
	for node, pods := range s.podsOn {
		c.podsOn[node] = maps.Clone(pods)
	}
	for ns, policies := range s.ordered {
		c.ordered[ns] = slices.Clone(policies)
	}
	for addr, claimants := range s.claimants {
		c.claimants[addr] = slices.Clone(claimants)
	}
	for pod, names := range s.resolved {
		c.resolved[pod] = maps.Clone(names)
	}
	return c
}

// TakeChanges returns what has changed since it was last called.
func (s *State) TakeChanges() Changes {
	taken := s.changes
	s.changes = Changes{
		Addrs:      map[netip.Addr]bool{},
		Policies:   map[Key]*Policy{},
		Namespaces: map[string]bool{},
		Resolved:   map[Resolution]bool{},
	}
	return taken
}

// Apply makes the changes in u.
func (s *State) Apply(u Update) {
	for name, ns := range u.Namespaces {
		s.setNamespace(name, ns)
	}
	for name, node := range u.Nodes {
		s.setNode(name, node)
	}
	for key, pod := range u.Pods {
		s.setPod(key, pod)
	}
	for key, policy := range u.Policies {
		s.setPolicy(key, policy)
	}
}

func (s *State) setPolicy(key Key, policy *Policy) {
	old, ordered := s.policies[key], s.ordered[key.Namespace]
	if _, seen := s.changes.Policies[key]; !seen {
		s.changes.Policies[key] = old
	}
	set(s.policies, key, policy)
	if old != nil {
		i, _ := slices.BinarySearchFunc(ordered, old, precedence)
		ordered = slices.Delete(ordered, i, i+1)
	}
	if policy != nil {
		i, _ := slices.BinarySearchFunc(ordered, policy, precedence)
		ordered = slices.Insert(ordered, i, policy)
	}
	if s.ordered[key.Namespace] = ordered; len(ordered) == 0 {
		delete(s.ordered, key.Namespace)
	}
}

func precedence(a, b *Policy) int {
	return cmp.Or(cmp.Compare(a.Tier, b.Tier), cmp.Compare(a.Priority, b.Priority), cmp.Compare(a.Name, b.Name))
}

func (s *State) setNamespace(name string, ns *Namespace) {
	before := s.Namespace(name)
	set(s.namespaces, name, ns)
	if maps.Equal(before.Labels, s.Namespace(name).Labels) {
		return
	}
	s.changes.Namespaces[name] = true
	for _, addr := range s.Residents(name).Claims() {
		s.changes.Addrs[addr] = true
	}
}

func set[K comparable, V any](m map[K]*V, key K, v *V) {
	if v == nil {
		delete(m, key)
	} else {
		m[key] = v
	}
}

// Pod returns the pod that the source has under key, or nil.
func (s *State) Pod(key Key) *Pod { return s.Residents(key.Namespace).pods[key.Name] }

// Pods yields the source's pods in no order.
func (s *State) Pods() iter.Seq[*Pod] {
	return func(yield func(*Pod) bool) {
		for _, residents := range s.residents {
			for _, pod := range residents.pods {
				if !yield(pod) {
					return
				}
			}
		}
	}
}

// PodsOn yields the source's pods that are bound to a node, or with "" to none.
func (s *State) PodsOn(node string) iter.Seq[*Pod] { return maps.Keys(s.podsOn[node]) }

// mostExpected is far more pods than a node can run. Anyone can bind more to it than that.
const mostExpected = 1024

// Expected yields the pods whose ADD should come soon.
func (s *State) Expected() iter.Seq[*Pod] {
	return func(yield func(*Pod) bool) {
		if s.swamped {
			return
		}
		for pod := range s.podsOn[s.Here] {
			if s.expects(pod) && !yield(pod) {
				return
			}
		}
	}
}

func (s *State) expects(pod *Pod) bool {
	return pod != nil && pod.Pending && pod.Node == s.Here && s.Here != "" && !s.swamped
}

// countPodsHere has two thresholds, so that one pod cannot have all the others compiled again and again.
func (s *State) countPodsHere() {
	n := len(s.podsOn[s.Here])
	if swamped := n > mostExpected || s.swamped && n > mostExpected/2; swamped != s.swamped {
		s.swamped, s.changes.Sandboxes = swamped, true
	}
}

// Node returns the named node, or nil.
func (s *State) Node(name string) *Node { return s.nodes[name] }

// Nodes yields the nodes in no order.
func (s *State) Nodes() iter.Seq[*Node] { return maps.Values(s.nodes) }

// HasNamespace reports whether the source has described the namespace.
func (s *State) HasNamespace(name string) bool { return s.namespaces[name] != nil }

// Namespace returns the named namespace. One that the source has not
// described has only the label that every namespace has.
func (s *State) Namespace(name string) *Namespace {
	if ns := s.namespaces[name]; ns != nil {
		return ns
	}
	return &Namespace{Name: name, Labels: labels.Set{corev1.LabelMetadataName: name}}
}

// Namespaces yields the described namespaces in no order.
func (s *State) Namespaces() iter.Seq[*Namespace] { return maps.Values(s.namespaces) }

// Policy returns the policy under key, or nil.
func (s *State) Policy(key Key) *Policy { return s.policies[key] }

// Policies yields all policies in no order.
func (s *State) Policies() iter.Seq[*Policy] { return maps.Values(s.policies) }

// PoliciesFor returns the policies whose subject is pod, in the order of
// evaluation: by tier, then priority, then name.
func (s *State) PoliciesFor(pod *Pod) []*Policy {
	if pod.HostNetwork {
		return nil
	}
	ns := s.Namespace(pod.Namespace)
	var found []*Policy
	all := s.ordered[""]
	lower, _ := slices.BinarySearchFunc(all, TierBaseline, func(p *Policy, tier Tier) int { return cmp.Compare(p.Tier, tier) })
	for _, tier := range [][]*Policy{all[:lower], s.ordered[pod.Namespace], all[lower:]} {
		for _, p := range tier {
			if p.Subject.Matches(ns, pod.Labels) {
				found = append(found, p)
			}
		}
	}
	return found
}

// Audited reports whether p is watched and not enforced. A namespace's label
// never covers a cluster policy, which its tenants must not be able to lift.
func (s *State) Audited(p *Policy) bool {
	return s.AuditAll || p.Audit || p.Namespace != "" && s.Namespace(p.Namespace).Labels[ModeLabel] == ModeAudit
}
