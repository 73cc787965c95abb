package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// scope is what one direct read covers: a Namespace, a namespace's policies
// of one kind, or all policies of a cluster-wide kind.
type scope struct{ kind, namespace string }

func scopeOf(kind string, key model.Key) scope {
	if kind == model.KindNamespace {
		return scope{kind, key.Name}
	}
	return scope{kind, key.Namespace}
}

func (sc scope) String() string {
	switch plural := strings.TrimSuffix(sc.kind, "y") + "ies"; {
	case sc.kind == model.KindNamespace:
		return "Namespace " + sc.namespace
	case sc.namespace != "":
		return "the " + plural + " of " + sc.namespace
	default:
		return "the " + plural
	}
}

func (sc scope) contains(key model.Key) bool { return scopeOf(sc.kind, key) == sc }

// listing is a scope as it was at one resource version.
type listing struct {
	version string
	// entries have no Object if only their metadata was read.
	entries map[model.Key]*entry
}

// read brings a scope up to date by a consistent list. It lists metadata, and
// whole objects only if one has a version that the store lacks.
func (s *store) read(ctx context.Context, sc scope) error {
	s.kube.mu.Lock()
	known, r := cmp.Or(s.readAt[sc], s.watched), s.resource
	s.kube.mu.Unlock()
	if r == nil {
		var err error
		r, err = s.kube.client.find(ctx, s.kind, sc.namespace)
		if err != nil {
			return err
		}
		if r == nil {
			return s.noteAbsentCRD()
		}
		s.kube.mu.Lock()
		s.resource = r
		s.kube.mu.Unlock()
	}
	for _, metadataOnly := range []bool{true, false} {
		l, err := s.list(ctx, r.narrow(sc, metadataOnly))
		if apierrors.IsNotFound(err) && slices.Contains(customKinds, s.kind) {
			return s.noteAbsentCRD()
		}
		if err != nil {
			return err
		}
		// This also refuses a version that is no number, without which nothing can be ordered.
		order, err := resourceversion.CompareResourceVersion(l.version, cmp.Or(known, l.version))
		if err != nil {
			return err
		}
		if order < 0 {
			s.kube.relistAll(fmt.Errorf("resource versions went back from %s to %s, as after an etcd restore", known, l.version))
			known = ""
		}
		if s.kind == model.KindLatchPolicy && !metadataOnly {
			var policies []*model.Policy
			for _, e := range l.entries {
				policies = append(policies, e.Policy)
			}
			s.kube.readServices(ctx, policies...)
		}
		if s.merge(sc, l) {
			return nil
		}
	}
	return errors.New("the API server sent only metadata")
}

func (s *store) list(ctx context.Context, r resource) (l listing, err error) {
	l.entries = map[model.Key]*entry{}
	l.version, err = r.list(ctx, func(object runtime.Object) {
		var e *entry
		if partial, ok := object.(*metav1.PartialObjectMetadata); ok {
			e = newEntry(partial)
		} else {
			e = s.convert(object)
		}
		l.entries[e.key] = e
	})
	return l, err
}

// merge makes the store no older than a listing. It returns false, and changes
// nothing, if that takes objects of which the listing has only the metadata.
func (s *store) merge(sc scope, l listing) bool {
	s.kube.mu.Lock()
	defer s.kube.mu.Unlock()
	if atLeast(s.watched, l.version) {
		return true
	}
	for key, e := range l.entries {
		s.see(e.version)
		if e.Object != (model.Object{}) {
			continue
		}
		if e.version != s.versions[key] {
			return false
		}
		e.Object = s.objects.get(key)
	}
	s.replace(l.entries, sc.contains)
	s.readAt[sc] = l.version
	signal(s.crdSeen) // the watch may not have found the CRD yet
	return true
}

var errCRDRemoved = errors.New("their CRD was removed or has changed its version")

// noteAbsentCRD fails unless the store agrees. "Not found" has no resource version
// to order it among the watch's events, so only a new list can settle the matter.
func (s *store) noteAbsentCRD() error {
	s.kube.mu.Lock()
	defer s.kube.mu.Unlock()
	if s.resource == nil && s.objects.len() == 0 {
		return nil
	}
	if s.resource != nil {
		s.resource = nil
		s.relist(errCRDRemoved)
	}
	return errCRDRemoved
}

func (k *Source) relistAll(cause error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.hub != nil {
		k.ownPods.relist(cause)
	}
	for kind, s := range k.stores {
		if kind != model.KindService {
			s.relist(cause)
		}
	}
	k.services.all.stopWatch()
	k.services.slices.stopWatch()
}
