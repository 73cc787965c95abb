package status

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/types"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// A PolicyStatus has at most maxEntries policies, and names at most maxNamed nodes for each.
const maxEntries, maxNamed = 1000, 10

// node is one that must have a policy before that counts as enforced.
type node struct {
	name  string
	ready bool
	*daemon
}

// view is the nodes at one instant, arranged so that evaluating a policy need not visit each node.
type view struct {
	all []node
	// classes is by kind, and filled on demand. Nearly all nodes are in one or two.
	classes map[string]map[class]*tally
	// degraded has the nodes that complain of a policy, or of a namespace's.
	degraded map[model.ObjectID][]node
}

// A class of nodes agrees about every policy of a kind, unless one of them complains of that policy.
type class struct {
	version, namespaceVersion uint64
	audits, disabled          bool
}

// tally counts nodes, and keeps the first few by name.
type tally struct {
	count int
	first []node
}

func (t *tally) add(count int, nodes ...node) {
	t.count += count
	for _, n := range nodes {
		if i, _ := slices.BinarySearchFunc(t.first, n, func(a, b node) int { return cmp.Compare(a.name, b.name) }); i < maxNamed {
			t.first = slices.Insert(t.first[:min(len(t.first), maxNamed-1)], i, n)
		}
	}
}

var unheard = &daemon{}

// view is called with t.mu held, and is good until that is released.
func (t *Tracker) view() *view {
	members := t.members()
	v := &view{all: make([]node, 0, len(members)), classes: map[string]map[class]*tally{}, degraded: map[model.ObjectID][]node{}}
	for name, ready := range members {
		v.all = append(v.all, node{name, ready, cmp.Or(t.daemons[name], unheard)})
	}
	for name, d := range t.daemons {
		if _, member := members[name]; member {
			continue
		}
		if d.session != nil {
			v.all = append(v.all, node{name, true, d})
		} else {
			delete(t.daemons, name)
		}
	}
	for _, n := range v.all {
		for id := range n.degraded {
			v.degraded[id] = append(v.degraded[id], n)
		}
	}
	return v
}

func (n node) class(kind string) class {
	audits := n.unenforced.GetReason() == hubv1.ReasonNodeAudit
	return class{n.versions[kind], n.versions[model.KindNamespace], audits, n.unenforced != nil && !audits}
}

// ignores reports whether such nodes do not enforce a policy, whatever their kernels hold.
func (c class) ignores(e v1alpha1.PolicyEntry) bool { return c.disabled || c.audits && !e.Audit }

func (v *view) classesOf(kind string) map[class]*tally {
	if v.classes[kind] == nil {
		classes := map[class]*tally{}
		for _, n := range v.all {
			c := n.class(kind)
			if classes[c] == nil {
				classes[c] = &tally{}
			}
			classes[c].add(1, n)
		}
		v.classes[kind] = classes
	}
	return v.classes[kind]
}

// list returns what a scope's PolicyStatus should hold.
func (v *view) list(s *scope) v1alpha1.PolicyList {
	stored := s.storedEntries()
	s.forgetDeletions(func(id model.ObjectID) bool { return stored[id].State != v1alpha1.PolicyPending })
	list := v1alpha1.PolicyList{ClusterPolicies: s.covered}
	if s.version != 0 {
		list.NamespaceVersion = strconv.FormatUint(s.version, 10)
	}
	ids := slices.SortedFunc(maps.Keys(s.policies), func(a, b model.ObjectID) int { return cmp.Compare(s.policies[b].version, s.policies[a].version) })
	for i, id := range ids {
		e := v.entry(s, id, stored[id])
		if e.Deleted == nil {
			list.Total++
			if e.State == v1alpha1.PolicyEnforced {
				list.Enforced++
			}
		}
		if i < maxEntries {
			list.Policies = append(list.Policies, e)
		} else {
			list.Omitted++
		}
	}
	slices.SortFunc(list.Policies, func(a, b v1alpha1.PolicyEntry) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Name, b.Name))
	})
	return list
}

func (s *scope) storedEntries() map[model.ObjectID]v1alpha1.PolicyEntry {
	entries := map[model.ObjectID]v1alpha1.PolicyEntry{}
	if s.stored != nil {
		for _, e := range s.stored.Status.Policies {
			entries[s.idOf(e)] = e
		}
	}
	return entries
}

func (s *scope) idOf(e v1alpha1.PolicyEntry) model.ObjectID {
	return model.ObjectID{Kind: e.Kind, Key: model.Key{Namespace: s.namespace, Name: e.Name}}
}

func (v *view) entry(s *scope, id model.ObjectID, stored v1alpha1.PolicyEntry) v1alpha1.PolicyEntry {
	p := s.policies[id]
	e := v1alpha1.PolicyEntry{
		Kind: id.Kind, Name: id.Name, UID: types.UID(p.uid), Generation: p.generation, ResourceVersion: strconv.FormatUint(p.version, 10),
		Deleted: p.deleted, Audit: p.deleted == nil && (p.audit || model.IsAudit(s.labels)), State: v1alpha1.PolicyEnforced,
	}
	// A kernel keeps what it has, so what was once on every node stays there while a daemon or the leader restarts.
	wasEnforced := stored.State == v1alpha1.PolicyEnforced && stored.UID == e.UID && model.VersionNumber(stored.ResourceVersion) >= p.since
	relabelled := !wasEnforced || model.VersionNumber(s.stored.Status.NamespaceVersion) < s.since
	var lacking, troubled tally
	for c, nodes := range v.classesOf(id.Kind) {
		if !wasEnforced && c.version < p.since || relabelled && c.namespaceVersion < s.since {
			lacking.add(nodes.count, nodes.first...)
		}
		if c.ignores(e) && c.version >= p.since {
			troubled.add(nodes.count, nodes.first...)
		}
	}
	// A node's complaint counts only once the node has this version, since it may be about an earlier one.
	wholeNamespace := model.ObjectID{Key: model.Key{Namespace: id.Namespace}}
	for _, n := range slices.Concat(v.degraded[id], v.degraded[wholeNamespace]) {
		if c := n.class(id.Kind); !c.ignores(e) && c.version >= p.since {
			troubled.add(1, n)
		}
	}
	blamed, cause := lacking, node.delay
	switch {
	case troubled.count > 0 && e.Deleted == nil:
		e.State, blamed = v1alpha1.PolicyDegraded, troubled
		cause = func(n node) *hubv1.Cause {
			if n.class(id.Kind).ignores(e) {
				return n.unenforced
			}
			return cmp.Or(n.degraded[id], n.degraded[wholeNamespace])
		}
	case lacking.count > 0:
		e.State = v1alpha1.PolicyPending
	}
	e.NodeCount = int64(blamed.count)
	for _, n := range blamed.first {
		e.Nodes = append(e.Nodes, v1alpha1.NodeCause{Name: n.name, Reason: cause(n).GetReason(), Message: cause(n).GetMessage()})
	}
	return e
}

var behind = &hubv1.Cause{Reason: "Behind", Message: "its daemon has yet to confirm this version"}

// delay says why a node lacks a version.
func (n node) delay() *hubv1.Cause {
	if !n.connected() {
		return absence(n.ready)
	}
	return cmp.Or(n.stalled, behind)
}
