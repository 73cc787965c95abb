package endpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// publishWait is how long an ADD waits for other nodes to be told. After that it goes on behind.
const publishWait = time.Second

// publish tells other nodes a sandbox's addresses, unless that has been done or is under way.
func (m *Manager) publish(ctx context.Context, id string) error {
	m.mu.Lock()
	r, sandbox := m.records[id], m.state.Sandbox(id)
	if r == nil || sandbox == nil || len(r.Publish) == 0 || m.telling[id] {
		m.mu.Unlock()
		return nil
	}
	m.telling[id] = true
	m.mu.Unlock()
	defer func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.telling, id)
	}()
	if err := m.source.Publish(ctx, sandbox.Pod, model.PodStatus{State: model.Enforced}, r.Publish); err != nil {
		return fmt.Errorf("publish the addresses of %s: %w", sandbox.Pod.Key, err)
	}
	m.edit(id, func(now *record) {
		if slices.Equal(now.Publish, r.Publish) {
			now.Publish = nil
		}
	})
	return nil
}

// publishAll catches up on what failed or was adopted. A readiness gate may be waiting for it.
func (m *Manager) publishAll(ctx context.Context) {
	// Under hooks, no sandbox is half set up.
	m.hooks.Lock()
	records := m.snapshot()
	m.hooks.Unlock()

	ctx, cancel := context.WithTimeout(ctx, 10*publishWait)
	defer cancel()
	var errs []error
	for _, r := range records {
		m.mu.Lock()
		pod := m.state.Pod(r.Pod.id().Key)
		exists := pod != nil && pod.ID() == r.Pod.id() && m.problems["policy"] == nil
		m.mu.Unlock()
		if exists && len(r.Publish) > 0 && ctx.Err() == nil && m.unhooked(r) == nil {
			errs = append(errs, m.publish(ctx, r.ID))
		}
	}
	m.Note("publish", errors.Join(errs...))
}
