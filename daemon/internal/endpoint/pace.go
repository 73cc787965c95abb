package endpoint

import (
	"context"
	"maps"
	"time"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// Every ADD and change waits while another is compiled and written. So after a
// costly change a namespace rests, and has about a tenth of the daemon's time at most.
const (
	restFactor  = 9
	longestRest = 5 * time.Second
)

// A rest keeps back what makes a namespace's rules: its policies, and the labels of its pods here.
type rest struct {
	cluster.Update
	timer *time.Timer
}

// take applies an update, except for what must wait, under mu.
func (m *Manager) take(update cluster.Update) {
	if len(m.resting) > 0 {
		update = m.keepBack(update)
	}
	began := time.Now()
	m.state.Apply(update)
	for _, pod := range update.Pods {
		if m.state.HasSandbox(pod) {
			m.rememberPods(update)
			break
		}
	}
	_ = m.write(false) // noted, and tried again by check
	for _, namespace := range m.compiler.Costly() {
		if m.resting[namespace] == nil {
			m.resting[namespace] = &rest{
				cluster.Update{Pods: map[cluster.Key]*cluster.Pod{}, Policies: map[cluster.Key]*cluster.Policy{}},
				time.AfterFunc(min(restFactor*time.Since(began), longestRest), func() { m.wake(namespace) }),
			}
		}
	}
}

func (m *Manager) keepBack(update cluster.Update) cluster.Update {
	update.Pods, update.Policies = maps.Clone(update.Pods), maps.Clone(update.Policies)
	for key, policy := range update.Policies {
		if r := m.resting[key.Namespace]; r != nil {
			r.Policies[key] = policy
			delete(update.Policies, key)
		}
	}
	for key, pod := range update.Pods {
		if r := m.resting[key.Namespace]; r != nil && m.state.HasSandbox(pod) {
			r.Pods[key] = pod
			delete(update.Pods, key)
		} else if r != nil && r.Pods[key] != nil {
			// Its sandbox must still get the last labels that the pod had.
			m.state.Apply(cluster.Update{Pods: map[cluster.Key]*cluster.Pod{key: r.Pods[key]}})
			m.rememberPods(cluster.Update{Pods: map[cluster.Key]*cluster.Pod{key: r.Pods[key]}})
			delete(r.Pods, key)
		}
	}
	return update
}

// wake ends a namespace's rest, and applies what was kept back.
func (m *Manager) wake(namespace string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if r := m.resting[namespace]; r != nil {
		r.timer.Stop()
		delete(m.resting, namespace)
		m.take(r.Update)
	}
}

// Flush returns once every change that has reached this machine has been applied.
func (m *Manager) Flush(ctx context.Context) error {
	if err := m.source.Flush(ctx); err != nil {
		return err
	}
	m.mu.Lock()
	resting := maps.Clone(m.resting)
	m.mu.Unlock()
	for namespace := range resting {
		m.wake(namespace)
	}
	return nil
}

// forgetRests makes sure that no timer writes to the kernel once Run has returned.
func (m *Manager) forgetRests() {
	m.mu.Lock()
	defer m.mu.Unlock()
	clear(m.resting)
}
