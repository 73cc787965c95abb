// Package cow has a copy-on-write map, so that a snapshot of a large cluster
// costs only what has changed since the last.
package cow

import (
	"hash/maphash"
	"iter"
	"maps"
)

// A Map is a trie over its keys' hashes, with small Go maps as leaves. A write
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
	entries  map[K]V
	children *[1 << bits]*node[K, V]
}

const (
	bits = 3
	mask = 1<<bits - 1
	// A Go map holds this many in 128 slots.
	leafSize = 112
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
	if n.children != nil {
		for hash := maphash.Comparable(seed, key); n.children != nil; hash >>= bits {
			n = n.children[hash&mask]
		}
	}
	value, ok = n.entries[key]
	return value, ok
}

// Get returns a key's value, or the zero value.
func (m *Map[K, V]) Get(key K) V {
	value, _ := m.Lookup(key)
	return value
}

// Set adds or replaces an entry.
func (m *Map[K, V]) Set(key K, value V) {
	entries := m.leaf(key)
	before := len(entries)
	entries[key] = value
	m.len += len(entries) - before
}

// Delete removes an entry, if it is there.
func (m *Map[K, V]) Delete(key K) {
	if _, ok := m.Lookup(key); !ok {
		return
	}
	delete(m.leaf(key), key)
	m.len--
	if m.len == 0 {
		m.root = nil
	}
}

// leaf returns the entries among which key belongs. They are m's alone, and have room.
func (m *Map[K, V]) leaf(key K) map[K]V {
	if m.owner == nil {
		m.owner = &owner{}
	}
	if m.root == nil {
		m.root = &node[K, V]{owner: m.owner, entries: map[K]V{}}
	}
	hash := maphash.Comparable(seed, key)
	for at, shift := &m.root, 0; ; shift += bits {
		n := *at
		if len(n.entries) >= leafSize && shift < 64 {
			n = m.split(n, shift)
		} else if n.owner != m.owner {
			n = &node[K, V]{owner: m.owner, entries: maps.Clone(n.entries), children: n.children}
			if n.children != nil {
				n.children = new(*n.children)
			}
		}
		*at = n
		if n.children == nil {
			return n.entries
		}
		at = &n.children[hash>>shift&mask]
	}
}

func (m *Map[K, V]) split(leaf *node[K, V], shift int) *node[K, V] {
	children := new([1 << bits]*node[K, V])
	for i := range children {
		children[i] = &node[K, V]{owner: m.owner, entries: map[K]V{}}
	}
	for key, value := range leaf.entries {
		children[maphash.Comparable(seed, key)>>shift&mask].entries[key] = value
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
	for key, value := range n.entries {
		if !yield(key, value) {
			return false
		}
	}
	return true
}
