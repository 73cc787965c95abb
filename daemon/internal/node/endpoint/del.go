package endpoint

import (
	"context"
	"errors"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// Del forgets an attachment, and with its last one, the sandbox. The veth and the pod's
// processes may still be there, so the programs stay on it, and drop everything until it goes.
func (c CNI) Del(ctx context.Context, at reconcile.Attachment) error {
	return c.detach(ctx, at.ContainerID, func(a reconcile.Attachment) bool { return a == at })
}

// GC does the same for the attachments of a network that are not valid.
func (c CNI) GC(ctx context.Context, network string, valid []reconcile.Attachment) error {
	gone := func(a reconcile.Attachment) bool { return a.Network == network && !slices.Contains(valid, a) }
	var errs []error
	for _, s := range c.Loop.Snapshot().Sandboxes {
		if slices.ContainsFunc(s.Attachments, gone) {
			errs = append(errs, c.detach(ctx, s.ID, gone))
		}
	}
	return errors.Join(errs...)
}

func (c CNI) detach(ctx context.Context, id string, gone func(reconcile.Attachment) bool) error {
	s := c.Loop.Snapshot().Sandboxes.Get(id)
	if s == nil {
		return nil
	}
	lock := c.lockOf(s)
	lock.Lock()
	defer lock.Unlock()
	defer c.Store.Save()
	return c.Loop.Edit(context.WithoutCancel(ctx), func(e *reconcile.Editor) {
		s := e.Get(id)
		if s == nil || !slices.ContainsFunc(s.Attachments, gone) {
			return
		}
		s = s.Copy()
		s.Attachments = slices.DeleteFunc(slices.Clone(s.Attachments), gone)
		if len(s.Attachments) > 0 {
			e.Put(s)
		} else {
			c.remove(e, s)
		}
	})
}

func (n *Node) remove(e *reconcile.Editor, s *reconcile.Sandbox) {
	n.departed.add(s.Pod.ID())
	e.Remove(s.ID)
}
