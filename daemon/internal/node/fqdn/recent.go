package fqdn

import (
	"maps"
	"net/netip"
	"slices"
	"sync"

	"k8s.io/utils/lru"

	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/node/reconcile"
)

// recentPerPod is how many addresses keep their name for a pod's flow records.
const recentPerPod = 256

// recent has the name that each pod last asked for and got an address, whether or not a rule has it. It allows nothing.
type recent struct {
	mu   sync.Mutex
	pods map[model.PodID]*lru.Cache
}

func (r *recent) note(sandboxes reconcile.Sandboxes, pod model.PodID, answer records) {
	if len(answer.bindings) == 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pods[pod] == nil {
		maps.DeleteFunc(r.pods, func(id model.PodID, _ *lru.Cache) bool {
			return !slices.ContainsFunc(sandboxes, func(s *reconcile.Sandbox) bool { return s.Pod.ID() == id })
		})
		r.pods[pod] = lru.New(recentPerPod)
	}
	for _, b := range answer.bindings {
		r.pods[pod].Add(b.addr, answer.question)
	}
}

// NameOf returns the name that a pod has resolved to an address, or "".
func (c *Cache) NameOf(pod model.PodID, addr netip.Addr) string {
	c.recent.mu.Lock()
	names := c.recent.pods[pod]
	c.recent.mu.Unlock()
	if names != nil {
		if name, found := names.Get(addr); found {
			return name.(string)
		}
	}
	// The rules' names outlast a restart.
	c.mu.Lock()
	defer c.mu.Unlock()
	if learned := c.entries.names(pod, addr); learned != nil {
		return slices.Concat(learned.Fresh, learned.Expired)[0]
	}
	return ""
}
