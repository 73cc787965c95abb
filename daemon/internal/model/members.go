package model

import (
	"hash/maphash"
	"iter"
	"net/netip"

	"github.com/latch-policy/latch/daemon/internal/cow"
)

// Members are one namespace's pods and sandboxes.
type Members struct {
	generation *generation
	pods       cow.Map[string, *Pod]     // by name
	sandboxes  cow.Map[string, *Sandbox] // by id
	// filter is a Bloom filter of their labels, so that a selector for the whole
	// cluster can skip most namespaces. Clones share it, since bits are only added.
	filter []uint64
	edits  int // since the filter was built
}

var filterSeed = maphash.MakeSeed()

// bitsFor returns the word of the filter that stands for a label, and its bits there.
func (m *Members) bitsFor(key, value string) (word *uint64, bits uint64) {
	h := maphash.Comparable(filterSeed, [2]string{key, value})
	return &m.filter[int(h>>33)%len(m.filter)], 1<<(h>>4&63) | 1<<(h>>10&63) | 1<<(h>>16&63)
}

// MayHave reports false only if no pod here has the label. Unlike the other
// methods, it must not run while a clone of the state is being changed.
func (m *Members) MayHave(key, value string) bool {
	word, bits := m.bitsFor(key, value)
	return *word&bits == bits
}

func (m *Members) addToFilter(pod *Pod) {
	for key, value := range pod.Labels.All() {
		word, bits := m.bitsFor(key, value)
		*word |= bits
	}
}

// Claims yields each address that a pod or sandbox lists, whether or not it owns it.
func (m *Members) Claims() iter.Seq2[*Pod, netip.Addr] {
	return func(yield func(*Pod, netip.Addr) bool) {
		for pod := range m.pods.Values() {
			for i := range pod.Claims {
				if !yield(pod, pod.Claims[i].Addr) {
					return
				}
			}
		}
		for sandbox := range m.sandboxes.Values() {
			for _, addr := range sandbox.Addrs {
				if !yield(sandbox.Pod, addr) {
					return
				}
			}
		}
	}
}

// Count returns how many pods and sandboxes there are.
func (m *Members) Count() int { return m.pods.Len() + m.sandboxes.Len() }

var noMembers = &Members{filter: []uint64{0}}

// Members returns a namespace's pods and sandboxes.
func (s *State) Members(namespace string) *Members {
	if m := s.members.Get(namespace); m != nil {
		return m
	}
	return noMembers
}

// AllMembers yields the namespaces that have pods or sandboxes, in no order.
func (s *State) AllMembers() iter.Seq2[string, *Members] { return s.members.All() }

// CountNamespacesWithPods returns how many namespaces AllMembers yields.
func (s *State) CountNamespacesWithPods() int { return s.members.Len() }

// editMembers lets edit change a namespace's members. added is the pod that it adds, if any.
func (s *State) editMembers(namespace string, added *Pod, edit func(*Members)) {
	m := s.members.Get(namespace)
	switch {
	case m == nil:
		m = &Members{generation: s.current()}
		s.members.Set(namespace, m)
	case m.generation != s.current():
		m = &Members{s.current(), m.pods.Fork(), m.sandboxes.Fork(), m.filter, m.edits}
		s.members.Set(namespace, m)
	}
	edit(m)
	m.edits++
	switch count := m.Count(); {
	case count == 0:
		s.members.Delete(namespace)
	case m.edits > 2*count || count > len(m.filter):
		m.filter, m.edits = make([]uint64, 16+2*count), 0
		for pod := range m.pods.Values() {
			m.addToFilter(pod)
		}
		for sandbox := range m.sandboxes.Values() {
			m.addToFilter(sandbox.Pod)
		}
	case added != nil:
		m.addToFilter(added)
	}
}
