package endpoint

import (
	"errors"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// snapshot returns the records, by pod.
func (m *Manager) snapshot() []*record {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.SortedFunc(maps.Values(m.records), func(a, b *record) int {
		return strings.Compare(a.Pod.id().String()+" "+a.ID, b.Pod.id().String()+" "+b.ID)
	})
}

func (m *Manager) record(id string) *record {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.records[id]
}

// put stores a record and enters it in the model, under mu. It takes its veths
// from any other record, which was adopted or whose veth's index has been reused.
func (m *Manager) put(r *record, pod *cluster.Pod) error {
	pod = m.latest(pod)
	r.Pod = recordPod(pod)
	if err := m.store.save(r); err != nil {
		return err
	}
	for id, other := range m.records {
		if id != r.ID && slices.ContainsFunc(r.Veths, func(v veth) bool { return other.has(v.Index) }) {
			if err := m.forget(id); err != nil {
				return err
			}
		}
	}
	m.enter(r, pod)
	return nil
}

// latest returns the source's version of a pod, if it has one.
func (m *Manager) latest(pod *cluster.Pod) *cluster.Pod {
	if known := m.state.Pod(pod.Key); known.Same(pod) {
		return known
	}
	return pod
}

// enter keeps a record in memory, and tells the model about its sandbox.
func (m *Manager) enter(r *record, pod *cluster.Pod) {
	m.records[r.ID] = r
	// A link-local address says nothing about who has it.
	addrs := slices.DeleteFunc(r.addrs(), netip.Addr.IsLinkLocalUnicast)
	m.state.SetSandbox(r.ID, &cluster.Sandbox{Pod: pod, Addrs: addrs, Since: r.Since})
}

// podOf returns the latest version seen of a record's pod, under mu.
func (m *Manager) podOf(r *record) *cluster.Pod {
	if sandbox := m.state.Sandbox(r.ID); sandbox != nil {
		return sandbox.Pod
	}
	return r.Pod.pod(m.config.Node)
}

// edit replaces a record with a changed copy, if it is still there.
func (m *Manager) edit(id string, change func(*record)) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	old := m.records[id]
	if old == nil {
		return nil
	}
	r := *old
	change(&r)
	if err := m.put(&r, m.podOf(old)); err != nil {
		return err
	}
	return m.commit()
}

// forget drops a record, under mu.
func (m *Manager) forget(id string) error {
	delete(m.records, id)
	delete(m.learning, id)
	m.state.SetSandbox(id, nil)
	return remove(m.store.path(id))
}

// rememberPods stores the labels and ports of the pods that an update has changed, under mu.
func (m *Manager) rememberPods(update cluster.Update) error {
	var errs []error
	for id, old := range m.records {
		if pod := update.Pods[old.Pod.id().Key]; pod != nil && pod.ID() == old.Pod.id() {
			r := *old
			if r.Pod = recordPod(pod); !reflect.DeepEqual(r.Pod, old.Pod) {
				m.records[id] = &r
				errs = append(errs, m.store.save(&r))
			}
		}
	}
	return errors.Join(errs...)
}

// hook attaches to a sandbox's veths, whose entries must be in the kernel.
func (m *Manager) hook(r *record) error {
	for _, v := range r.Veths {
		if err := m.datapath.Attach(v.Index); err != nil {
			return err
		}
	}
	return nil
}

// release undoes all that was done for a sandbox, under hooks.
func (m *Manager) release(r *record) error {
	var errs []error
	for _, v := range r.Veths {
		errs = append(errs, m.datapath.Detach(v.Index))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	// The record goes last, so that a daemon killed here finishes the job.
	delete(m.records, r.ID)
	m.state.SetSandbox(r.ID, nil)
	return errors.Join(append(errs, m.commit(), m.forget(r.ID))...)
}
