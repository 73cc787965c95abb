package compile

import (
	"iter"
	"net/netip"

	"github.com/latch-policy/latch/daemon/internal/cow"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/tables"
)

// binding is a tables.Binding that also says which identity an overflow peer is due.
type binding struct {
	group *group
	owner tables.Owner
	pod   *model.Pod // nil for a node
}

func (b binding) compiled() tables.Binding {
	switch {
	case b.group == nil:
		return tables.Binding{}
	case b.group.overflow:
		return tables.Binding{Identity: tables.Overflow, Owner: b.owner}
	}
	return tables.Binding{Identity: b.group.id, Owner: b.owner}
}

type bindingTable = cow.Map[model.Packed, binding]

// bindings keeps the addresses by their owners' namespace, and the nodes' under "". A selector's
// addresses are found namespace by namespace, and in one map each would be several cache misses.
type bindings struct {
	tables cow.Map[string, bindingTable]
	edited map[string]*bindingTable // in place of those tables, until the next snapshot
	count  int
}

func namespaceOf(pod *model.Pod) string {
	if pod == nil {
		return ""
	}
	return pod.Namespace
}

// get returns an address's binding, if that is to a pod of the namespace.
func (b *bindings) get(namespace string, addr netip.Addr) binding {
	if table := b.edited[namespace]; table != nil {
		return table.Get(model.Pack(addr))
	}
	table := b.tables.Get(namespace)
	return table.Get(model.Pack(addr))
}

// of returns the binding of an address that has been bound since the state last changed.
func (b *bindings) of(state *model.State, addr netip.Addr) binding {
	return b.get(namespaceOf(state.Owner(addr).Pod), addr)
}

func (b *bindings) edit(pod *model.Pod) *bindingTable {
	namespace := namespaceOf(pod)
	table := b.edited[namespace]
	if table == nil {
		table = new(b.tables.Get(namespace))
		b.edited[namespace] = table
	}
	return table
}

func (b *bindings) replace(addr netip.Addr, before, now binding) {
	if before.group != nil {
		b.count--
		if now.group == nil || namespaceOf(before.pod) != namespaceOf(now.pod) {
			b.edit(before.pod).Delete(model.Pack(addr))
		}
	}
	if now.group != nil {
		b.count++
		b.edit(now.pod).Set(model.Pack(addr), now)
	}
}

// snapshot returns a copy, in a time that follows the edits since the last.
func (b *bindings) snapshot() bindings {
	for namespace, table := range b.edited {
		if table.Len() == 0 {
			b.tables.Delete(namespace)
		} else {
			b.tables.Set(namespace, table.Clone())
		}
	}
	b.edited = map[string]*bindingTable{}
	return bindings{tables: b.tables.Clone(), count: b.count}
}

// all is for a snapshot.
func (b bindings) all() iter.Seq2[model.Packed, binding] {
	return func(yield func(model.Packed, binding) bool) {
		for table := range b.tables.Values() {
			for packed, bound := range table.All() {
				if !yield(packed, bound) {
					return
				}
			}
		}
	}
}
