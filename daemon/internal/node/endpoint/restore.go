package endpoint

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/compile"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// restore enters the last daemon's sandboxes in the model, under both locks.
// Either the records or the pins may have been lost; each makes up for the other.
func (m *Manager) restore(veths map[int]podnet.Veth) error {
	orphans := maps.Clone(m.written.Endpoints)
	for _, old := range slices.Collect(maps.Values(m.records)) {
		r := *old
		m.put(&r, m.podOf(old))
		entry, known := orphans[r.Veths[0].Index]
		if entry.Learning || !known && !m.datapath.Hooked(r.Veths[0].Index) {
			m.learning[r.ID] = true
		}
		for _, v := range r.Veths {
			delete(orphans, v.Index)
		}
	}
	maps.DeleteFunc(orphans, func(ifindex int, _ tables.Endpoint) bool {
		_, alive := veths[ifindex]
		return !alive || !m.datapath.Hooked(ifindex)
	})
	if len(orphans) == 0 {
		return nil
	}
	return m.restoreOrphans(orphans, veths)
}

// restoreOrphans makes records from the kernel's entries. A veth whose pod
// cannot be found keeps its hooks, which then drop everything.
func (m *Manager) restoreOrphans(orphans map[int]tables.Endpoint, veths map[int]podnet.Veth) error {
	kernel, err := m.datapath.Read()
	if err != nil {
		return err
	}
	addrs := map[int][]netip.Addr{}
	for addr, local := range kernel.Locals {
		addrs[local.Ifindex] = append(addrs[local.Ifindex], addr)
	}
	pods := map[tables.Owner]*model.Pod{}
	for pod := range m.localPods() {
		pods[compile.Salt(m.datapath.Salt()).Owner(pod.ID())] = pod
	}

	records := map[int]*record{}
	for _, ifindex := range slices.Sorted(maps.Keys(orphans)) {
		first := orphans[ifindex].Pod
		if records[first] == nil {
			records[first] = &record{ID: adoptedID(first), Since: time.Now(), Adopted: true}
		}
		records[first].Veths = append(records[first].Veths, recordVeth(veths[ifindex], addrs[ifindex]))
	}
	for _, r := range records {
		pod := pods[orphans[r.Veths[0].Index].Owner]
		if pod == nil {
			m.log.Warn("a guarded veth has no record and no known pod, so nothing passes it", "veth", r.Veths[0].Name)
			continue
		}
		m.log.Warn("rebuilt a lost endpoint record from the kernel", "pod", pod.Key)
		m.put(r, pod)
	}
	return nil
}
