package kube

import (
	"context"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/tools/cache"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// store holds one kind, as a reflector or the hub's feed, and direct reads, deliver it, and queues what changes the model.
type store struct {
	kube   *Source
	kind   string
	sharer *sharer

	// The rest is protected by kube.mu.
	block   []entry
	objects objects
	faults  map[model.Key]string
	listed  bool
	outage  outage
	// resource is nil while the kind's CRD is not known to exist.
	resource *resource
	// stopWatch ends the present list and watch, after which another begins.
	stopWatch context.CancelFunc
	// watched is the resource version up to which the watch has delivered everything.
	watched string
	// seen is the version of the latest change that is known from any source.
	seen uint64
	// readAt has the resource version of each scope that a direct read has taken past the watch.
	// overruled has those of them that came before the list which is under way.
	readAt, overruled map[scope]string
	// crdSeen wakes the follower of a kind whose CRD was absent.
	crdSeen chan struct{}
	// versions has each object's resource version. It is nil for kinds that are not read directly.
	versions map[model.Key]string
}

func newStore(k *Source, kind string) *store {
	s := &store{
		kube: k, kind: kind, sharer: newSharer(),
		objects: newObjects(), faults: map[model.Key]string{}, readAt: map[scope]string{},
		stopWatch: func() {}, crdSeen: make(chan struct{}, 1),
	}
	if kind == model.KindNamespace || slices.Contains(model.PolicyKinds, kind) {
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

func (s *store) convert(object any) *entry {
	if e, ok := object.(*entry); ok {
		return e
	}
	e := convert(s.kind, object)
	if s.kube.isHub() {
		e.document = documentOf(object)
	}
	return s.keep(e)
}

// keep returns what the store is to keep of a new entry. It gives an unchanged object its present
// model, so that a second list neither doubles the memory nor has much to compare under the lock.
func (s *store) keep(e *entry) *entry {
	k := s.kube
	switch {
	case e.Pod == nil:
	case k.isHub() || e.Pod.Node != k.node:
		e.Pod.ForgetLocalState()
	case k.hub != nil && s != k.ownPods:
		e.Object = model.Object{}
	}
	s.sharer.share(e)
	k.mu.Lock()
	old := s.objects.get(e.key)
	// Allocated singly, a list's entries would leave gaps among the objects that outlast them.
	if len(s.block) == cap(s.block) {
		s.block = make([]entry, 0, 128)
	}
	s.block = append(s.block, *e)
	e = &s.block[len(s.block)-1]
	k.mu.Unlock()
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
	if s.kind == model.KindLatchPolicy && s.kube.synced && !s.kube.services.watched() {
		// The watches of Services start only with the first policy that names one.
		s.kube.mu.Unlock()
		s.kube.readServices(context.Background(), e.Policy)
		s.kube.mu.Lock()
	}
	s.takeChange(e, e.version)
	s.see(e.version)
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
	entries := make([]*entry, len(objects))
	for i, object := range objects {
		entries[i] = s.convert(object)
	}
	k := s.kube
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(s.readAt, func(sc scope, read string) bool { return s.overruled[sc] == read })
	s.seen = min(s.seen, model.VersionNumber(version))
	s.takeList(entries, version)
	s.listed = true
	if s == k.services.all || s == k.services.slices {
		k.pickAllServices()
	} else if k.isHub() {
		k.next.update.Listed[s.kind] = true
	}
	k.endOutage(&s.outage)
	signal(k.queued)
	return nil
}

func (s *store) Resync() error { return nil }

// beginList precedes each list. A list is a consistent read, so it overrules
// the direct reads before it, even if an etcd restore has made its version lower.
func (s *store) beginList() {
	s.kube.mu.Lock()
	defer s.kube.mu.Unlock()
	s.overruled = maps.Clone(s.readAt)
}

// The methods below are called with kube.mu held.

// takeChange takes an object as it is at a version.
func (s *store) takeChange(e *entry, version string) {
	if !atLeast(s.readAt[scopeOf(s.kind, e.key)], version) {
		s.set(e)
	}
}

func (s *store) takeList(list []*entry, version string) {
	entries := make(map[model.Key]*entry, len(list))
	for _, e := range list {
		entries[e.key] = e
		s.see(e.version)
	}
	s.advance(version)
	s.replace(entries, func(key model.Key) bool { return s.readAt[scopeOf(s.kind, key)] == "" })
}

// see notes the version of a change, which no replica that feeds the daemon may lack for long.
func (s *store) see(version string) {
	if fed := s.kube.stores[s.kind]; fed != nil && s.kind != model.KindService {
		fed.seen = max(fed.seen, model.VersionNumber(version))
	}
}

func (s *store) advance(version string) {
	k := s.kube
	if version != s.watched && s == k.stores[s.kind] && (s.versions != nil || k.isHub()) {
		k.next.update.Watched[s.kind] = model.VersionNumber(version)
		signal(k.queued)
	}
	s.watched = version
	maps.DeleteFunc(s.readAt, func(_ scope, read string) bool { return atLeast(version, read) })
}

// relist abandons a watch that can no longer be trusted.
func (s *store) relist(cause error) {
	s.kube.beginOutage(&s.outage, time.Now(), cause)
	s.watched, s.seen = "", 0
	clear(s.readAt)
	s.stopWatch()
}

// replace makes the objects whose keys are within a part of the store equal to entries.
func (s *store) replace(entries map[model.Key]*entry, within func(model.Key) bool) {
	for key := range s.objects.all() {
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
	old := s.objects.get(e.key)
	restamped := s.kube.isHub() && s.versions[e.key] != "" && s.versions[e.key] != e.version
	s.objects.set(e.key, e.Object)
	s.sharer.replace(old, e.Object)
	if e.Object == (model.Object{}) {
		delete(s.versions, e.key)
	} else if s.versions != nil {
		s.versions[e.key] = e.version
	}
	if old == e.Object && !restamped {
		return
	}
	if e.Policy == nil || e.Policy.Fault == "" {
		delete(s.faults, e.key)
	} else if e.Policy.Fault != s.faults[e.key] || e.Policy.UID != old.Policy.UID {
		s.faults[e.key] = e.Policy.Fault
		s.kube.log.Warn("policy is not enforced as written", "policy", id.String(), "error", e.Policy.Fault)
		s.kube.Record(e.Policy.Warning(e.Policy.Fault))
	}
	s.kube.queue(s, e, old)
}

// signal wakes whoever waits on c, now or next. c must have a buffer.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
