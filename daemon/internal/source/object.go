package source

import (
	"reflect"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// The kinds that the model holds.
const (
	kindPod           = "Pod"
	kindNamespace     = "Namespace"
	kindNode          = "Node"
	kindNetworkPolicy = "NetworkPolicy"
	kindClusterPolicy = "ClusterNetworkPolicy"
)

// objectID tells an object from all others.
type objectID struct {
	kind string
	cluster.Key
}

func (id objectID) String() string { return id.kind + " " + id.Key.String() }

// model is an object of the model. One field is set, or none for a deletion.
type model struct {
	pod       *cluster.Pod
	namespace *cluster.Namespace
	node      *cluster.Node
	policy    *cluster.Policy
}

func (m model) equal(other model) bool { return m == other || reflect.DeepEqual(m, other) }

func newUpdate() cluster.Update {
	return cluster.Update{
		Pods:       map[cluster.Key]*cluster.Pod{},
		Namespaces: map[string]*cluster.Namespace{},
		Nodes:      map[string]*cluster.Node{},
		Policies:   map[cluster.Key]*cluster.Policy{},
	}
}

func isEmpty(u cluster.Update) bool {
	return len(u.Pods)+len(u.Namespaces)+len(u.Nodes)+len(u.Policies) == 0
}

func put(u cluster.Update, id objectID, m model) {
	switch id.kind {
	case kindPod:
		u.Pods[id.Key] = m.pod
	case kindNamespace:
		u.Namespaces[id.Name] = m.namespace
	case kindNode:
		u.Nodes[id.Name] = m.node
	case kindNetworkPolicy, kindClusterPolicy:
		u.Policies[id.Key] = m.policy
	}
}
