// Package model holds the parts of pods, namespaces, nodes and
// policies that decide a verdict. Objects never change once they are built.
package model

import (
	"cmp"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/labels"
)

// Key names an object. Cluster-wide objects have no namespace.
type Key struct {
	Namespace, Name string
}

func (k Key) String() string {
	if k.Namespace == "" {
		return k.Name
	}
	return k.Namespace + "/" + k.Name
}

// Compare orders keys by namespace, then name.
func (k Key) Compare(other Key) int {
	return cmp.Or(cmp.Compare(k.Namespace, other.Namespace), cmp.Compare(k.Name, other.Name))
}

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that policies can name, and the two kinds of ICMP.
const (
	ICMP   Protocol = 1
	TCP    Protocol = 6
	UDP    Protocol = 17
	ICMPv6 Protocol = 58
	SCTP   Protocol = 132
)

// Pod is a pod on any node.
type Pod struct {
	Key
	// UID is the one that the kubelet gives the runtime, which for a static
	// pod is not its mirror's. A manifest may have none.
	UID string
	// MirrorUID is the API object's own UID, for a static pod only.
	MirrorUID string
	Labels    labels.Set
	Node      string
	// Workload names what runs the pod, such as "Deployment/web", if anything does.
	Workload    string
	HostNetwork bool
	Terminating bool
	// Template is set for a pod that latchctl has made from a workload's manifest.
	Template bool
	// Pending is set while the pod waits for its first sandbox.
	Pending bool
	// Running is set while the kubelet reports a sandbox, and Finished once the pod has ended for good.
	Running, Finished bool
	// Published is the state in Latch's condition on the pod, if it has one.
	Published PodState
	Ports     []NamedPort
	HostPorts []HostPort
	// Claims is empty for a pod that has finished, whose addresses are free again.
	Claims []Claim
	// Networks are those that it asks Multus for, beside or in place of the primary's.
	Networks []Network
}

// ForgetLocalState clears what only the pod's own node reads, so that a change to it costs other nodes nothing.
func (p *Pod) ForgetLocalState() {
	p.MirrorUID, p.Pending, p.Running, p.Published, p.Networks = "", false, false, 0, nil
}

// NamedPort is a container port that has a name.
type NamedPort struct {
	Name     string
	Protocol Protocol
	Port     uint16
}

// Claim is an address that a pod's status lists. It can outlast the sandbox,
// so Since tells which of two claims to believe.
type Claim struct {
	Addr  netip.Addr
	Since time.Time
	// Unconfirmed is set while only Latch's condition lists it, and not the kubelet.
	Unconfirmed bool
}

// Namespace is a namespace. Its labels always include its name.
type Namespace struct {
	Name   string
	UID    string
	Labels labels.Set
}
