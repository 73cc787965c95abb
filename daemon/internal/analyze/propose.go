package analyze

import (
	"fmt"
	"maps"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/cluster"
)

// Proposal is a change that has not been made.
type Proposal struct {
	// Objects are added, or replace their namesakes.
	Objects cluster.Update
	// Delete names policies to remove.
	Delete []cluster.Key
	// Prune removes the policies that Objects lacks, of these namespaces or with none of the whole cluster.
	Prune      bool
	Namespaces []string
}

// After returns what s would be after the change. A workload's template gives
// its labels and ports to the pods that it has, which keep their addresses.
func (p Proposal) After(s *cluster.State) (*cluster.State, error) {
	u := p.Objects
	u.Pods, u.Policies = map[cluster.Key]*cluster.Pod{}, map[cluster.Key]*cluster.Policy{}
	for old := range s.Policies() {
		if p.Prune && (Options{Namespaces: p.Namespaces}).covers(old.Namespace) {
			u.Policies[old.Key] = nil
		}
	}
	maps.Copy(u.Policies, p.Objects.Policies)
	for _, key := range p.Delete {
		if s.Policy(key) == nil {
			return nil, fmt.Errorf("there is no policy %q to delete", key)
		}
		u.Policies[key] = nil
	}

	existing := podsByWorkload(s)
	for _, pod := range p.Objects.Pods {
		described := pod.UID == "" && len(pod.Claims) == 0
		if replicas := existing[workloadKey(pod)]; described && len(replicas) > 0 {
			for _, old := range replicas {
				u.Pods[old.Key] = restyled(old, pod)
			}
			continue
		}
		added := *pod
		for described && pod.Workload != "" && s.Pod(added.Key) != nil && s.Pod(added.Key).Workload != pod.Workload {
			added.Name += ".new"
		}
		u.Pods[added.Key] = &added
	}
	after := s.Clone()
	after.Apply(u)
	return after, nil
}

func restyled(old, template *cluster.Pod) *cluster.Pod {
	pod := *old
	pod.Labels, pod.Ports, pod.HostNetwork = labels.Set{}, template.Ports, template.HostNetwork
	for key, value := range old.Labels {
		if controllerLabels[key] {
			pod.Labels[key] = value
		}
	}
	maps.Copy(pod.Labels, template.Labels)
	return &pod
}
