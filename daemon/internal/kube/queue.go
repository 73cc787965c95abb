package kube

import (
	"cmp"
	"context"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// batch collects the stores' changes for one call of apply.
type batch struct {
	update  model.Update
	applied chan struct{}
}

func newBatch() *batch { return &batch{update: model.NewUpdate(), applied: make(chan struct{})} }

func (b *batch) empty() bool { return b.update.Empty() && len(b.update.Watched) == 0 }

// queue passes on a change to a store. The caller holds k.mu.
func (k *Source) queue(s *store, e *entry, old model.Object) {
	id, object := model.ObjectID{Kind: s.kind, Key: e.key}, e.Object
	switch {
	case s == k.services.all || s == k.services.slices:
		k.serviceChanged(old.Service, e.Service)
		return
	case s.kind == model.KindService:
		k.services.changes++
	case s.kind == model.KindPod:
		// A name can pass between nodes, and either source may be the first to say so.
		object.Pod = cmp.Or(k.ownPods.objects.get(e.key).Pod, k.stores[model.KindPod].objects.get(e.key).Pod)
		k.trackPod(e.key, object.Pod)
	case s.versions != nil:
		k.noteNames(old.Policy, e.Policy)
		if k.isHub() {
			k.next.update.Stored[id] = model.Stored{Version: model.VersionNumber(cmp.Or(e.version, s.watched)), Document: e.document}
		}
	}
	k.next.update.Put(id, object)
	signal(k.queued)
}

// deliver calls apply with each batch, until ctx ends.
func (k *Source) deliver(ctx context.Context, apply func(model.Update)) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.queued:
		}
		if b := k.take(); b != nil {
			// Callers of Flush hold the batch, and must not keep a large update alive.
			update := b.update
			b.update = model.Update{}
			apply(update)
			k.mu.Lock()
			k.synced, k.current = true, nil
			k.mu.Unlock()
			close(b.applied)
		}
	}
}

// take returns what to apply next, or nil.
func (k *Source) take() *batch {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.listed() || k.synced && k.next.empty() {
		return nil
	}
	k.current, k.next = k.next, newBatch()
	return k.current
}

func (k *Source) listed() bool {
	if k.synced || k.current != nil {
		return true
	}
	for kind, s := range k.stores {
		picked := kind == model.KindService && (k.services.watched() || len(k.services.named) == 0 && !k.isHub())
		if !s.listed && !picked {
			return false
		}
	}
	return k.hub == nil || k.ownPods.listed
}

// Flush implements model.Source. Until every kind is listed, there is nothing to apply.
func (k *Source) Flush(ctx context.Context) error {
	k.mu.Lock()
	last := k.current
	if k.listed() && !k.next.empty() {
		last = k.next
	}
	k.mu.Unlock()
	if last == nil {
		return nil
	}
	select {
	case <-last.applied:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
