package endpoint

import (
	"errors"
	"fmt"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
)

// takeOver hooks sandboxes that may have connections which no hook has seen.
// Those are seeded before, so that they never stall, and after, for the ones
// that opened meanwhile. Then the sandboxes that were learning are enforced.
func (m *Manager) takeOver(records []*record) error {
	if len(records) == 0 {
		return nil
	}
	paths := podnet.Locate(m.config.NetnsDirs)
	errs := []error{m.seed(records, paths)}
	for _, r := range records {
		if err := m.hook(r); err != nil && !errors.Is(err, datapath.ErrNoDevice) {
			errs = append(errs, fmt.Errorf("pod %s: %w", r.Pod.id().Key, err))
		}
	}
	errs = append(errs, m.seed(records, paths))

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range records {
		if m.learning[r.ID] {
			m.adopted++
			m.log.Warn("adopted a pod that was running unguarded", "pod", r.Pod.id().Key, "veth", r.Veths[0].Name)
		}
		delete(m.learning, r.ID)
	}
	return errors.Join(append(errs, m.commit())...)
}

func (m *Manager) seed(records []*record, paths map[int]string) error {
	var errs []error
	sockets := map[*record][]podnet.Socket{}
	for _, r := range records {
		err := fmt.Errorf("pod %s may lose its open connections: its network namespace is not under --netns-dirs or /proc", r.Pod.id().Key)
		if path, found := paths[r.Veths[0].Netns]; found {
			sockets[r], err = podnet.Sockets(path)
		}
		errs = append(errs, err)
	}
	tracker, err := podnet.NewTracker()
	if err != nil {
		return err
	}
	for _, r := range records {
		for _, c := range tracker.Connections(sockets[r], r.addrs()) {
			errs = append(errs, m.seedOne(r, c))
		}
	}
	return errors.Join(errs...)
}

func (m *Manager) seedOne(r *record, c podnet.Connection) error {
	tuple := datapath.Tuple{Pod: r.Veths[0].Index, Local: c.Local, Remote: c.Remote, Protocol: c.Protocol}
	// A socket shows only the Service's address. A flow that the hooks have just opened has the backend.
	if old, seen := m.datapath.Query(tuple); seen && c.Guessed && c.Outbound == old.Egress {
		return nil
	}
	q := datapath.Query{Egress: true, Peer: c.Far.Addr(), Port: c.Far.Port(), Protocol: c.Protocol}
	if !c.Outbound {
		q = datapath.Query{Peer: c.Remote.Addr(), Port: c.Local.Port(), Protocol: c.Protocol}
	}
	if slices.Contains(r.addrs(), c.Far.Addr()) {
		q.Peer, q.Relation = c.Far.Addr(), datapath.Self
	} else if c.FromNode {
		q.Relation = datapath.FromNode
	}
	return m.datapath.Seed(tuple, q)
}
