package datapath

import (
	"fmt"
	"net/netip"
	"unsafe"

	"github.com/cilium/ebpf"

	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// Relation says who a flow's other end is, where its address does not.
type Relation uint8

// FromNode is for what the node itself sends, and Self for a pod that reaches
// itself through a Service.
const (
	Peer     = Relation(bpfRelationRELATION_PEER)
	FromNode = Relation(bpfRelationRELATION_NODE)
	Self     = Relation(bpfRelationRELATION_SELF)
)

// Query is a policy lookup for one side of a connection.
type Query struct {
	Egress bool
	// Peer is the true one: a Service's backend, or a client before masquerade. Port is the destination's after NAT.
	Peer     netip.Addr
	Port     uint16
	Protocol uint8
	Relation Relation
	// Masqueraded is set for an inbound flow whose pod sees another source than Peer and PeerPort.
	Masqueraded bool
	// PeerPort is zero unless the source of inbound packets is replaced.
	PeerPort uint16
}

// Result is the kernel's answer. What the node sends is accepted with no RuleSet.
type Result struct {
	RuleSet           tables.RuleSet
	Enforced, Audited tables.Decision
	// KnowsPeer is set if the peer's address is a pod's or a node's.
	KnowsPeer bool
}

// Allows reports whether a decision lets the query's packet pass.
func (q Query) Allows(d tables.Decision) bool {
	return d.Action() == tables.Accept || d.Action() == tables.Isolate && q.Relation == Self
}

func (q Query) encode() bpfQuery {
	return bpfQuery{
		Peer: encodeAddr(q.Peer), Port: q.Port, Protocol: q.Protocol, Direction: bit[uint8](q.Egress), Relation: uint8(q.Relation),
		Via: uint8(bpfViaVIA_MASQUERADE) * bit[uint8](q.Masqueraded), PeerPort: q.PeerPort,
	}
}

func (q *bpfQuery) decode() Query {
	return Query{
		Egress: q.Direction != 0, Peer: q.Peer.decode(), Port: q.Port, Protocol: q.Protocol, Relation: Relation(q.Relation),
		Masqueraded: q.Via == uint8(bpfViaVIA_MASQUERADE), PeerPort: q.PeerPort,
	}
}

func (r *bpfResult) decode() Result {
	return Result{RuleSet: tables.RuleSet(r.Ruleset), Enforced: tables.Decision(r.Enforced), Audited: tables.Decision(r.Audited), KnowsPeer: r.PeerOwner != 0}
}

// Evaluate runs a query about an endpoint through the code that evaluates its packets.
func (d *Datapath) Evaluate(ifindex int, q Query) (allowed bool, _ Result, _ error) {
	c := bpfCommand{Ifindex: uint32(ifindex), Flow: bpfFlow{Query: q.encode()}}
	allowed, err := d.run(bpfOperationOPERATION_EVALUATE, &c)
	return allowed, c.Result.decode(), err
}

// now returns the kernel's count of jiffies.
func (d *Datapath) now() (uint64, error) {
	var c bpfCommand
	_, err := d.run(bpfOperationOPERATION_CLOCK, &c)
	return c.Now, err
}

// run has the control program carry out c, and leaves its answer there.
func (d *Datapath) run(operation bpfOperation, c *bpfCommand) (bool, error) {
	c.Operation = uint32(operation)
	raw := unsafe.Slice((*byte)(unsafe.Pointer(c)), unsafe.Sizeof(*c))
	result, err := d.programs[bpfProgLatchControl].Run(&ebpf.RunOptions{Data: raw, DataOut: raw})
	if err != nil {
		return false, fmt.Errorf("run the control program: %w", err)
	}
	return result != 0, nil
}
