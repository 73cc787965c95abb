package endpoint

import (
	"context"
	"maps"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Every ADD and change waits while another is compiled and written. So after a
// costly change a namespace rests, and has about a tenth of the daemon's time at most.
const (
	restFactor  = 9
	longestRest = 5 * time.Second
)

// A rest keeps back what makes a namespace's rules: its policies, its pods' new labels, and that a pod is pending.
type rest struct {
	model.Update
	over chan struct{}
}

// take enters an update in the model, except for what must wait, under mu.
func (m *Manager) take(update model.Update) {
	if len(m.resting) > 0 {
		update = m.keepBack(update)
	}
	m.enterUpdate(update)
}

func (m *Manager) enterUpdate(update model.Update) {
	m.state.Apply(update)
	for _, pod := range update.Pods {
		if m.state.HasSandbox(pod) {
			m.rememberPods(update)
			break
		}
	}
}

func (m *Manager) keepBack(update model.Update) model.Update {
	// A namespace's labels must not overtake its policies, nor wait on its tenant.
	for namespace := range update.Namespaces {
		m.endRest(namespace)
	}
	update.Pods, update.Policies = maps.Clone(update.Pods), maps.Clone(update.Policies)
	for key, policy := range update.Policies {
		if r := m.resting[key.Namespace]; r != nil {
			r.Policies[key] = policy
			delete(update.Policies, key)
		}
	}
	for key, pod := range update.Pods {
		r := m.resting[key.Namespace]
		if r == nil {
			continue
		}
		if held := r.Pods[key]; held != nil && !held.Same(pod) {
			// A sandbox must still get the last labels that its pod had.
			m.enterUpdate(model.Update{Pods: map[model.Key]*model.Pod{key: held}})
		}
		delete(r.Pods, key)
		if pod == nil {
			continue
		}
		// Addresses never wait: a pod that passed for a stranger would escape a Deny.
		old, meanwhile := m.state.Pod(key), *pod
		if pod.Same(old) {
			meanwhile.Labels = old.Labels
		}
		meanwhile.Pending = pod.Pending && pod.Same(old) && old.Pending
		if meanwhile.Pending != pod.Pending || !maps.Equal(meanwhile.Labels, pod.Labels) {
			r.Pods[key], update.Pods[key] = pod, &meanwhile
		}
	}
	return update
}

// endRest enters in the model what a namespace's rest kept back, under mu.
func (m *Manager) endRest(namespace string) {
	if r := m.resting[namespace]; r != nil {
		delete(m.resting, namespace)
		close(r.over)
		m.enterUpdate(r.Update)
	}
}

// wake ends a rest, if it still lasts, and brings the kernel up to date.
func (m *Manager) wake(namespace string, r *rest) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.resting[namespace] == r {
		m.endRest(namespace)
		_ = m.write(false) // noted, and tried again by check
	}
}

// awaitRest paces a namespace's ADDs too, but leaves each half of its time.
func (m *Manager) awaitRest(ctx context.Context, namespace string) {
	m.mu.Lock()
	r := m.resting[namespace]
	m.mu.Unlock()
	if r == nil {
		return
	}
	patience := longestRest
	if deadline, ok := ctx.Deadline(); ok {
		patience = time.Until(deadline) / 2
	}
	select {
	case <-r.over:
	case <-ctx.Done():
	case <-time.After(patience):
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
	for namespace, r := range resting {
		m.wake(namespace, r)
	}
	return nil
}

// forgetRests makes sure that no timer writes to the kernel once Run has returned.
func (m *Manager) forgetRests() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.resting = nil
}
