package reconcile

import (
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Sandbox is a pod's network namespace on this node. One that the loop has been given never changes.
type Sandbox struct {
	// ID is the runtime's, or made up for an adopted sandbox.
	ID string
	// Pod is the latest version seen. It stays if the pod's object goes first.
	Pod         *model.Pod
	Since       time.Time
	Adopted     bool
	Attachments []Attachment
	// Interfaces is never empty. The first one's index keys the sandbox's flows.
	Interfaces []Interface
	// Publish has the addresses that other nodes are told, beside those that the pod's status lists.
	Publish []netip.Addr

	Phase Phase
	// Bypass says how some traffic can avoid Latch, and Unseeded why the phase is still Seeding.
	Bypass, Unseeded string
}

// Attachment is one CNI ADD.
type Attachment struct {
	Network     string `json:"network"`
	ContainerID string `json:"containerID"`
	Ifname      string `json:"ifname"`
}

// Interface is the node's end of a veth. A virtual one stands for addresses that no veth leads to.
type Interface struct {
	podnet.Veth
	Addrs []netip.Addr
	// Unhooked says why the programs could not be attached.
	Unhooked string
}

// Virtual reports whether the interface has no veth.
func (i Interface) Virtual() bool { return i.Index >= tables.FirstVirtualIndex }

// ByAddress reports whether the interface is enforced only where its addresses cross the node.
func (i Interface) ByAddress() bool { return i.Virtual() || i.Unhooked != "" }

// Phase is how far a sandbox has been set up.
type Phase uint8

// The phases. The zero value is not one.
const (
	// Attaching: ADD has yet to attach the programs.
	Attaching Phase = 1 + iota
	// Learning: a running pod's flows are tracked but none is denied, until its open connections have been read.
	Learning
	// Seeding: policy is enforced, but connections that no program saw open may be dropped.
	Seeding
	// Active: policy is enforced, and every connection is known.
	Active
)

// Event is what moves a sandbox from one phase to another.
type Event uint8

// The events.
const (
	Attached Event = iota
	// HookLost means that packets may have passed unseen.
	HookLost
	Seeded
	SeedingFailed
)

// A running pod is enforced whether or not seeding works, since it would otherwise stay open.
var transitions = map[Phase]map[Event]Phase{
	Attaching: {Attached: Active, HookLost: Seeding},
	Learning:  {Seeded: Active, SeedingFailed: Seeding},
	Seeding:   {Seeded: Active},
	Active:    {HookLost: Seeding},
}

// After returns the phase that an event leads to. Most events leave a phase as it is.
func (p Phase) After(e Event) Phase {
	if next, moves := transitions[p][e]; moves {
		return next
	}
	return p
}

// Netns returns the node's number for the sandbox's network namespace, or podnet.NoNetns.
func (s *Sandbox) Netns() int { return s.Interfaces[0].NetnsID }

// Addrs returns all the addresses that the sandbox may send from.
func (s *Sandbox) Addrs() []netip.Addr {
	var addrs []netip.Addr
	for _, i := range s.Interfaces {
		addrs = append(addrs, i.Addrs...)
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

// ByAddress reports whether any of the sandbox's interfaces is enforced by address.
func (s *Sandbox) ByAddress() bool { return slices.ContainsFunc(s.Interfaces, Interface.ByAddress) }

// Has reports whether one of the sandbox's interfaces has this index.
func (s *Sandbox) Has(index int) bool {
	return slices.ContainsFunc(s.Interfaces, func(i Interface) bool { return i.Index == index })
}

// InterfaceWith returns the interface that has an address.
func (s *Sandbox) InterfaceWith(addr netip.Addr) (Interface, bool) {
	for _, i := range s.Interfaces {
		if slices.Contains(i.Addrs, addr) {
			return i, true
		}
	}
	return Interface{}, false
}

// Copy returns a sandbox that may be changed, and whose interfaces may.
func (s *Sandbox) Copy() *Sandbox {
	c := *s
	c.Interfaces = slices.Clone(s.Interfaces)
	return &c
}

// displaces reports whether s takes the place of another: one with any of its veths, which was adopted
// or whose index has been reused, or one that only stood for the addresses of the same pod.
func (s *Sandbox) displaces(other *Sandbox) bool {
	return slices.ContainsFunc(s.Interfaces, func(i Interface) bool { return other.Has(i.Index) }) ||
		other.Interfaces[0].Virtual() && other.Pod.Same(s.Pod)
}
