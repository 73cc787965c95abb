// Package model holds the parts of pods, namespaces, nodes and
// policies that decide a verdict. Objects never change once they are built.
package model

import (
	"cmp"
	"math"
	"net/netip"
	"time"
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

// Pod is a pod on any node. A daemon holds every one, so in a large cluster 8 bytes here cost each node a megabyte.
type Pod struct {
	Key
	// UID is the one that the kubelet gives the runtime, which for a static
	// pod is not its mirror's. A manifest may have none.
	UID    string
	Labels Labels
	Node   string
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
	// Claims is empty for a pod that has finished, whose addresses are free again.
	Claims []Claim
	extras *Extras
}

// Extras are what few pods have.
type Extras struct {
	// MirrorUID is the API object's own UID, for a static pod.
	MirrorUID string
	HostPorts []HostPort
	// Networks are those that it asks Multus for, beside or in place of the primary's.
	Networks []Network
}

// Extras returns what SetExtras has set.
func (p *Pod) Extras() Extras {
	if p.extras == nil {
		return Extras{}
	}
	return *p.extras
}

// SetExtras is for a pod that is being built.
func (p *Pod) SetExtras(e Extras) {
	p.extras = nil
	if e.MirrorUID != "" || e.HostPorts != nil || e.Networks != nil {
		p.extras = new(e)
	}
}

// ForgetLocalState clears what only the pod's own node reads, so that a change to it costs other nodes nothing.
func (p *Pod) ForgetLocalState() {
	p.Pending, p.Running, p.Published = false, false, 0
	p.SetExtras(Extras{HostPorts: p.Extras().HostPorts})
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
	Since Second
	// Unconfirmed is set while only Latch's condition lists it, and not the kubelet.
	Unconfirmed bool
}

// Second is a time as Kubernetes stores it, in a sixth of the space: whole seconds since 1970, or zero for none.
type Second uint32

// SecondOf rounds a time down.
func SecondOf(t time.Time) Second { return Second(min(max(t.Unix(), 0), math.MaxUint32)) }

// Time undoes SecondOf.
func (s Second) Time() time.Time {
	if s == 0 {
		return time.Time{}
	}
	return time.Unix(int64(s), 0)
}

// Namespace is a namespace. Its labels always include its name.
type Namespace struct {
	Name   string
	UID    string
	Labels Labels
}
