// Package cow has a copy-on-write map, so that a snapshot of a large cluster
// costs only what has changed since the last.
package cow

import (
	"hash/maphash"
	"iter"
	"slices"
)

// A Map is a trie over its keys' hashes, with short lists as leaves. A write
// copies the nodes on its path that a clone shares. The zero value is empty.
type Map[K comparable, V any] struct {
	root  *node[K, V]
	owner *owner // of the nodes that no clone shares; nil if there are none
	len   int
}

type owner struct{ _ byte } // values of size zero may have one address

// A node has entries or children.
type node[K comparable, V any] struct {
	owner    *owner
	children *[1 << bits]*node[K, V]
	entries  []entry[K, V]
	tags     [leafSize]uint8 // a byte of each entry's hash
}

type entry[K comparable, V any] struct {
	value V // first, since an empty last field is padded
	key   K
}

const (
	bits = 2
	mask = 1<<bits - 1
	// The first write after each snapshot copies a leaf, and smaller ones take more memory.
	leafSize = 64
)

var seed = maphash.MakeSeed()

// Len counts the entries.
func (m *Map[K, V]) Len() int { return m.len }

// Clone returns a copy in constant time. Any number of goroutines may read and
// clone a map that has not been written since it was cloned or made by Clone.
func (m *Map[K, V]) Clone() Map[K, V] {
	if m.owner != nil {
		m.owner = nil
	}
	return *m
}

// Fork is Clone for a map that will never be written again. It only reads m.
func (m *Map[K, V]) Fork() Map[K, V] { return Map[K, V]{root: m.root, len: m.len} }

// Lookup returns a key's value, and whether it has one.
func (m *Map[K, V]) Lookup(key K) (value V, ok bool) {
	n := m.root
	if n == nil {
		return value, false
	}
	hash := maphash.Comparable(seed, key)
	for rest := hash; n.children != nil; rest >>= bits {
		n = n.children[rest&mask]
	}
	if i := n.find(key, hash); i >= 0 {
		return n.entries[i].value, true
	}
	return value, false
}

func tag(hash uint64) uint8 { return uint8(hash >> 56) }

// find returns the index of a key in a leaf, or -1.
func (n *node[K, V]) find(key K, hash uint64) int {
	for i, t := range n.tags[:len(n.entries)] {
		if t == tag(hash) && n.entries[i].key == key {
			return i
		}
	}
	return -1
}

func (n *node[K, V]) add(e entry[K, V], hash uint64) {
	n.tags[len(n.entries)] = tag(hash)
	if len(n.entries) == cap(n.entries) {
		// Doubling, as append does, would leave a third of a large map unused.
		n.entries = append(slices.Grow([]entry[K, V](nil), len(n.entries)+1+len(n.entries)/8), n.entries...)
	}
	n.entries = append(n.entries, e)
}

// Get returns a key's value, or the zero value.
func (m *Map[K, V]) Get(key K) V {
	value, _ := m.Lookup(key)
	return value
}

// Set adds or replaces an entry.
func (m *Map[K, V]) Set(key K, value V) {
	hash := maphash.Comparable(seed, key)
	n := m.leaf(hash)
	if i := n.find(key, hash); i >= 0 {
		n.entries[i].value = value
		return
	}
	n.add(entry[K, V]{value, key}, hash)
	m.len++
}

// Delete removes an entry, if it is there.
func (m *Map[K, V]) Delete(key K) {
	if _, ok := m.Lookup(key); !ok {
		return
	}
	hash := maphash.Comparable(seed, key)
	n := m.leaf(hash)
	i := n.find(key, hash)
	copy(n.tags[i:], n.tags[i+1:])
	n.entries = slices.Delete(n.entries, i, i+1)
	m.len--
	if m.len == 0 {
		m.root = nil
	}
}

// leaf returns the leaf for a hash. It is m's alone, and has room.
func (m *Map[K, V]) leaf(hash uint64) *node[K, V] {
	if m.owner == nil {
		m.owner = &owner{}
	}
	if m.root == nil {
		m.root = &node[K, V]{owner: m.owner}
	}
	for at, shift := &m.root, 0; ; shift += bits {
		n := *at
		if len(n.entries) == leafSize {
			n = m.split(n, shift)
		} else if n.owner != m.owner {
			n = &node[K, V]{owner: m.owner, entries: slices.Clone(n.entries), tags: n.tags, children: n.children}
			if n.children != nil {
				n.children = new(*n.children)
			}
		}
		*at = n
		if n.children == nil {
			return n
		}
		at = &n.children[hash>>shift&mask]
	}
}

func (m *Map[K, V]) split(leaf *node[K, V], shift int) *node[K, V] {
	children := new([1 << bits]*node[K, V])
	for i := range children {
		children[i] = &node[K, V]{owner: m.owner}
	}
	for _, e := range leaf.entries {
		hash := maphash.Comparable(seed, e.key)
		children[hash>>shift&mask].add(e, hash)
	}
	return &node[K, V]{owner: m.owner, children: children}
}

// All yields the entries in no order. The map must not be written meanwhile.
func (m *Map[K, V]) All() iter.Seq2[K, V] {
	return func(yield func(K, V) bool) { m.root.walk(yield) }
}

// Keys is All for the keys alone.
func (m *Map[K, V]) Keys() iter.Seq[K] {
	return func(yield func(K) bool) { m.root.walk(func(key K, _ V) bool { return yield(key) }) }
}

// Values is All for the values alone.
func (m *Map[K, V]) Values() iter.Seq[V] {
	return func(yield func(V) bool) { m.root.walk(func(_ K, value V) bool { return yield(value) }) }
}

func (n *node[K, V]) walk(yield func(K, V) bool) bool {
	if n == nil {
		return true
	}
	if n.children != nil {
		for _, child := range n.children {
			if !child.walk(yield) {
				return false
			}
		}
	}
	for _, e := range n.entries {
		if !yield(e.key, e.value) {
			return false
		}
	}
	return true
}
