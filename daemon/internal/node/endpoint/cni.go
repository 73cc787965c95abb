package endpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/datapath"
	"github.com/latch-policy/latch/daemon/internal/node/podnet"
)

// What can go wrong with a CNI call, besides the errors of podnet.
var (
	ErrNotReady          = errors.New("latchd is not ready")
	ErrUnknownPod        = errors.New("pod not known")
	ErrTransient         = errors.New("try again")
	ErrUnknownAttachment = errors.New("attachment not known")
)

// fetchInterval is how often an ADD asks again for a pod that is not there.
const fetchInterval = 250 * time.Millisecond

// Add guards the sandbox in netns, and returns once its pod's policy is in the
// kernel. It waits for the pod as long as ctx allows.
func (m *Manager) Add(ctx context.Context, at Attachment, netns string, id model.PodID) error {
	network, err := podnet.Inspect(netns)
	if err != nil {
		return err
	}
	primary := slices.IndexFunc(network.Interfaces, func(i podnet.Interface) bool { return i.Name == at.Ifname })
	if err := guardable(network); err != nil {
		return err
	}
	if primary < 0 {
		return fmt.Errorf("%w: %s has no veth %q that leads to the node; latch must come after the primary CNI in the chain",
			podnet.ErrUnenforceable, netns, at.Ifname)
	}
	pod, err := m.awaitPod(ctx, id)
	if err != nil {
		return err
	}

	r := &record{
		ID: at.ContainerID, Since: time.Now(), Attachments: []Attachment{at},
		Veths: recordVeths(network.Interfaces), Publish: network.Interfaces[primary].Addrs,
	}
	if err := m.add(ctx, r, pod); err != nil {
		return err
	}
	// Worth a short wait: the pod's first connection to another node depends on it.
	ctx, cancel := context.WithTimeout(ctx, publishWait)
	defer cancel()
	if err := m.publish(ctx, r.ID); err != nil {
		m.log.Warn("other nodes will learn the pod's addresses late", "pod", pod.Key, "error", err)
	}
	return nil
}

func guardable(network *podnet.Network) error {
	errs := slices.Clone(network.Unguardable)
	for _, i := range network.Interfaces {
		if err := datapath.CheckPath(i.Veth.Index); err != nil {
			errs = append(errs, fmt.Errorf("%w: %s in %s: %w", podnet.ErrUnenforceable, i.Name, network.Path, err))
		}
	}
	return errors.Join(errs...)
}

func (m *Manager) add(ctx context.Context, r *record, pod *model.Pod) error {
	m.hooks.Lock()
	defer m.hooks.Unlock()
	// The runtime has given up, and its DEL may have come and gone.
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("%w: %w", ErrNotReady, err)
	}
	if err := m.hookVerdict(); err != nil {
		return fmt.Errorf("%w: %w", ErrNotReady, err)
	}
	// While this waited, the sandbox may have gone and another taken its index and address.
	for _, v := range r.Veths {
		if now, err := podnet.VethAt(v.Index); err != nil || !v.is(recordVeth(now, nil)) {
			return errors.Join(fmt.Errorf("%w: the sandbox's veth %s has gone", ErrTransient, v.Name), err)
		}
	}
	old := m.record(r.ID)
	if old != nil && old.has(r.Veths[0].Index) {
		at := r.Attachments[0]
		others := slices.DeleteFunc(slices.Clone(old.Attachments), func(a Attachment) bool { return a == at })
		r.Since, r.Attachments = old.Since, append(others, at)
		// The pod's addresses are those of its first network, and are published once.
		if len(others) > 0 || slices.Equal(r.addrs(), old.addrs()) {
			r.Publish = old.Publish
		}
	} else if old != nil {
		if err := m.release(old); err != nil {
			return err
		}
	}

	m.mu.Lock()
	displaced := m.holders(r.Veths)
	// Only here can nothing more be kept back before the commit.
	m.endRest(pod.Namespace)
	m.put(r, pod)
	err := m.commit()
	m.mu.Unlock()
	if err == nil {
		err = m.hook(r)
	}
	if err != nil {
		// Otherwise a pod that does not fit would hold up everyone's changes.
		_ = m.release(r, displaced...) // check clears away what is left
	}
	return err
}

// holders returns the records that have any of these very veths, under mu.
func (m *Manager) holders(veths []veth) (records []*record) {
	for _, r := range m.records {
		if slices.ContainsFunc(r.Veths, func(v veth) bool { return slices.ContainsFunc(veths, v.is) }) {
			records = append(records, r)
		}
	}
	return records
}

// awaitPod returns the pod from the model, or else from the source itself.
func (m *Manager) awaitPod(ctx context.Context, id model.PodID) (*model.Pod, error) {
	if err := m.source.Flush(ctx); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotReady, err)
	}
	select {
	case <-m.ready:
	case <-ctx.Done():
		if err := m.Ready(); err != nil {
			return nil, err
		}
	}
	m.awaitRest(ctx, id.Namespace)
	// A manifest need not have a UID, nor a runtime give one.
	wanted := func(pod *model.Pod) bool {
		return pod != nil && (pod.UID == id.UID || pod.UID == "" || id.UID == "")
	}
	cause := errors.New("there was no time to ask")
	for ctx.Err() == nil {
		pod, err := m.source.Fetch(ctx, id)
		switch {
		case err != nil && ctx.Err() != nil: // the last cause says more
		case err != nil:
			cause = err
		case pod == nil:
			cause = errors.New("it has no such pod")
		case !wanted(pod):
			cause = fmt.Errorf("its pod of that name has UID %s, not %s", pod.UID, id.UID)
		case pod.HostNetwork:
			return nil, fmt.Errorf("%w: pod %s is on the host's network", podnet.ErrUnenforceable, id.Key)
		default:
			return pod, nil
		}
		m.log.Debug("ADD waits for its pod", "pod", id.Key, "cause", cause)
		select {
		case <-ctx.Done():
		case <-time.After(fetchInterval):
		}
	}
	return nil, fmt.Errorf("%w: %s: looked in %s: %w", ErrUnknownPod, id.Key, m.source.Status().Name, cause)
}

// Del forgets an attachment, and with its last one, the sandbox.
func (m *Manager) Del(at Attachment) error {
	m.hooks.Lock()
	defer m.hooks.Unlock()
	if r := m.record(at.ContainerID); r != nil {
		return m.detach(r, func(a Attachment) bool { return a == at })
	}
	return nil
}

// GC forgets the attachments of a network that are not valid.
func (m *Manager) GC(network string, valid []Attachment) error {
	m.hooks.Lock()
	defer m.hooks.Unlock()
	var errs []error
	for _, r := range m.snapshot() {
		errs = append(errs, m.detach(r, func(a Attachment) bool { return a.Network == network && !slices.Contains(valid, a) }))
	}
	return errors.Join(errs...)
}

func (m *Manager) detach(r *record, gone func(Attachment) bool) error {
	rest := slices.DeleteFunc(slices.Clone(r.Attachments), gone)
	switch len(rest) {
	case len(r.Attachments):
		return nil
	case 0:
		return m.release(r)
	default:
		m.edit(r.ID, func(r *record) { r.Attachments = rest })
		return nil
	}
}

// Check fails unless an attachment is guarded by the present policy. A sandbox
// that was adopted has no attachments, and goes by its namespace.
func (m *Manager) Check(at Attachment, netns string) error {
	if err := m.Ready(); err != nil {
		return err
	}
	m.hooks.Lock()
	defer m.hooks.Unlock()
	r := m.record(at.ContainerID)
	if r == nil || !slices.Contains(r.Attachments, at) {
		r = m.adoptedAt(netns, at.Ifname)
	}
	if r == nil {
		return fmt.Errorf("%w: %s of container %s on network %s", ErrUnknownAttachment, at.Ifname, at.ContainerID, at.Network)
	}
	errs := m.unhooked(r)
	m.mu.Lock()
	defer m.mu.Unlock()
	// A runtime may take a failure to be for good, and the next check may mend any of these.
	if err := errors.Join(append(errs, m.problems["policy"], m.problems["verdict"])...); err != nil {
		return fmt.Errorf("%w: %w", ErrTransient, err)
	}
	return nil
}

func (m *Manager) adoptedAt(netns, ifname string) *record {
	network, err := podnet.Inspect(netns)
	if err != nil {
		return nil
	}
	named := slices.DeleteFunc(network.Interfaces, func(i podnet.Interface) bool { return i.Name != ifname })
	m.mu.Lock()
	defer m.mu.Unlock()
	if held := m.holders(recordVeths(named)); held != nil && held[0].Adopted {
		return held[0]
	}
	return nil
}

func (m *Manager) unhooked(r *record) (errs []error) {
	for _, v := range r.Veths {
		if !m.datapath.Attached(v.Index) {
			errs = append(errs, fmt.Errorf("a hook is missing from %s of pod %s", v.Name, r.Pod.id().Key))
		}
	}
	return errs
}
