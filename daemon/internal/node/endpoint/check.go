package endpoint

import (
	"errors"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/node/podnet"
)

// check makes the node what it should be. It clears away sandboxes whose veths
// have gone, mends lost hooks and adopts pods that no ADD announced. The first
// time that the cluster is known, it also takes over from the last daemon.
func (m *Manager) check() {
	m.hooks.Lock()
	defer m.hooks.Unlock()
	veths, err := podnet.Veths()
	if m.Note("interfaces", err); err != nil {
		return
	}
	m.Note("clean-up", errors.Join(m.prune(veths), m.datapath.DropDeadLinks(func(i int) bool { return veths[i].Index != 0 })))

	m.mu.Lock()
	if m.loaded && !m.synced {
		m.note("restore", m.restore(veths))
		m.synced = true
	}
	for id := range m.unsaved {
		m.save(id)
	}
	if m.unsure {
		_ = m.commit() // noted
	}
	current, guarding := !m.unsure, len(m.written.Endpoints) > 0
	m.mu.Unlock()
	if !current && !guarding {
		return
	}

	err = m.hookVerdict()
	m.Note("hooks", m.mend())
	if !current || err != nil {
		return
	}
	m.Note("adoption", m.adoptStrays(veths))
	if m.Ready() != nil {
		close(m.ready)
		m.log.Info("ready", "endpoints", len(m.snapshot()))
	}
}

// hookVerdict makes sure of the verdict's hook, under hooks.
func (m *Manager) hookVerdict() error {
	lost, err := m.datapath.AttachVerdict()
	m.Note("verdict", err)
	if m.unseen = m.unseen || lost; lost && err == nil {
		m.repaired(errors.New("the verdict's hook was missing, or a veth's while no daemon ran"))
	}
	return err
}

// prune follows what has happened to the recorded veths.
func (m *Manager) prune(veths map[int]podnet.Veth) error {
	var errs []error
	for _, r := range m.snapshot() {
		var rest, gone []veth
		changed := false
		for _, v := range r.Veths {
			// One that is only renamed still has its hooks.
			if now := veths[v.Index]; v.numbered(now) && (now.Name == v.Name || m.datapath.Hooked(v.Index)) {
				rest = append(rest, recordVeth(now, v.Addrs))
				changed = changed || now.Bridge != v.Bridge || now.Name != v.Name
			} else {
				gone = append(gone, v)
			}
		}
		if rest == nil {
			m.log.Info("cleared away an endpoint whose veth has gone", "pod", r.Pod.id().Key)
			errs = append(errs, m.release(r))
			continue
		}
		for _, v := range gone {
			errs = append(errs, m.datapath.Detach(v.Index))
		}
		if changed || gone != nil {
			errs = append(errs, m.setVeths(r.ID, rest))
		}
	}
	return errors.Join(errs...)
}

// setVeths changes a record's veths, under hooks.
func (m *Manager) setVeths(id string, veths []veth) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := *m.records[id]
	r.Veths = veths
	m.put(&r, m.podOf(&r))
	return m.commit()
}

// mend puts back lost hooks, and seeds the connections that they missed.
func (m *Manager) mend() error {
	var missed []*record
	for _, r := range m.snapshot() {
		m.mu.Lock()
		written := !slices.ContainsFunc(r.Veths, func(v veth) bool { return m.written.Endpoints[v.Index].Owner == 0 })
		learning := m.learning[r.ID]
		m.mu.Unlock()
		if !written {
			continue // a hook would drop everything
		}
		lost := m.unhooked(r)
		if lost != nil && !learning {
			// At once, since seeding takes a while and most flows are still known. takeOver reports a failure.
			if err := m.hook(r); err == nil {
				m.repaired(errors.Join(lost...))
			}
		}
		if lost != nil || learning || m.unseen {
			missed = append(missed, r)
		}
	}
	m.unseen = false
	return m.takeOver(missed)
}

func (m *Manager) repaired(cause error) {
	m.log.Warn("repaired a lost hook", "cause", cause)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.repairs++
}
