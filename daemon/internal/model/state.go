package model

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/cow"
)

// State is the cluster as one node knows it. One goroutine may change it. Any
// number may read and clone a clone that nobody changes.
type State struct {
	// AuditAll puts every policy in audit mode. Set it before the first change.
	AuditAll bool
	// Here is this node's name, if it is to expect pods. Set it before the first change.
	Here string
	// AllServices says that no Service is missing, so that any other address is no Service's.
	AllServices bool
	// Sight is set if the user who has read the cluster may see only a part of it.
	Sight *Sight

	generation *generation
	members    cow.Map[string, *Members] // by namespace
	policies   cow.Map[ObjectID, *Policy]
	ordered    cow.Map[string, *policyList] // by namespace; "" holds the cluster's
	localPods  cow.Map[Key, *Pod]           // bound to Here
	unbound    cow.Map[Key, *Pod]           // bound to no node, as in a manifest
	namespaces cow.Map[string, *Namespace]
	nodes      cow.Map[string, *Node]
	sandboxes  cow.Map[string, *Sandbox]
	hostPorts  cow.Map[string, []*Pod] // by node
	// Nearly every address is listed by one pod's status alone. The others are in claimants.
	sole      cow.Map[Packed, *Pod]
	claimants cow.Map[netip.Addr, []claimant]
	resolved  cow.Map[Resolution, *Names]
	services  cow.Map[Key, *Service]
	origins   cow.Map[ObjectID, *Origin]
	// localAddrs is nil until SetLocalAddrs.
	localAddrs []netip.Addr
	// tooManyPods is set while so many are bound to this node that none is expected.
	tooManyPods bool
	changes     Changes
}

// A generation marks the parts of a State that no clone shares, and that it may so change in place.
type generation struct{ _ byte } // values of size zero may have one address

func (s *State) current() *generation {
	if s.generation == nil {
		s.generation = &generation{}
	}
	return s.generation
}

// policyList is in the order of evaluation.
type policyList struct {
	generation *generation
	policies   []*Policy
}

func (s *State) policiesIn(namespace string) []*Policy {
	if list := s.ordered.Get(namespace); list != nil {
		return list.policies
	}
	return nil
}

// Changes says what to look at again.
type Changes struct {
	// Addrs have another owner, or the owner's labels or ports have changed.
	Addrs map[netip.Addr]bool
	// Policies holds each changed policy as it was before, nil if it is new. A change to a Service that it names counts.
	Policies map[ObjectID]*Policy
	// Namespaces have other labels.
	Namespaces map[string]bool
	// HostPorts has the nodes on which a pod with hostPorts has changed.
	HostPorts map[string]bool
	// Sandboxes is set if one has come or gone, or its pod has changed, or an expected pod has.
	Sandboxes bool
}

// NewState returns an empty cluster.
func NewState() *State { return &State{changes: newChanges()} }

// Clone returns a copy in constant time. The two share what neither has changed since.
func (s *State) Clone() *State {
	if s.generation != nil {
		s.generation = nil
	}
	return &State{
		AuditAll: s.AuditAll, Here: s.Here, localAddrs: s.localAddrs, tooManyPods: s.tooManyPods, changes: newChanges(),
		members: s.members.Clone(), policies: s.policies.Clone(), ordered: s.ordered.Clone(), localPods: s.localPods.Clone(),
		unbound: s.unbound.Clone(), namespaces: s.namespaces.Clone(), nodes: s.nodes.Clone(), sandboxes: s.sandboxes.Clone(),
		sole: s.sole.Clone(), claimants: s.claimants.Clone(), resolved: s.resolved.Clone(), hostPorts: s.hostPorts.Clone(),
		AllServices: s.AllServices, Sight: s.Sight, services: s.services.Clone(), origins: s.origins.Clone(),
	}
}

func newChanges() Changes {
	return Changes{Addrs: map[netip.Addr]bool{}, Policies: map[ObjectID]*Policy{}, Namespaces: map[string]bool{}, HostPorts: map[string]bool{}}
}

// TakeChanges returns what has changed since it was last called.
func (s *State) TakeChanges() Changes {
	taken := s.changes
	s.changes = newChanges()
	return taken
}

// Apply makes the changes in u.
func (s *State) Apply(u Update) {
	s.noteBackends(u)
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
	for key, service := range u.Services {
		set(&s.services, key, service)
	}
	for id, origin := range u.Origins {
		set(&s.origins, id, origin)
	}
}

func (s *State) setPolicy(key ObjectID, policy *Policy) {
	old := s.policies.Get(key)
	if _, seen := s.changes.Policies[key]; !seen {
		s.changes.Policies[key] = old
	}
	set(&s.policies, key, policy)
	list := s.ordered.Get(key.Namespace)
	if list == nil || list.generation != s.current() {
		list = &policyList{s.current(), slices.Clone(s.policiesIn(key.Namespace))}
		s.ordered.Set(key.Namespace, list)
	}
	if old != nil {
		i, _ := slices.BinarySearchFunc(list.policies, old, precedence)
		list.policies = slices.Delete(list.policies, i, i+1)
	}
	if policy != nil {
		i, _ := slices.BinarySearchFunc(list.policies, policy, precedence)
		list.policies = slices.Insert(list.policies, i, policy)
	}
	if len(list.policies) == 0 {
		s.ordered.Delete(key.Namespace)
	}
}

func precedence(a, b *Policy) int {
	return cmp.Or(cmp.Compare(a.Tier, b.Tier), cmp.Compare(a.Priority, b.Priority), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Kind, b.Kind))
}

func (s *State) setNamespace(name string, ns *Namespace) {
	before := s.Namespace(name)
	set(&s.namespaces, name, ns)
	if before.Labels == s.Namespace(name).Labels {
		return
	}
	s.changes.Namespaces[name] = true
	for _, addr := range s.Members(name).Claims() {
		s.changes.Addrs[addr] = true
	}
}

func set[K comparable, V any](m *cow.Map[K, *V], key K, v *V) {
	if v == nil {
		m.Delete(key)
	} else {
		m.Set(key, v)
	}
}

// Pod returns the pod that the source has under key, or nil.
func (s *State) Pod(key Key) *Pod { return s.Members(key.Namespace).pods.Get(key.Name) }

// Pods yields the source's pods in no order.
func (s *State) Pods() iter.Seq[*Pod] {
	return func(yield func(*Pod) bool) {
		for members := range s.members.Values() {
			for pod := range members.pods.Values() {
				if !yield(pod) {
					return
				}
			}
		}
	}
}

// LocalPods yields the source's pods that are bound to this node, less those on the host's network.
func (s *State) LocalPods() iter.Seq[*Pod] { return s.localPods.Values() }

// UnboundPods yields the source's pods that name no node, and so may run on this one.
func (s *State) UnboundPods() iter.Seq[*Pod] { return s.unbound.Values() }

func (s *State) isLocal(pod *Pod) bool {
	return pod != nil && pod.Node == s.Here && s.Here != "" && !pod.HostNetwork
}

// maxExpected is far more pods than a node can run. Anyone can bind more to it than that.
const maxExpected = 1024

// Expected yields the pods whose ADD should come soon.
func (s *State) Expected() iter.Seq[*Pod] {
	return func(yield func(*Pod) bool) {
		if s.tooManyPods {
			return
		}
		for pod := range s.LocalPods() {
			if pod.Pending && !yield(pod) {
				return
			}
		}
	}
}

func (s *State) expects(pod *Pod) bool { return s.isLocal(pod) && pod.Pending && !s.tooManyPods }

// countLocalPods has two thresholds, so that one pod cannot have all the others compiled again and again.
func (s *State) countLocalPods() {
	n := s.localPods.Len()
	tooMany := n > maxExpected || s.tooManyPods && n > maxExpected/2
	if tooMany != s.tooManyPods {
		s.tooManyPods, s.changes.Sandboxes = tooMany, true
	}
}

// Node returns the named node, or nil.
func (s *State) Node(name string) *Node { return s.nodes.Get(name) }

// Nodes yields the nodes in no order.
func (s *State) Nodes() iter.Seq[*Node] { return s.nodes.Values() }

// HasNamespace reports whether the source has described the namespace.
func (s *State) HasNamespace(name string) bool { return s.namespaces.Get(name) != nil }

// Namespace returns the named namespace. One that the source has not
// described has only the label that every namespace has.
func (s *State) Namespace(name string) *Namespace {
	if ns := s.namespaces.Get(name); ns != nil {
		return ns
	}
	return &Namespace{Name: name, Labels: LabelsOf(labels.Set{corev1.LabelMetadataName: name})}
}

// Namespaces yields the described namespaces in no order.
func (s *State) Namespaces() iter.Seq[*Namespace] { return s.namespaces.Values() }

// Policy returns a policy, or nil.
func (s *State) Policy(id ObjectID) *Policy { return s.policies.Get(id) }

// Policies yields all policies in no order.
func (s *State) Policies() iter.Seq[*Policy] { return s.policies.Values() }

// PoliciesFor returns the policies whose subject is pod, in the order of
// evaluation: by tier, then priority, name and kind.
func (s *State) PoliciesFor(pod *Pod) []*Policy {
	if pod.HostNetwork {
		return nil
	}
	ns := s.Namespace(pod.Namespace)
	var found []*Policy
	all := s.policiesIn("")
	lower, _ := slices.BinarySearchFunc(all, TierBaseline, func(p *Policy, tier Tier) int { return cmp.Compare(p.Tier, tier) })
	for _, tier := range [][]*Policy{all[:lower], s.policiesIn(pod.Namespace), all[lower:]} {
		for _, p := range tier {
			if p.Subject.Matches(ns, pod) {
				found = append(found, p)
			}
		}
	}
	return found
}

// Audited reports whether p is in audit mode, and so not enforced. A namespace's label
// never covers a cluster policy, which its tenants must not be able to lift.
func (s *State) Audited(p *Policy) bool {
	ns := s.namespaces.Get(p.Namespace)
	return s.AuditAll || p.Audit || ns != nil && IsAudit(&ns.Labels)
}
