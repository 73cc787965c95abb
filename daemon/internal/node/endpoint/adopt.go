package endpoint

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
)

// strays are the node's veths that no record has: pods that no ADD announced,
// and others that are none of our business, such as a nested node's uplink.
type strays map[podnet.Veth]*stray

type stray struct {
	seen, inspected time.Time
	network         *podnet.Network // nil if it could not be found
}

const (
	// A younger veth may be between the primary CNI and our own ADD or DEL.
	strayGrace = 500 * time.Millisecond
	// A stray that is nobody's is looked into again this often.
	strayReview = 30 * time.Second
)

func adoptedID(ifindex int) string { return fmt.Sprint("adopted-", ifindex) }

// localPods yields the pods that may have a sandbox here, under mu.
func (m *Manager) localPods() iter.Seq[*model.Pod] {
	return func(yield func(*model.Pod) bool) {
		for _, pods := range []iter.Seq[*model.Pod]{m.state.LocalPods(), m.state.UnboundPods()} {
			for pod := range pods {
				if !pod.HostNetwork && !yield(pod) {
					return
				}
			}
		}
	}
}

// adoptStrays guards the sandboxes that have the addresses which the kubelet
// reports for this node's pods, and veths that were added to known sandboxes.
func (m *Manager) adoptStrays(veths map[int]podnet.Veth) error {
	records := m.snapshot()
	networks, errs := m.inspectStrays(veths, records)
	listed := m.listedAddrs(records)

	var taken []*record
	take := func(r *record, pod *model.Pod, learn bool) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.put(r, pod)
		taken = append(taken, r)
		if learn {
			m.learning[r.ID] = true
		}
	}
	for _, network := range networks {
		r := &record{Since: time.Now(), Adopted: true, Veths: recordVeths(network.Interfaces)}
		if i := slices.IndexFunc(records, func(known *record) bool { return known.Veths[0].Netns == r.Veths[0].Netns }); i >= 0 {
			m.log.Warn("guarding a veth that was added after ADD", "pod", records[i].Pod.id().Key)
			pod := records[i].Pod.pod(m.config.Node)
			r.keepOwn(pod, m.owned(r.addrs()))
			take(records[i].with(r.Veths), pod, false)
		} else if pod := r.claimant(listed); pod != nil {
			r.ID = adoptedID(r.Veths[0].Index)
			r.keepOwn(pod, m.owned(r.addrs()))
			take(r, pod, !m.datapath.Hooked(r.Veths[0].Index))
		} else {
			continue
		}
		if err := guardable(network); err != nil {
			m.log.Error("a pod is not wholly guarded", "veth", r.Veths[0].Name, "error", err)
		}
	}
	// After a reboot the kubelet's addresses are stale for a moment, and may have misled us.
	for _, old := range records {
		if pod := old.claimant(listed); old.Adopted && pod != nil && pod.ID() != old.Pod.id() && !m.stillListed(old) {
			m.log.Warn("an adopted sandbox turns out to be another pod's", "pod", pod.Key, "was", old.Pod.id().Key)
			r := old.with(nil)
			r.keepOwn(pod, nil)
			take(r, pod, false)
		}
	}
	if taken == nil {
		return errors.Join(errs...)
	}
	if err := m.Change(func(*model.State) {}); err != nil {
		return err
	}
	return errors.Join(append(errs, m.takeOver(taken))...)
}

// inspectStrays returns the namespaces behind the strays.
func (m *Manager) inspectStrays(veths map[int]podnet.Veth, records []*record) (networks map[int]*podnet.Network, errs []error) {
	unrecorded := maps.Clone(veths)
	for _, r := range records {
		for _, v := range r.Veths {
			delete(unrecorded, v.Index)
		}
	}
	starting, now := m.Ready() != nil, time.Now()
	var paths map[int]string
	before := m.strays
	m.strays, networks = strays{}, map[int]*podnet.Network{}
	for _, v := range unrecorded {
		s := before[v]
		if s == nil {
			s = &stray{seen: now}
		}
		m.strays[v] = s
		if !starting && now.Sub(s.seen) < strayGrace {
			continue
		}
		// A young one may still be getting its addresses.
		if now.Sub(s.inspected) > min(strayReview, s.inspected.Sub(s.seen)) || s.inspected.IsZero() {
			if paths == nil {
				paths = podnet.Locate(m.config.NetnsDirs)
			}
			s.inspected, s.network = now, nil
			if path, found := paths[v.NetnsID]; found {
				var err error
				if s.network, err = podnet.Inspect(path); !errors.Is(err, podnet.ErrNoNamespace) {
					errs = append(errs, err)
				}
			}
		}
		if s.network != nil && slices.ContainsFunc(s.network.Interfaces, func(i podnet.Interface) bool { return i.Veth == v }) {
			networks[v.NetnsID] = s.network
		}
	}
	return networks, errs
}

// listedAddrs returns this node's pods by the addresses that the kubelet reports,
// less those whose sandbox an ADD has named.
func (m *Manager) listedAddrs(records []*record) map[netip.Addr]*model.Pod {
	added := map[model.PodID]bool{}
	for _, r := range records {
		added[r.Pod.id()] = added[r.Pod.id()] || !r.Adopted
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	pods, since := map[netip.Addr]*model.Pod{}, map[netip.Addr]time.Time{}
	for pod := range m.localPods() {
		for _, c := range pod.Claims {
			rival := pods[c.Addr]
			better := rival == nil || rival.Terminating && !pod.Terminating || rival.Terminating == pod.Terminating && c.Since.After(since[c.Addr])
			if better && !c.Unconfirmed && !added[pod.ID()] {
				pods[c.Addr], since[c.Addr] = pod, c.Since
			}
		}
	}
	return pods
}

// stillListed reports whether a record's own pod still lists one of its addresses.
func (m *Manager) stillListed(r *record) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	pod := m.state.Pod(r.Pod.id().Key)
	return pod != nil && pod.ID() == r.Pod.id() && slices.ContainsFunc(r.addrs(), pod.Lists)
}

// owned says which of some addresses the model gives to a pod or a node.
func (m *Manager) owned(addrs []netip.Addr) map[netip.Addr]bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	owned := map[netip.Addr]bool{}
	for _, addr := range addrs {
		owner := m.state.Owner(addr)
		owned[addr] = owner.Pod != nil || owner.Node != nil
	}
	return owned
}

// claimant returns the pod that lists the first of a record's addresses that any pod lists.
func (r *record) claimant(listed map[netip.Addr]*model.Pod) *model.Pod {
	for _, v := range r.Veths {
		for _, addr := range v.Addrs {
			if pod := listed[addr]; pod != nil {
				return pod
			}
		}
	}
	return nil
}

// keepOwn drops others' addresses, which a running pod may have given
// itself, and marks those that the kubelet reports for publishing.
func (r *record) keepOwn(pod *model.Pod, owned map[netip.Addr]bool) {
	for i, v := range r.Veths {
		r.Veths[i].Addrs = slices.DeleteFunc(slices.Clone(v.Addrs), func(addr netip.Addr) bool {
			return owned[addr] && !pod.Lists(addr)
		})
	}
	r.Publish = slices.DeleteFunc(r.addrs(), func(addr netip.Addr) bool { return !pod.Lists(addr) })
}

// with returns a copy of r that also has those of the veths that it lacks.
func (r *record) with(veths []veth) *record {
	more := *r
	more.Veths = slices.Clone(r.Veths)
	for _, v := range veths {
		if !r.has(v.Index) {
			more.Veths = append(more.Veths, v)
		}
	}
	return &more
}
