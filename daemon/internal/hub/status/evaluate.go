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

const (
	// maxEntries and maxNamed bound a PolicyStatus.
	maxEntries, maxNamed = 1000, 10
)

// node is one that must have a policy before that counts as enforced.
type node struct {
	name  string
	ready bool
	*daemon
}

// view is the nodes at one instant, arranged so that a policy which is in force costs no look at each.
type view struct {
	all []node
	// lowest has each kind's lowest version on any node.
	lowest map[string]uint64
	// troubled has the nodes that enforce some policy other than as written.
	troubled []node
	// behind has, by kind, the nodes that lack the replica's own version. It is filled on demand.
	behind map[string][]node
	latest map[string]uint64
}

var unheard = &daemon{}

// view is called with t.mu held, and is good until that is released.
func (t *Tracker) view() *view {
	v := &view{lowest: maps.Clone(t.watched), behind: map[string][]node{}, latest: t.watched}
	members := t.members()
	v.all = make([]node, 0, len(members))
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
		if n.unenforced != nil || len(n.degraded) > 0 {
			v.troubled = append(v.troubled, n)
		}
	}
	return v
}

// lacking returns the nodes whose kernel may not have a version of a kind.
func (v *view) lacking(kind string, version uint64) (nodes []node) {
	behind, known := v.behind[kind]
	if !known {
		for _, n := range v.all {
			if held := n.versions[kind]; held < v.latest[kind] {
				behind, v.lowest[kind] = append(behind, n), min(v.lowest[kind], held)
			}
		}
		v.behind[kind] = behind
	}
	if version <= v.lowest[kind] {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(behind), func(n node) bool { return n.versions[kind] >= version })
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
	var nodes []node
	// A kernel keeps what it has, so what was once on every node stays there while a daemon or the leader restarts.
	wasEnforced := stored.State == v1alpha1.PolicyEnforced && stored.UID == e.UID && model.VersionNumber(stored.ResourceVersion) >= p.since
	if !wasEnforced {
		nodes = v.lacking(id.Kind, p.since)
	}
	if !wasEnforced || model.VersionNumber(s.stored.Status.NamespaceVersion) < s.since {
		nodes = append(nodes, v.lacking(model.KindNamespace, s.since)...)
	}
	cause := node.delay
	if len(nodes) > 0 {
		e.State = v1alpha1.PolicyPending
	}
	// A node's complaint counts only once the node has this version, since it may be about an earlier one.
	degradation := func(n node) *hubv1.Cause { return n.degradation(id, e) }
	troubled := slices.DeleteFunc(slices.Clone(v.troubled), func(n node) bool { return degradation(n) == nil || n.versions[id.Kind] < p.since })
	if len(troubled) > 0 {
		e.State, nodes, cause = v1alpha1.PolicyDegraded, troubled, degradation
	}
	slices.SortFunc(nodes, func(a, b node) int { return cmp.Compare(a.name, b.name) })
	nodes = slices.Compact(nodes)
	e.NodeCount = int64(len(nodes))
	for _, n := range nodes[:min(len(nodes), maxNamed)] {
		e.Nodes = append(e.Nodes, v1alpha1.NodeCause{Name: n.name, Reason: cause(n).Reason, Message: cause(n).Message})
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

// degradation says why a node does not enforce a policy as written, or is nil.
func (n node) degradation(id model.ObjectID, e v1alpha1.PolicyEntry) *hubv1.Cause {
	switch {
	case e.Deleted != nil:
		return nil
	case n.unenforced != nil && (n.unenforced.Reason != hubv1.ReasonNodeAudit || !e.Audit):
		return n.unenforced
	}
	return cmp.Or(n.degraded[id], n.degraded[model.ObjectID{Key: model.Key{Namespace: id.Namespace}}])
}
