package kube

import (
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/tools/cache"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// store receives one kind from a reflector, and queues what changes the model.
type store struct {
	kube      *Source
	kind      string
	converter *converter

	// These are written under kube.mu, and only for the reflector, which so may read them without.
	objects map[model.Key]model.Object
	faults  map[model.Key]string
	listed  bool
	outage  outage
}

// outage is a time for which something could not be had from the API server.
type outage struct {
	since time.Time
	cause string
}

// Transformer keeps a streaming list slim while the reflector collects it.
func (s *store) Transformer() cache.TransformFunc {
	return func(object any) (any, error) { return s.convert(object), nil }
}

// convert gives an unchanged object its present model, so that a second list
// neither doubles the memory nor has much to compare under the lock.
func (s *store) convert(object any) *entry {
	if e, ok := object.(*entry); ok {
		return e
	}
	e := s.converter.convert(object)
	if old := s.objects[e.key]; old.Equal(e.Object) {
		e.Object = old
	}
	return e
}

func (s *store) Add(object any) error { return s.Update(object) }

func (s *store) Update(object any) error {
	e := s.convert(object)
	s.kube.mu.Lock()
	defer s.kube.mu.Unlock()
	s.set(e)
	return nil
}

func (s *store) Delete(object any) error {
	gone, err := meta.Accessor(object)
	if err != nil {
		return err
	}
	return s.Update(&entry{key: model.Key{Namespace: gone.GetNamespace(), Name: gone.GetName()}})
}

func (s *store) Replace(objects []any, _ string) error {
	present := make(map[model.Key]bool, len(objects))
	var changed []*entry
	for _, object := range objects {
		e := s.convert(object)
		present[e.key] = true
		if e.Object != s.objects[e.key] {
			changed = append(changed, e)
		}
	}
	for key := range s.objects {
		if !present[key] {
			changed = append(changed, &entry{key: key})
		}
	}
	s.kube.mu.Lock()
	defer s.kube.mu.Unlock()
	for _, e := range changed {
		s.set(e)
	}
	s.listed = true
	s.kube.endOutage(&s.outage)
	signal(s.kube.queued)
	return nil
}

func (s *store) Resync() error { return nil }

func (s *store) set(e *entry) {
	id := model.ObjectID{Kind: s.kind, Key: e.key}
	old := s.objects[e.key]
	if e.Policy == nil || e.Policy.Fault == "" {
		delete(s.faults, e.key)
	} else if e.Policy.Fault != s.faults[e.key] || e.Policy.UID != old.Policy.UID {
		s.faults[e.key] = e.Policy.Fault
		s.kube.log.Warn("policy is not enforced as written", "policy", id.String(), "error", e.Policy.Fault)
		s.kube.Record(e.Policy.Warning(e.Policy.Fault))
	}
	if old == e.Object {
		return
	}
	if e.Object == (model.Object{}) {
		delete(s.objects, e.key)
		s.converter.forget(old.Pod)
	} else {
		s.objects[e.key] = e.Object
	}
	s.kube.next.update.Put(id, e.Object)
	signal(s.kube.queued)
}

// signal wakes whoever waits on c, now or next. c must have a buffer.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
