package analyze

import (
	"fmt"
	"maps"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// Proposal is a change that has not been made.
type Proposal struct {
	// Objects are added, or replace those of the same name.
	Objects model.Update
	// Delete names policies to remove.
	Delete []model.ObjectID
	// Prune removes the policies that Objects lacks: those in Namespaces, or all if that is empty.
	Prune      bool
	Namespaces []string
}

// After returns what s would be after the change. A workload's template gives
// its labels and ports to the pods that it has, which keep their addresses.
func (p Proposal) After(s *model.State) (*model.State, error) {
	u := p.Objects
	u.Pods, u.Policies = map[model.Key]*model.Pod{}, map[model.ObjectID]*model.Policy{}
	for old := range s.Policies() {
		if p.Prune && (Options{Namespaces: p.Namespaces}).covers(old.Namespace) {
			u.Policies[old.ObjectID()] = nil
		}
	}
	maps.Copy(u.Policies, p.Objects.Policies)
	for _, id := range p.Delete {
		if s.Policy(id) == nil {
			return nil, fmt.Errorf("there is no policy %q to delete", id.Key)
		}
		u.Policies[id] = nil
	}
	u.Services, u.Origins = map[model.Key]*model.Service{}, map[model.ObjectID]*model.Origin{}
	for key, svc := range p.Objects.Services {
		u.Services[key] = svc.Over(s.Service(key))
	}
	maps.Copy(u.Origins, p.Objects.Origins)
	put := func(pod *model.Pod, proposed model.Key) {
		u.Pods[pod.Key] = pod
		u.Origins[model.ObjectID{Kind: model.KindPod, Key: pod.Key}] = p.Objects.Origins[model.ObjectID{Kind: model.KindPod, Key: proposed}]
	}

	existing := podsByWorkload(s)
	for _, pod := range p.Objects.Pods {
		described := pod.UID == "" && len(pod.Claims) == 0
		newOrdinal := pod.Labels.Has(appsv1.StatefulSetPodNameLabel) && s.Pod(pod.Key) == nil
		if replicas := existing[workloadKey(pod)]; described && !newOrdinal && len(replicas) > 0 {
			for _, old := range replicas {
				put(withTemplate(old, pod), pod.Key)
			}
			continue
		}
		added := *pod
		for described && pod.Workload != "" && s.Pod(added.Key) != nil && s.Pod(added.Key).Workload != pod.Workload {
			added.Name += ".new"
		}
		put(&added, pod.Key)
	}
	after := s.Clone()
	after.Apply(u)
	return after, nil
}

func withTemplate(old, template *model.Pod) *model.Pod {
	pod := *old
	pod.Labels, pod.Ports, pod.HostNetwork = template.Labels, template.Ports, template.HostNetwork
	// A StatefulSet's template is one of its pods, and has that pod's name among its labels.
	for key, value := range old.Labels.All() {
		if explain.ControllerLabels[key] {
			pod.Labels = pod.Labels.With(labels.Set{key: value})
		}
	}
	return &pod
}
