package kube

import (
	"context"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/tools/cache"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// store holds one kind, as a reflector and direct reads deliver it, and queues what changes the model.
type store struct {
	kube      *Source
	kind      string
	converter *converter

	// The rest is protected by kube.mu.
	objects map[model.Key]model.Object
	faults  map[model.Key]string
	listed  bool
	outage  outage
	// resource is nil while the kind's CRD is not known to exist.
	resource *resource
	// stopWatch ends the present list and watch, after which another begins.
	stopWatch context.CancelFunc
	// watched is the resource version up to which the watch has delivered everything.
	watched string
	// readAt has the resource version of each scope that a direct read has taken past the watch.
	readAt map[scope]string
	// versions has each object's resource version. It is nil for kinds that are not read directly.
	versions map[model.Key]string
}

func newStore(k *Source, kind string) *store {
	s := &store{
		kube: k, kind: kind, converter: newConverter(),
		objects: map[model.Key]model.Object{}, faults: map[model.Key]string{}, readAt: map[scope]string{},
	}
	if kind != model.KindPod && kind != model.KindNode {
		s.versions = map[model.Key]string{}
	}
	return s
}

// outage is a time for which something could not be had from the API server.
type outage struct {
	since time.Time
	cause string
}

// atLeast reports whether both are resource versions, and a is not the older.
func atLeast(a, b string) bool {
	order, err := resourceversion.CompareResourceVersion(a, b)
	return err == nil && order >= 0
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
	s.kube.mu.Lock()
	old := s.objects[e.key]
	s.kube.mu.Unlock()
	if old.Equal(e.Object) {
		e.Object = old
	}
	return e
}

func (s *store) Add(object any) error { return s.Update(object) }

func (s *store) Update(object any) error {
	e := s.convert(object)
	s.kube.mu.Lock()
	defer s.kube.mu.Unlock()
	if !atLeast(s.readAt[scopeOf(s.kind, e.key)], e.version) {
		s.set(e)
	}
	s.advance(e.version)
	return nil
}

func (s *store) Delete(object any) error {
	gone, err := meta.Accessor(object)
	if err != nil {
		return err
	}
	return s.Update(newEntry(gone))
}

// Bookmark implements cache.ReflectorBookmarkStore.
func (s *store) Bookmark(version string) error {
	s.kube.mu.Lock()
	defer s.kube.mu.Unlock()
	s.advance(version)
	return nil
}

// Replace takes a list, except for the scopes that were read at a later version.
func (s *store) Replace(objects []any, version string) error {
	entries := make(map[model.Key]*entry, len(objects))
	for _, object := range objects {
		e := s.convert(object)
		entries[e.key] = e
	}
	s.kube.mu.Lock()
	defer s.kube.mu.Unlock()
	s.advance(version)
	s.replace(entries, func(key model.Key) bool { return s.readAt[scopeOf(s.kind, key)] == "" })
	s.listed = true
	s.kube.endOutage(&s.outage)
	signal(s.kube.queued)
	return nil
}

func (s *store) Resync() error { return nil }

// beginList precedes each list. A list is a consistent read, so it overrules
// the direct reads before it, even if an etcd restore has made its version lower.
func (s *store) beginList() {
	s.kube.mu.Lock()
	defer s.kube.mu.Unlock()
	clear(s.readAt)
}

// The methods below are called with kube.mu held.

func (s *store) advance(version string) {
	s.watched = version
	maps.DeleteFunc(s.readAt, func(_ scope, read string) bool { return atLeast(version, read) })
}

// relist abandons a watch that can no longer be trusted.
func (s *store) relist(cause error) {
	s.kube.beginOutage(&s.outage, time.Now(), cause)
	s.watched = ""
	s.stopWatch()
}

// replace makes the objects whose keys are within a part of the store equal to entries.
func (s *store) replace(entries map[model.Key]*entry, within func(model.Key) bool) {
	for key := range s.objects {
		if within(key) && entries[key] == nil {
			s.set(&entry{key: key})
		}
	}
	for key, e := range entries {
		if within(key) {
			s.set(e)
		}
	}
}

func (s *store) set(e *entry) {
	id := model.ObjectID{Kind: s.kind, Key: e.key}
	old := s.objects[e.key]
	if e.Object == (model.Object{}) {
		delete(s.objects, e.key)
		delete(s.versions, e.key)
		s.converter.forget(old.Pod)
	} else {
		s.objects[e.key] = e.Object
		if s.versions != nil {
			s.versions[e.key] = e.version
		}
	}
	if old == e.Object {
		return
	}
	if e.Policy == nil || e.Policy.Fault == "" {
		delete(s.faults, e.key)
	} else if e.Policy.Fault != s.faults[e.key] || e.Policy.UID != old.Policy.UID {
		s.faults[e.key] = e.Policy.Fault
		s.kube.log.Warn("policy is not enforced as written", "policy", id.String(), "error", e.Policy.Fault)
		s.kube.Record(e.Policy.Warning(e.Policy.Fault))
	}
	if s.kind == model.KindPod {
		s.kube.trackPod(e.key, e.Pod)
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
