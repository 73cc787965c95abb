package endpoint

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// unmanagedGrace spares a veth that may be between the primary CNI and our own ADD or DEL.
const unmanagedGrace = 500 * time.Millisecond

// addressWait is how long a veth that was added after ADD may still get addresses, as from a slow IPAM plugin.
const addressWait = time.Minute

// adopter finds the pods that no ADD announced. It changes no sandbox itself.
type adopter struct {
	*Node
	// unmanaged has the veths that no sandbox has, and since when. Some are no pod's, such as a nested node's uplink.
	unmanaged map[podnet.Veth]time.Time
	// missing spaces the searches for each pod whose addresses are in no such veth's namespace.
	missing retries[model.PodID]
	// late has the veths that were added after ADD, by index, until addressWait has passed.
	late map[int]time.Time
	// dueSoon is set while a known sandbox has a veth that is not yet adopted, and so open.
	dueSoon bool
	err     error // of the last search
}

func (a *adopter) untilNextCheck() time.Duration {
	if a.dueSoon {
		return min(a.CheckInterval, unmanagedGrace)
	}
	return a.CheckInterval
}

// adoption is one change that a search calls for.
type adoption struct {
	sandbox *reconcile.Sandbox
	// replaces is the sandbox of that ID as the search saw it, if there was one.
	replaces *reconcile.Sandbox
	remove   bool
}

// apply reports false if the sandboxes have changed since the search, which the next will see.
func (a adoption) apply(e *reconcile.Editor) bool {
	if e.Get(a.sandbox.ID) != a.replaces {
		return false
	}
	for _, i := range a.sandbox.Interfaces {
		if holder := e.Holding(i.Index); holder != nil && holder != a.replaces {
			return false
		}
	}
	if a.remove {
		e.Remove(a.sandbox.ID)
	} else {
		e.Put(a.sandbox)
	}
	return true
}

func adoptedID(index int) string { return fmt.Sprint("adopted-", index) }

// search is one look for pods to adopt.
type search struct {
	*adopter
	*reconcile.Snapshot
	veths podnet.Veths
	// listed has this node's pods by the addresses that the kubelet reports, less those that have had an ADD.
	listed map[netip.Addr]*model.Pod
	// networks are the namespaces behind unmanaged veths that have yet to be given a pod.
	networks map[int]*podnet.Network
	// others are the namespaces that have no veth to the node. They are read once, if need be.
	others  func() []*podnet.Network
	found   map[model.PodID]bool
	virtual int // the last virtual index given out
	changes []adoption
	errs    []error
}

func (a *adopter) search(snapshot *reconcile.Snapshot, veths podnet.Veths) ([]adoption, error) {
	if a.late == nil {
		a.late = map[int]time.Time{}
	}
	s := &search{
		adopter: a, Snapshot: snapshot, veths: veths, listed: listedAddrs(snapshot),
		found: map[model.PodID]bool{}, virtual: tables.FirstVirtualIndex - 1,
	}
	s.others = sync.OnceValue(s.inspectOthers)
	s.inspectUnmanaged()
	s.reviewAdopted()
	for _, id := range slices.Sorted(maps.Keys(s.networks)) {
		s.matchByAddress(s.networks[id])
	}
	s.findMissing()
	return s.changes, errors.Join(s.errs...)
}

func podsThatMayRunHere(state *model.State) []*model.Pod {
	return slices.AppendSeq(slices.Collect(state.LocalPods()), state.UnboundPods())
}

func listedAddrs(s *reconcile.Snapshot) map[netip.Addr]*model.Pod {
	added := map[model.PodID]bool{}
	for _, sandbox := range s.Sandboxes {
		added[sandbox.Pod.ID()] = added[sandbox.Pod.ID()] || !sandbox.Adopted
	}
	pods, since := map[netip.Addr]*model.Pod{}, map[netip.Addr]model.Second{}
	for _, pod := range podsThatMayRunHere(s.Model) {
		for _, c := range pod.Claims {
			other := pods[c.Addr]
			better := other == nil || other.Terminating && !pod.Terminating || other.Terminating == pod.Terminating && c.Since > since[c.Addr]
			if better && !c.Unconfirmed && !added[pod.ID()] {
				pods[c.Addr], since[c.Addr] = pod, c.Since
			}
		}
	}
	return pods
}

// claimant returns the pod that lists the first of some addresses that any pod lists.
func (s *search) claimant(addrs []netip.Addr) *model.Pod {
	for _, addr := range addrs {
		if pod := s.listed[addr]; pod != nil {
			return pod
		}
	}
	return nil
}

func (s *search) inspectUnmanaged() {
	before, now := s.unmanaged, time.Now()
	s.unmanaged, s.networks, s.dueSoon = map[podnet.Veth]time.Time{}, map[int]*podnet.Network{}, false
	maps.DeleteFunc(s.late, func(_ int, since time.Time) bool { return now.Sub(since) > addressWait })
	for index, veth := range s.veths {
		if _, late := s.late[index]; !late && s.Sandboxes.Holding(index) != nil {
			continue
		}
		since, known := before[veth]
		if !known && s.Health.HasStarted() {
			since = now
		}
		s.unmanaged[veth] = since
		if now.Sub(since) < unmanagedGrace {
			s.dueSoon = s.dueSoon || leadsToOne(veth, s.Sandboxes)
			continue
		}
		if s.networks[veth.NetnsID] != nil {
			continue
		}
		network, err := podnet.Inspect(veth.NetnsID, podnet.VethAt)
		if err == nil && len(network.Veths) > 0 {
			s.networks[veth.NetnsID] = network
		} else if !errors.Is(err, podnet.ErrNoNamespace) {
			s.errs = append(s.errs, err)
		}
	}
}

// reviewAdopted corrects what a stale status has caused, as after a reboot.
func (s *search) reviewAdopted() {
	for _, old := range s.Sandboxes {
		if !old.Adopted {
			continue
		}
		current := s.Model.Pod(old.Pod.Key)
		stillListed := current.Same(old.Pod) && slices.ContainsFunc(old.Addrs(), current.Lists)
		byAddress := old.Interfaces[0].Virtual()
		switch pod := s.claimant(old.Addrs()); {
		case byAddress && (!stillListed || !pod.Same(old.Pod)):
			s.changes = append(s.changes, adoption{sandbox: old, replaces: old, remove: true})
		case !stillListed && pod != nil && !pod.Same(old.Pod):
			s.Log.Warn("an adopted sandbox turns out to be another pod's", "pod", pod.Key, "was", old.Pod.Key)
			sandbox := old.Copy()
			sandbox.Pod, sandbox.Publish, sandbox.Phase = pod, nil, old.Phase.After(reconcile.HookLost)
			s.changes, s.found[pod.ID()] = append(s.changes, adoption{sandbox: sandbox, replaces: old}), true
		case stillListed && !byAddress:
			s.found[old.Pod.ID()] = true
		}
	}
}

// matchByAddress adopts a namespace that has an address which a pod lists, or adds its new veths to its sandbox.
func (s *search) matchByAddress(network *podnet.Network) {
	known := s.Sandboxes.Find(func(sandbox *reconcile.Sandbox) bool {
		return !sandbox.Interfaces[0].Virtual() && sandbox.Interfaces[0].SameNumbers(s.veths[sandbox.Interfaces[0].Index]) && sandbox.Netns() == network.NetnsID
	})
	if known == nil {
		addrs := network.Addrs()
		if network.HasOtherVeths() { // it may be a host or a router, whose other addresses mean nothing here
			addrs = (&podnet.Network{Veths: network.Veths}).Addrs()
		}
		if pod := s.claimant(addrs); pod != nil {
			s.adopt(pod, network)
		}
		return
	}
	delete(s.networks, network.NetnsID)
	s.addLateVeths(known, network)
}

// addLateVeths gives a sandbox the veths that it lacks, less those outside policy, and their addresses.
func (s *search) addLateVeths(known *reconcile.Sandbox, network *podnet.Network) {
	sandbox, changed := known.Copy(), false
	for _, i := range s.ownInterfaces(known.Pod, network) {
		n := slices.IndexFunc(known.Interfaces, func(old reconcile.Interface) bool { return old.Index == i.Index })
		if _, late := s.late[i.Index]; n >= 0 && late && !slices.Equal(known.Interfaces[n].Addrs, i.Addrs) {
			sandbox.Interfaces[n].Addrs, changed = i.Addrs, true
		}
		if n < 0 {
			s.Log.Warn("enforcing policy on a veth that was added after ADD", "pod", known.Pod.Key)
			s.late[i.Index] = time.Now()
			sandbox.Interfaces, changed = append(sandbox.Interfaces, i), true
		}
	}
	if !changed {
		return
	}
	s.dueSoon = true // in case the sandbox is busy
	sandbox.Phase, sandbox.Bypass = known.Phase.After(reconcile.HookLost), s.bypassOf(sandbox, network)
	s.changes = append(s.changes, adoption{sandbox: sandbox, replaces: known})
}

// maxUnlistedAddrs keeps one pod from filling the node's map of addresses, which would fail every commit.
const maxUnlistedAddrs = 256

// ownInterfaces leaves out the addresses of other pods and of nodes, which a running pod may have given itself.
func (s *search) ownInterfaces(pod *model.Pod, network *podnet.Network) []reconcile.Interface {
	interfaces, unlisted := interfacesOf(s.withoutListed(pod, network)), 0
	for n, i := range interfaces {
		interfaces[n].Addrs = slices.DeleteFunc(slices.Clone(i.Addrs), func(addr netip.Addr) bool {
			if pod.Lists(addr) {
				return false
			}
			unlisted++
			owner := s.Model.Owner(addr)
			return owner.Pod != nil && !owner.Pod.Same(pod) || owner.Node != nil || unlisted > maxUnlistedAddrs
		})
	}
	return interfaces
}

// adopt makes a pod's sandbox from its namespace, which may have no veth or be unknown.
func (s *search) adopt(pod *model.Pod, network *podnet.Network) {
	sandbox := &reconcile.Sandbox{Pod: pod, Since: time.Now(), Adopted: true, Phase: reconcile.Learning, Interfaces: s.ownInterfaces(pod, network)}
	var unrouted []netip.Addr
	for _, addr := range s.addrsOf(pod) {
		if _, has := sandbox.InterfaceWith(addr); has {
			continue
		}
		// The address is on another interface of the pod's, or in a stack of its own.
		veth, err := s.veths.RouteTo(addr)
		s.errs = append(s.errs, err)
		if n := slices.IndexFunc(sandbox.Interfaces, func(i reconcile.Interface) bool { return i.Index == veth.Index }); n >= 0 {
			sandbox.Interfaces[n].Addrs = append(sandbox.Interfaces[n].Addrs, addr)
		} else if len(sandbox.Interfaces) > 0 && len(network.Others) == 0 {
			sandbox.Interfaces[0].Addrs = append(sandbox.Interfaces[0].Addrs, addr)
		} else {
			unrouted = append(unrouted, addr)
		}
	}
	if unrouted != nil {
		sandbox.Interfaces = append(sandbox.Interfaces, reconcile.Interface{Veth: podnet.Veth{Index: s.virtualIndex(), NetnsID: network.NetnsID}, Addrs: unrouted})
	}
	if len(sandbox.Interfaces) == 0 {
		return
	}
	first := sandbox.Interfaces[0]
	sandbox.ID, sandbox.Bypass = adoptedID(first.Index), s.bypassOf(sandbox, network)
	if first.Virtual() {
		sandbox.Since = time.Time{} // any sandbox that ADD gives one of its addresses knows better
	} else if s.Datapath.Hooked(first.Index) {
		sandbox.Phase = reconcile.Seeding // it is closed or enforced already, and must not open
	}
	s.changes, s.found[pod.ID()] = append(s.changes, adoption{sandbox: sandbox}), true
	delete(s.networks, network.NetnsID)
}

// addrsOf returns the addresses that the kubelet reports for a pod, less those that have since been given to another.
func (s *search) addrsOf(pod *model.Pod) (addrs []netip.Addr) {
	for _, c := range pod.Claims {
		holder := s.Sandboxes.At(c.Addr)
		if s.listed[c.Addr] == pod && (holder == nil || holder.Interfaces[0].Virtual()) {
			addrs = append(addrs, c.Addr)
		}
	}
	return addrs
}

func (s *search) virtualIndex() int {
	s.virtual++
	for s.Sandboxes.Holding(s.virtual) != nil {
		s.virtual++
	}
	return s.virtual
}
