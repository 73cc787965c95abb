package model

import (
	"cmp"
	"iter"
	"maps"
	"reflect"
	"strconv"

	"github.com/latch-policy/latch/api/policy/v1alpha1"
)

// The kinds that the model holds.
const (
	KindPod            = "Pod"
	KindNamespace      = "Namespace"
	KindNode           = "Node"
	KindNetworkPolicy  = "NetworkPolicy"
	KindLatchPolicy    = "LatchNetworkPolicy"
	KindClusterPolicy  = "ClusterNetworkPolicy"
	KindAdminPolicy    = "AdminNetworkPolicy"
	KindBaselinePolicy = "BaselineAdminNetworkPolicy"
)

// PolicyKinds are all the kinds of policy. The first two are namespaced.
var PolicyKinds = []string{KindNetworkPolicy, KindLatchPolicy, KindClusterPolicy, KindAdminPolicy, KindBaselinePolicy}

// Namespaced reports whether a kind of policy has namespaces.
func Namespaced(policyKind string) bool {
	return policyKind == KindNetworkPolicy || policyKind == KindLatchPolicy
}

// The kinds that explanations need, and the policies that name a Service.
const (
	KindService       = "Service"
	KindEndpointSlice = "EndpointSlice"
)

// WatchedKinds are all that an Update can hold.
var WatchedKinds = append([]string{KindService, KindNamespace, KindNode, KindPod}, PolicyKinds...)

// The API groups of Kubernetes' own kinds of policy.
const (
	NetworkingGroup    = "networking.k8s.io"
	ClusterPolicyGroup = "policy.networking.k8s.io"
)

// ClusterPolicyVersions have one schema. The first is preferred.
var ClusterPolicyVersions = []string{"v1beta1", "v1alpha2"}

// APIVersions lists the apiVersions under which each kind is read.
var APIVersions = map[string][]string{
	KindPod:            {"v1"},
	KindNamespace:      {"v1"},
	KindNode:           {"v1"},
	KindNetworkPolicy:  {NetworkingGroup + "/v1"},
	KindClusterPolicy:  {ClusterPolicyGroup + "/" + ClusterPolicyVersions[0], ClusterPolicyGroup + "/" + ClusterPolicyVersions[1]},
	KindLatchPolicy:    {v1alpha1.APIVersion},
	KindAdminPolicy:    {ClusterPolicyGroup + "/v1alpha1"},
	KindBaselinePolicy: {ClusterPolicyGroup + "/v1alpha1"},
}

// ObjectID tells an object from all others.
type ObjectID struct {
	Kind string
	Key
}

func (id ObjectID) String() string { return id.Kind + " " + id.Key.String() }

// Compare orders IDs by namespace, name and kind.
func (id ObjectID) Compare(other ObjectID) int {
	return cmp.Or(id.Key.Compare(other.Key), cmp.Compare(id.Kind, other.Kind))
}

// ObjectID returns the policy's kind and key.
func (p *Policy) ObjectID() ObjectID { return ObjectID{p.Kind, p.Key} }

// Object is an object of any kind. One field is set, or none for a deletion.
type Object struct {
	Pod       *Pod
	Namespace *Namespace
	Node      *Node
	Policy    *Policy
	// Service has its EndpointSlices.
	Service *Service
}

// Equal reports whether two objects have the same content.
func (o Object) Equal(other Object) bool { return o == other || reflect.DeepEqual(o, other) }

// Update is a set of changes that take effect together. A nil value deletes.
type Update struct {
	Pods       map[Key]*Pod
	Namespaces map[string]*Namespace
	Nodes      map[string]*Node
	Policies   map[ObjectID]*Policy
	Services   map[Key]*Service
	Origins    map[ObjectID]*Origin
	// Watched has, by kind, a resource version up to which this update and the earlier ones hold every change.
	// A daemon's has only Namespace and the kinds of policy.
	Watched map[string]uint64
	// Only the hub's updates have these. Stored is for each of Policies and Namespaces, which then
	// include those of which only the version has changed. Listed has the kinds that were listed again.
	Stored map[ObjectID]Stored
	Listed map[string]bool
}

// Stored is an object, or its deletion, as the API server has it.
type Stored struct {
	Version uint64
	// Document is a policy's metadata and spec, as JSON.
	Document []byte
}

// ResourceVersion returns Version as the API server writes it.
func (s Stored) ResourceVersion() string { return strconv.FormatUint(s.Version, 10) }

// NewUpdate returns an empty update that can be added to.
func NewUpdate() Update {
	return Update{
		Pods:       map[Key]*Pod{},
		Namespaces: map[string]*Namespace{},
		Nodes:      map[string]*Node{},
		Policies:   map[ObjectID]*Policy{},
		Services:   map[Key]*Service{},
		Origins:    map[ObjectID]*Origin{},
		Watched:    map[string]uint64{},
		Stored:     map[ObjectID]Stored{},
		Listed:     map[string]bool{},
	}
}

// Empty reports whether the update changes nothing.
func (u Update) Empty() bool {
	return len(u.Pods)+len(u.Namespaces)+len(u.Nodes)+len(u.Policies)+len(u.Services) == 0
}

// Put adds one object to the update, or its deletion.
func (u Update) Put(id ObjectID, o Object) {
	switch id.Kind {
	case KindPod:
		u.Pods[id.Key] = o.Pod
	case KindNamespace:
		u.Namespaces[id.Name] = o.Namespace
	case KindNode:
		u.Nodes[id.Name] = o.Node
	case KindService:
		u.Services[id.Key] = o.Service
	case KindNetworkPolicy, KindLatchPolicy, KindClusterPolicy, KindAdminPolicy, KindBaselinePolicy:
		u.Policies[id] = o.Policy
	}
}

// All yields each object that Put has added.
func (u Update) All() iter.Seq2[ObjectID, Object] {
	return func(yield func(ObjectID, Object) bool) {
		more := true
		for key, pod := range u.Pods {
			more = more && yield(ObjectID{KindPod, key}, Object{Pod: pod})
		}
		for name, ns := range u.Namespaces {
			more = more && yield(ObjectID{KindNamespace, Key{Name: name}}, Object{Namespace: ns})
		}
		for name, node := range u.Nodes {
			more = more && yield(ObjectID{KindNode, Key{Name: name}}, Object{Node: node})
		}
		for key, service := range u.Services {
			more = more && yield(ObjectID{KindService, key}, Object{Service: service})
		}
		for id, policy := range u.Policies {
			more = more && yield(id, Object{Policy: policy})
		}
	}
}

// Merge adds the changes of a later update.
func (u Update) Merge(later Update) {
	maps.Copy(u.Pods, later.Pods)
	maps.Copy(u.Namespaces, later.Namespaces)
	maps.Copy(u.Nodes, later.Nodes)
	maps.Copy(u.Policies, later.Policies)
	maps.Copy(u.Services, later.Services)
	maps.Copy(u.Origins, later.Origins)
	maps.Copy(u.Stored, later.Stored)
	maps.Copy(u.Listed, later.Listed)
	maps.Copy(u.Watched, later.Watched)
}
