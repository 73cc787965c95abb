package kube

import (
	"cmp"
	"hash/maphash"
	"reflect"
	"slices"
	"sync"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// sharer has objects share what they have in common, which in a large cluster is most of them.
type sharer struct {
	mu      sync.Mutex
	strings map[string]string
	// These have one pod of each workload, and one policy of each name, for the next to share with.
	replicas map[uint64]*model.Pod
	policies map[string]*model.Policy
}

// maxShared bounds a sharer's strings, which start afresh when there are so many.
const maxShared = 1 << 15

func newSharer() *sharer {
	return &sharer{strings: map[string]string{}, replicas: map[uint64]*model.Pod{}, policies: map[string]*model.Policy{}}
}

// share takes an entry that nothing else has yet.
func (s *sharer) share(e *entry) {
	if e.Pod != nil {
		e.Pod = s.pod(e.Pod)
		e.key = e.Pod.Key
	} else if e.Policy != nil {
		s.policy(e.Policy)
	}
}

// replace forgets an object that has been deleted, or has left its workload.
func (s *sharer) replace(old, now model.Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old.Policy != nil && now.Policy == nil {
		delete(s.policies, old.Policy.Name)
	} else if old.Pod != nil && (now.Pod == nil || now.Pod.Workload != old.Pod.Workload) {
		if replica := s.replicas[workloadOf(old.Pod)]; replica != nil && replica.Key == old.Pod.Key {
			delete(s.replicas, workloadOf(old.Pod))
		}
	}
}

func (s *sharer) text(text string) string {
	if shared, ok := s.strings[text]; ok {
		return shared
	}
	if len(s.strings) >= maxShared {
		clear(s.strings)
	}
	s.strings[text] = text
	return text
}

var workloadSeed = maphash.MakeSeed()

func workloadOf(pod *model.Pod) uint64 {
	return maphash.Comparable(workloadSeed, [2]string{pod.Namespace, pod.Workload})
}

// packed copies a pod into two allocations, which take less memory than its four.
func packed(pod *model.Pod) *model.Pod {
	own := pod.Name + pod.UID
	pod.Name, pod.UID = own[:len(pod.Name)], own[len(pod.Name):]
	if len(pod.Claims) != 1 {
		return pod
	}
	both := &struct {
		pod    model.Pod
		claims [1]model.Claim
	}{*pod, [1]model.Claim(pod.Claims)}
	both.pod.Claims = both.claims[:]
	return &both.pod
}

func (s *sharer) pod(pod *model.Pod) *model.Pod {
	pod = packed(pod)
	s.mu.Lock()
	defer s.mu.Unlock()
	replica := cmp.Or(s.replicas[workloadOf(pod)], &model.Pod{})
	pod.Namespace, pod.Node = s.text(pod.Namespace), s.text(pod.Node)
	if pod.Labels == replica.Labels {
		pod.Labels = replica.Labels
	}
	if pod.Workload == replica.Workload {
		pod.Workload = replica.Workload
	}
	if slices.Equal(pod.Ports, replica.Ports) {
		pod.Ports = replica.Ports
	}
	if !pod.Terminating {
		s.replicas[workloadOf(pod)] = pod
	}
	return pod
}

// policy relies on a platform giving its namespaces policies of the same names, and much the same rules.
func (s *sharer) policy(p *model.Policy) {
	s.mu.Lock()
	like := cmp.Or(s.policies[p.Name], &model.Policy{})
	s.mu.Unlock() // a large policy is slow to compare
	for direction, side := range p.Sides {
		others := like.Sides[direction].Rules
		if reflect.DeepEqual(side.Rules, others) {
			p.Sides[direction].Rules = others
			continue
		}
		for i := range min(len(side.Rules), len(others)) {
			if reflect.DeepEqual(side.Rules[i].Peers, others[i].Peers) {
				side.Rules[i].Peers = others[i].Peers
			}
			if slices.Equal(side.Rules[i].Ports, others[i].Ports) {
				side.Rules[i].Ports = others[i].Ports
			}
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.policies[p.Name] = p
}
