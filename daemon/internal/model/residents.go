package model

import (
	"hash/maphash"
	"iter"
	"maps"
	"net/netip"
	"slices"
)

// Residents are one namespace's pods and sandboxes.
type Residents struct {
	pods      map[string]*Pod     // by name
	sandboxes map[string]*Sandbox // by id
	// filter is a Bloom filter of their labels, so that a selector for the whole
	// cluster can pass most namespaces by. edits counts since it was last made anew.
	filter []uint64
	edits  int
}

var filterSeed = maphash.MakeSeed()

// bitsFor returns the word of the filter that stands for a label, and its bits there.
func (r *Residents) bitsFor(key, value string) (word *uint64, bits uint64) {
	h := maphash.Comparable(filterSeed, [2]string{key, value})
	return &r.filter[int(h>>33)%len(r.filter)], 1<<(h>>4&63) | 1<<(h>>10&63) | 1<<(h>>16&63)
}

// MayHave reports false only if no pod here has the label.
func (r *Residents) MayHave(key, value string) bool {
	word, bits := r.bitsFor(key, value)
	return *word&bits == bits
}

func (r *Residents) note(pod *Pod) {
	for key, value := range pod.Labels {
		word, bits := r.bitsFor(key, value)
		*word |= bits
	}
}

// Claims yields each address that a pod or sandbox lists, whether or not it owns it.
func (r *Residents) Claims() iter.Seq2[*Pod, netip.Addr] {
	return func(yield func(*Pod, netip.Addr) bool) {
		for _, pod := range r.pods {
			for i := range pod.Claims {
				if !yield(pod, pod.Claims[i].Addr) {
					return
				}
			}
		}
		for _, sandbox := range r.sandboxes {
			for _, addr := range sandbox.Addrs {
				if !yield(sandbox.Pod, addr) {
					return
				}
			}
		}
	}
}

// Count returns how many pods and sandboxes there are.
func (r *Residents) Count() int { return len(r.pods) + len(r.sandboxes) }

func (r *Residents) clone() *Residents {
	return &Residents{maps.Clone(r.pods), maps.Clone(r.sandboxes), slices.Clone(r.filter), r.edits}
}

// nobody stands for a namespace without pods.
var nobody = &Residents{filter: []uint64{0}}

// Residents returns who lives in a namespace.
func (s *State) Residents(namespace string) *Residents {
	if r := s.residents[namespace]; r != nil {
		return r
	}
	return nobody
}

// Inhabited yields the namespaces that have pods or sandboxes, in no order.
func (s *State) Inhabited() iter.Seq2[string, *Residents] { return maps.All(s.residents) }

// CountInhabited returns how many namespaces Inhabited yields.
func (s *State) CountInhabited() int { return len(s.residents) }

// house lets edit change a namespace's residents. It brings in the pod arrival, or none.
func (s *State) house(namespace string, arrival *Pod, edit func(*Residents)) {
	r := s.residents[namespace]
	if r == nil {
		r = &Residents{pods: map[string]*Pod{}, sandboxes: map[string]*Sandbox{}}
		s.residents[namespace] = r
	}
	edit(r)
	count := r.Count()
	switch r.edits++; {
	case count == 0:
		delete(s.residents, namespace)
	case r.edits > 2*count || count > len(r.filter):
		r.filter, r.edits = make([]uint64, 16+2*count), 0
		for _, pod := range r.pods {
			r.note(pod)
		}
		for _, sandbox := range r.sandboxes {
			r.note(sandbox.Pod)
		}
	case arrival != nil:
		r.note(arrival)
	}
}
