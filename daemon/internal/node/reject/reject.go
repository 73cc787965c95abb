// Package reject tells the sender of a denied packet at once, for pods whose namespace asks for that.
// The programs cannot send, so they wake the daemon with the packet's event.
package reject

import (
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/health"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// docs/network-policy.md states these.
const (
	// So many packets a second are sent for one pod, and for the node, after as many in a burst.
	podRate, nodeRate = 100, 1000
	// maxAge leaves out the events from while no daemon ran. Their ports may be in use again.
	maxAge = time.Second
)

// Rejecter is not safe for concurrent use.
type Rejecter struct {
	loop    *reconcile.Loop
	health  *health.Health
	sockets sockets
	node    *rate.Limiter
	pods    map[int]*rate.Limiter
}

// New returns a Rejecter. It opens its sockets when it first needs them.
func New(loop *reconcile.Loop, h *health.Health) *Rejecter {
	return &Rejecter{loop: loop, health: h, sockets: sockets{}, node: rate.NewLimiter(nodeRate, nodeRate), pods: map[int]*rate.Limiter{}}
}

// Close frees the sockets.
func (r *Rejecter) Close() { r.sockets.close() }

// Answer sends the refusal that an event calls for, if any.
func (r *Rejecter) Answer(e datapath.Event) {
	if !e.Packet.Reject || time.Since(e.Time) > maxAge {
		return
	}
	s := r.loop.Snapshot()
	if !answerable(s, e) {
		return
	}
	for _, p := range refusals(e) {
		if r.limiter(s, e.Tuple.Pod).Allow() && r.node.Allow() {
			r.health.Report(health.Rejecting, r.sockets.send(p))
		}
	}
}

func (r *Rejecter) limiter(s *reconcile.Snapshot, pod int) *rate.Limiter {
	if r.pods[pod] == nil {
		for index := range r.pods {
			if s.Sandboxes.Holding(index) == nil {
				delete(r.pods, index)
			}
		}
		r.pods[pod] = rate.NewLimiter(podRate, podRate)
	}
	return r.pods[pod]
}

// answerable reports whether a packet was between two hosts that are what they seem, and will stay denied.
func answerable(s *reconcile.Snapshot, e datapath.Event) bool {
	sandbox, own, remote := s.Sandboxes.Holding(e.Tuple.Pod), e.Tuple.Local.Addr(), e.Tuple.Remote.Addr()
	if sandbox == nil || !slices.Contains(sandbox.Addrs(), own) || !remote.IsGlobalUnicast() {
		return false
	}
	if e.Packet.FromPod {
		return !isBroadcast(s.Model, remote) && !mayBeNewPod(s.Model, own, e)
	}
	// Of a neighbour's packet, the interface shows whether it is really the neighbour's.
	if neighbour := s.Sandboxes.At(e.Query.Peer); neighbour != nil {
		if veth, _ := neighbour.InterfaceWith(e.Query.Peer); veth.Bridge == [6]byte{} && !veth.ByAddress() && veth.Index != e.Packet.Incoming {
			return false
		}
	}
	return !mayBeNewPod(s.Model, own, e)
}

func isBroadcast(s *model.State, addr netip.Addr) bool {
	if !addr.Is4() {
		return false
	}
	if here := s.Node(s.Here); here != nil && slices.ContainsFunc(here.PodCIDRs, func(p netip.Prefix) bool { return p.Contains(addr) && !p.Contains(addr.Next()) }) {
		return true
	}
	routes, _ := netlink.RouteGet(addr.AsSlice()) // without a route it is no broadcast
	return len(routes) > 0 && routes[0].Type == unix.RTN_BROADCAST
}

// mayBeNewPod reports whether the peer may be a pod that the kernel had yet to hear of, so that a retry could pass.
func mayBeNewPod(s *model.State, own netip.Addr, e datapath.Event) bool {
	peer := e.Query.Peer
	// AWS lists the addresses that a node holds for pods after its own.
	node := s.Owner(peer).Node
	secondary := node != nil && slices.Contains(node.Addrs, peer) && peer != node.Addrs[slices.IndexFunc(node.Addrs, sameFamily(peer))]
	if e.Result.KnowsPeer && !secondary {
		return false
	}
	inRangeOf := func(node *model.Node, addr netip.Addr) bool {
		return node != nil && slices.ContainsFunc(node.PodCIDRs, func(cidr netip.Prefix) bool { return cidr.Contains(addr) })
	}
	for node := range s.Nodes() {
		if inRangeOf(node, peer) {
			return true
		}
	}
	// A primary that ignores the nodes' ranges takes pods' addresses from near this one's.
	return !inRangeOf(s.Node(s.Here), own) && model.UsualPodRange(own).Contains(peer)
}

func sameFamily(addr netip.Addr) func(netip.Addr) bool {
	return func(other netip.Addr) bool { return other.Is4() == addr.Is4() }
}
