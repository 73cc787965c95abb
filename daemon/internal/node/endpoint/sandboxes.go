package endpoint

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// snapshot returns the records, by pod.
func (m *Manager) snapshot() []*record {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.SortedFunc(maps.Values(m.records), func(a, b *record) int {
		return cmp.Or(cmp.Compare(a.Pod.Namespace, b.Pod.Namespace), cmp.Compare(a.Pod.Name, b.Pod.Name), cmp.Compare(a.Pod.UID, b.Pod.UID), cmp.Compare(a.ID, b.ID))
	})
}

func (m *Manager) record(id string) *record {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.records[id]
}

// put stores a record and enters it in the model, under mu. It takes its veths
// from any other record, which was adopted or whose veth's index has been reused.
func (m *Manager) put(r *record, pod *model.Pod) {
	// First, so that no veth is ever in two stored records.
	for id, other := range m.records {
		if id != r.ID && slices.ContainsFunc(r.Veths, func(v veth) bool { return other.has(v.Index) }) {
			m.forget(id)
		}
	}
	pod = m.latest(pod)
	r.Pod = recordPod(pod)
	m.records[r.ID] = r
	// A link-local address says nothing about who has it.
	addrs := slices.DeleteFunc(r.addrs(), netip.Addr.IsLinkLocalUnicast)
	m.state.SetSandbox(r.ID, &model.Sandbox{Pod: pod, Addrs: addrs, Since: r.Since})
	m.save(r.ID)
}

// save makes the store agree with memory about a record, under mu. A full disk
// must not cost a pod its policy, so a failure is only noted, for check to mend.
func (m *Manager) save(id string) {
	var err error
	if r := m.records[id]; r != nil {
		err = m.store.save(*r)
	} else {
		err = remove(m.store.path(id))
	}
	if err != nil {
		if m.unsaved[id] = true; m.problems["records"] == nil {
			m.note("records", fmt.Errorf("cannot store every endpoint's record: %w", err))
		}
	} else if delete(m.unsaved, id); len(m.unsaved) == 0 {
		m.note("records", nil)
	}
}

// latest returns the source's version of a pod, if it has one.
func (m *Manager) latest(pod *model.Pod) *model.Pod {
	if known := m.state.Pod(pod.Key); known.Same(pod) {
		return known
	}
	return pod
}

// podOf returns the latest version seen of a record's pod, under mu.
func (m *Manager) podOf(r *record) *model.Pod {
	if sandbox := m.state.Sandbox(r.ID); sandbox != nil {
		return sandbox.Pod
	}
	return r.Pod.pod(m.config.Node)
}

// edit replaces a record with a changed copy, if it is still there. It commits nothing.
func (m *Manager) edit(id string, change func(*record)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if old := m.records[id]; old != nil {
		r := *old
		change(&r)
		m.records[id] = &r
		m.save(id)
	}
}

// forget drops a record, under mu.
func (m *Manager) forget(id string) {
	delete(m.records, id)
	delete(m.learning, id)
	m.state.SetSandbox(id, nil)
	m.save(id)
}

// rememberPods stores the labels and ports of the pods that an update has changed, under mu.
func (m *Manager) rememberPods(update model.Update) {
	for id, old := range m.records {
		if pod := update.Pods[old.Pod.id().Key]; pod != nil && pod.ID() == old.Pod.id() {
			r := *old
			if r.Pod = recordPod(pod); !reflect.DeepEqual(r.Pod, old.Pod) {
				m.records[id] = &r
				m.save(id)
			}
		}
	}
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

// release undoes all that was done for a sandbox, under hooks. The records that
// it had displaced come back, and their veths keep their hooks.
func (m *Manager) release(r *record, displaced ...*record) error {
	var errs []error
	for _, v := range r.Veths {
		if !slices.ContainsFunc(displaced, func(old *record) bool { return old.has(v.Index) }) {
			errs = append(errs, m.datapath.Detach(v.Index))
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.forget(r.ID)
	for _, old := range displaced {
		m.put(old.with(nil), old.Pod.pod(m.config.Node))
	}
	return errors.Join(append(errs, m.commit())...)
}
