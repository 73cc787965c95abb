package fqdn

import (
	"maps"
	"slices"
	"time"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// A pod can have this many aliases, or its equal share of the node's if that is
// less. Past that, it keeps the half that it has used last.
const (
	podAliasLimit  = 1024
	nodeAliasLimit = 32768
)

// alias says that a name in a pod's rules led to a target, through one CNAME or a chain of them.
type alias struct {
	name, target string
	expiry       time.Time
}

// aliases has each pod's, the least recently used first. A client may cache a
// CNAME and look up only its target again, and that answer lacks the allowed name.
type aliases map[model.PodID][]alias

// put reports whether the alias now lasts longer. An earlier answer's TTL is never cut short.
func (all aliases) put(pod model.PodID, a alias) (extended bool) {
	list := all[pod]
	i := slices.IndexFunc(list, func(known alias) bool { return known.name == a.name && known.target == a.target })
	extended = i < 0 || a.expiry.After(list[i].expiry)
	if !extended {
		a = list[i]
	}
	if i >= 0 {
		list = slices.Delete(list, i, i+1)
	}
	all[pod] = append(list, a)
	return extended
}

// to returns, for each of a rule's domain names, the alias of target that lasts longest.
// Under a wildcard there can be hundreds, and each would multiply the pod's entries.
func (all aliases) to(pod model.PodID, target string, matching matcher, now time.Time) (found []alias) {
	longest := map[string]alias{}
	for _, a := range all[pod] {
		if a.target != target || !a.expiry.After(now) {
			continue
		}
		for _, domain := range matching(a.name) {
			if !a.expiry.Before(longest[domain].expiry) {
				longest[domain] = a
			}
		}
	}
	for _, domain := range slices.Sorted(maps.Keys(longest)) {
		if !slices.Contains(found, longest[domain]) {
			found = append(found, longest[domain])
		}
	}
	return found
}

// shrink keeps a pod within its limit, and reports whether it was past it.
func (all aliases) shrink(pod model.PodID) bool {
	list, limit := all[pod], min(podAliasLimit, nodeAliasLimit/max(len(all), 1))
	if len(list) <= limit {
		return false
	}
	all[pod] = slices.Clone(list[len(list)-limit/2:])
	return true
}

// expire removes the aliases whose time has come, and those past a pod's share.
func (all aliases) expire(now time.Time) {
	for pod, list := range all {
		all[pod] = slices.DeleteFunc(list, func(a alias) bool { return !a.expiry.After(now) })
		all.shrink(pod)
		if len(all[pod]) == 0 {
			delete(all, pod)
		}
	}
}
