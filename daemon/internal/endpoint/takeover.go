package endpoint

import (
	"errors"
	"fmt"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/datapath"
	"github.com/latch-policy/latch/daemon/internal/podnet"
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
	tracker, err := podnet.NewTracker()
	if err != nil {
		return err
	}
	var errs []error
	for _, r := range records {
		path, found := paths[r.Veths[0].Netns]
		if !found {
			errs = append(errs, fmt.Errorf("pod %s may lose its open connections: its network namespace is not under --netns-dirs or /proc", r.Pod.id().Key))
			continue
		}
		addrs := r.addrs()
		connections, err := tracker.Connections(path, addrs)
		errs = append(errs, err)
		for _, c := range connections {
			q := datapath.Question{Egress: true, Peer: c.Far.Addr(), Port: c.Far.Port(), Protocol: c.Protocol}
			if !c.Outbound {
				q = datapath.Question{Peer: c.Remote.Addr(), Port: c.Local.Port(), Protocol: c.Protocol}
			}
			if slices.Contains(addrs, c.Far.Addr()) {
				q.Peer, q.Relation = c.Far.Addr(), datapath.Self
			} else if c.FromNode {
				q.Relation = datapath.FromNode
			}
			errs = append(errs, m.datapath.Seed(datapath.Tuple{Pod: r.Veths[0].Index, Local: c.Local, Remote: c.Remote, Protocol: c.Protocol}, q))
		}
	}
	return errors.Join(errs...)
}
