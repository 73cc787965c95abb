// Package tables holds compiled policy as plain values: what the compiler
// makes and the datapath writes. bpf/layout.h has their form in the kernel.
package tables

import "net/netip"

// These numbers are keyed hashes of what they stand for. So what a number
// means never changes, and a restarted daemon arrives at the same ones.
type (
	// Identity stands for the selectors that select a peer.
	Identity uint64
	// RuleSet stands for the ordered rules of a pod in one direction.
	RuleSet uint64
	// PortTable stands for the rules of a rule set that match some peer.
	PortTable uint64
	// Owner stands for one pod or node.
	Owner uint64
	// Target stands for the Admin ingress rules behind a hostPort.
	Target uint64
)

// AnyPod has the rows of pods that have none of their own. Every pod's
// identity has this bit set.
const AnyPod Identity = 1

// Overflow is the identity of a peer that does not fit. An address for which
// Addresses has no room lies in one of the Nets of the rule set OverflowNets,
// which hold that identity in place of a port table.
const (
	OverflowNets    RuleSet  = 2
	Overflow        Identity = 2
	MaxOverflowNets          = 1 << 14
)

// HostPortRules is the rule set of a denial that comes from HostPorts and Denials.
const HostPortRules RuleSet = 1

// MaxHostPorts bounds each of those two tables.
const MaxHostPorts = 1 << 15

// Bits of a RuleSet.
const (
	Restricts    RuleSet = 1
	NamesDomains RuleSet = 2
)

// Learned is a bit of the port tables for addresses learned from DNS. Those
// rows and Names have a writer of their own, and no epoch.
const Learned PortTable = 1

// MaxLearnedRows is the room that Ports has for them, beside that for compiled rules.
const MaxLearnedRows = 1 << 16

// Action is what a decision does.
type Action uint8

// Isolate denies, except from a pod to itself. Pass leaves it to the lower tiers.
const (
	Deny Action = iota
	Accept
	Isolate
	Pass
)

// Decision is a rule's rank and action. The lower of two takes precedence.
type Decision uint32

// NoDecision loses to every other. As a last word, it denies.
const NoDecision Decision = 1<<32 - 1

// Decide returns the decision of the rule at rank, which starts at 1.
func Decide(rank int, action Action) Decision { return Decision(rank)<<2 | Decision(action) }

// Rank is the place of the deciding rule in its rule set.
func (d Decision) Rank() int { return int(d >> 2) }

// Action is what the deciding rule does.
func (d Decision) Action() Action { return Action(d & 3) }

// Decisions are the first match in the Admin tier, and the first below it.
type Decisions struct {
	Admin, Lower Decision
}

// Row is what a port table says, of the enforced policies and of all of them.
type Row struct {
	Enforced, Audited Decisions
}

// EmptyRow says nothing.
var EmptyRow = Row{Decisions{NoDecision, NoDecision}, Decisions{NoDecision, NoDecision}}

// Merge keeps whichever decisions take precedence.
func (r Row) Merge(o Row) Row {
	return Row{
		Enforced: Decisions{min(r.Enforced.Admin, o.Enforced.Admin), min(r.Enforced.Lower, o.Enforced.Lower)},
		Audited:  Decisions{min(r.Audited.Admin, o.Audited.Admin), min(r.Audited.Lower, o.Audited.Lower)},
	}
}

// PortKey is a prefix of the 24 bits of protocol and port.
type PortKey struct {
	Table    PortTable
	Protocol uint8
	Port     uint16
	Bits     uint8
}

// PeerKey finds a port table by who the peer is.
type PeerKey struct {
	RuleSet  RuleSet
	Identity Identity
}

// NetKey finds a port table by the longest prefix of the peer's address.
type NetKey struct {
	RuleSet RuleSet
	Net     netip.Prefix
}

// NameKey finds port tables by an address that a pod has had from DNS.
type NameKey struct {
	RuleSet RuleSet
	Owner   Owner
	Addr    netip.Addr
}

// NameTables are the port tables for new flows, and for open ones.
type NameTables struct {
	Opening, Ongoing PortTable
}

// HostPort is a port that a node forwards to a pod. Without Addr, it does so at all of its addresses.
type HostPort struct {
	Node     Owner
	Addr     netip.Addr
	Protocol uint8
	Port     uint16
}

// Denial is a pod on this node that a target's rules deny.
type Denial struct {
	Target Target
	Sender Owner
}

// Binding says who has an address.
type Binding struct {
	Identity Identity
	Owner    Owner
}

// Endpoint is the host's end of one veth.
type Endpoint struct {
	// RuleSets has ingress, then egress.
	RuleSets [2]RuleSet
	Owner    Owner
	// Pod is the index of the pod's first veth, which keys its flows.
	Pod int
	// Bridge is the address of the bridge that the veth is a port of, if any.
	Bridge [6]byte
	// Routes lets the pod send from any address.
	Routes bool
	// Rejects has the daemon woken for each packet that policy denies.
	Rejects bool
	// Learning tracks flows but denies none, while a running pod is adopted.
	Learning bool
	// ByAddress has the verdict program enforce both directions, wherever the
	// pod's addresses cross the node. It is for a pod that has no hooks on a veth.
	ByAddress bool
}

// FirstVirtualIndex is the least key of an endpoint that has no veth. No interface's index is as high.
const FirstVirtualIndex = 1 << 30

// Local says where on this node an address lives.
type Local struct {
	Owner   Owner
	Ifindex int
}

// Tables is all that the kernel needs to evaluate policy, or a change to it. In a
// change, a zero value deletes.
type Tables struct {
	Ports     map[PortKey]Row
	Peers     map[PeerKey]PortTable
	Nets      map[NetKey]PortTable
	Names     map[NameKey]NameTables
	Addresses map[netip.Addr]Binding
	Endpoints map[int]Endpoint // by interface index
	Locals    map[netip.Addr]Local
	HostPorts map[HostPort]Target
	Denials   map[Denial]bool
	// Former, unless nil, has what is in force for each of a change's Addresses. It saves reading them.
	Former []Former
}

// Former is an address with the binding that a change replaces, if any.
type Former struct {
	Addr netip.Addr
	Binding
}

// New returns empty tables.
func New() Tables {
	return Tables{
		Ports:     map[PortKey]Row{},
		Peers:     map[PeerKey]PortTable{},
		Nets:      map[NetKey]PortTable{},
		Names:     map[NameKey]NameTables{},
		Addresses: map[netip.Addr]Binding{},
		Endpoints: map[int]Endpoint{},
		Locals:    map[netip.Addr]Local{},
		HostPorts: map[HostPort]Target{},
		Denials:   map[Denial]bool{},
	}
}

// Len counts the entries of all tables.
func (t Tables) Len() int {
	return len(t.Ports) + len(t.Peers) + len(t.Nets) + len(t.Names) + len(t.Addresses) + len(t.Endpoints) + len(t.Locals) +
		len(t.HostPorts) + len(t.Denials)
}

// Diff returns the change that turns have into want.
func Diff(have, want Tables) Tables {
	return Tables{
		Ports:     DiffMap(have.Ports, want.Ports),
		Peers:     DiffMap(have.Peers, want.Peers),
		Nets:      DiffMap(have.Nets, want.Nets),
		Names:     DiffMap(have.Names, want.Names),
		Addresses: DiffMap(have.Addresses, want.Addresses),
		Endpoints: DiffMap(have.Endpoints, want.Endpoints),
		Locals:    DiffMap(have.Locals, want.Locals),
		HostPorts: DiffMap(have.HostPorts, want.HostPorts),
		Denials:   DiffMap(have.Denials, want.Denials),
	}
}

// DiffMap is Diff for one table.
func DiffMap[K, V comparable](have, want map[K]V) map[K]V {
	change := make(map[K]V, max(len(want)-len(have), 0))
	for key, value := range want {
		if have[key] != value {
			change[key] = value
		}
	}
	for key := range have {
		if _, kept := want[key]; !kept {
			change[key] = *new(V)
		}
	}
	return change
}
