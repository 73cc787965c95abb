package reconcile

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// Sandboxes is a read-only list of sandboxes, in the order of their pods' names.
type Sandboxes []*Sandbox

func compareSandboxes(a, b *Sandbox) int {
	return cmp.Or(a.Pod.Compare(b.Pod.Key), cmp.Compare(a.Pod.UID, b.Pod.UID), cmp.Compare(a.ID, b.ID))
}

// Find returns the first sandbox that matches, or nil.
func (all Sandboxes) Find(match func(*Sandbox) bool) *Sandbox {
	if i := slices.IndexFunc(all, match); i >= 0 {
		return all[i]
	}
	return nil
}

// Get returns the sandbox with an ID, or nil.
func (all Sandboxes) Get(id string) *Sandbox {
	return all.Find(func(s *Sandbox) bool { return s.ID == id })
}

// Holding returns the sandbox that has the interface with an index, or nil.
func (all Sandboxes) Holding(index int) *Sandbox {
	return all.Find(func(s *Sandbox) bool { return s.Has(index) })
}

// At returns the sandbox that has an address, or nil. Of two, the older is on its way out.
func (all Sandboxes) At(addr netip.Addr) (newest *Sandbox) {
	for _, s := range all {
		if _, has := s.InterfaceWith(addr); has && (newest == nil || s.Since.After(newest.Since)) {
			newest = s
		}
	}
	return newest
}

// Editor changes the node's sandboxes. It may be used only inside the function that is given it.
type Editor struct {
	state     *model.State
	sandboxes Sandboxes // replaced at each change, since snapshots share it
	changed   bool
}

// Get returns the sandbox with an ID, or nil.
func (e *Editor) Get(id string) *Sandbox { return e.sandboxes.Get(id) }

// Holding returns the sandbox that has the interface with an index, or nil.
func (e *Editor) Holding(index int) *Sandbox { return e.sandboxes.Holding(index) }

// Put adds or replaces a sandbox, and removes those that it displaces.
func (e *Editor) Put(s *Sandbox) {
	for _, other := range e.sandboxes {
		if other.ID != s.ID && s.displaces(other) {
			e.Remove(other.ID)
		}
	}
	s = s.Copy()
	if latest := e.state.Pod(s.Pod.Key); latest.Same(s.Pod) {
		s.Pod = latest
	} else if old := e.Get(s.ID); old != nil && old.Pod.Same(s.Pod) {
		s.Pod = old.Pod
	}
	// A link-local address says nothing about who has it.
	addrs := slices.DeleteFunc(s.Addrs(), netip.Addr.IsLinkLocalUnicast)
	if known := e.state.Sandbox(s.ID); known == nil || known.Pod != s.Pod || !known.Since.Equal(s.Since) || !slices.Equal(known.Addrs, addrs) {
		e.state.SetSandbox(s.ID, &model.Sandbox{Pod: s.Pod, Addrs: addrs, Since: s.Since})
	}
	others := e.without(s.ID)
	at, _ := slices.BinarySearchFunc(others, s, compareSandboxes)
	e.sandboxes, e.changed = slices.Insert(others, at, s), true
}

// Replace is Put, unless the sandbox has been removed or displaced since it was read.
func (e *Editor) Replace(s *Sandbox) {
	if e.Get(s.ID) != nil {
		e.Put(s)
	}
}

// Remove forgets a sandbox, if it is there. Programs that are still on its veths then drop everything.
func (e *Editor) Remove(id string) {
	if e.Get(id) != nil {
		e.state.SetSandbox(id, nil)
		e.sandboxes, e.changed = e.without(id), true
	}
}

func (e *Editor) without(id string) Sandboxes {
	return slices.DeleteFunc(slices.Clone(e.sandboxes), func(s *Sandbox) bool { return s.ID == id })
}

// apply makes a change from the source, and gives each sandbox its pod's new version.
func (e *Editor) apply(update model.Update) {
	e.state.Apply(update)
	for _, s := range e.sandboxes {
		if _, relabelled := update.Namespaces[s.Pod.Namespace]; relabelled {
			e.changed = true
		}
		if pod := update.Pods[s.Pod.Key]; pod.Same(s.Pod) {
			e.Put(s)
		}
	}
}
