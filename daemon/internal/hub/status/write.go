package status

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/crd"
	"github.com/latch-policy/latch/daemon/internal/model"
)

const (
	// The leader looks at the urgent scopes after each acknowledgement, within a limit, and at all of them now and then.
	minLookInterval, sweepInterval = 20 * time.Millisecond, 2 * time.Second
	// pendingAfter spares a change that reaches every node promptly a second write.
	pendingAfter = time.Second
	urgentFor    = time.Minute
	// newLeaderGrace lets the daemons find a new leader before it says that they are missing.
	newLeaderGrace = 5 * time.Second
	writeTimeout   = 10 * time.Second
	maxWrites      = 16 // at once
	// backgroundRate limits the writes that no change of policy has caused, such as after a node is disabled.
	backgroundRate = 25
)

var logFailure = rate.Sometimes{Interval: time.Minute}

// Lead keeps the PolicyStatuses and conditions up to date until ctx ends.
// members returns the nodes that should have a daemon, and whether each is ready.
func (t *Tracker) Lead(ctx context.Context, members func() map[string]bool) {
	var tasks sync.WaitGroup
	defer t.stepDown()
	defer tasks.Wait()
	t.mu.Lock()
	t.members = members
	t.mu.Unlock()
	informer := t.statuses.Follow(t.noteStored)
	tasks.Go(func() { informer.RunWithContext(ctx) })
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return
	}
	w := &writer{Tracker: t, elected: time.Now(), tasks: &tasks, background: rate.NewLimiter(backgroundRate, 4*backgroundRate), turns: make(chan struct{}, maxWrites)}
	sweep := time.NewTicker(sweepInterval)
	defer sweep.Stop()
	for all := true; ctx.Err() == nil; time.Sleep(minLookInterval) {
		w.look(ctx, all)
		all = false
		select {
		case <-t.wake:
		case <-sweep.C:
			all = true
		case <-ctx.Done():
		}
	}
}

func (t *Tracker) stepDown() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.members = nil
	clear(t.daemons)
	for _, s := range t.scopes {
		s.stored = nil
		clear(s.conditions) // another leader may change them
	}
	t.states.Reset()
	t.silent.Set(0)
}

// nameOf returns where a scope's PolicyStatus is.
func (t *Tracker) nameOf(s *scope) model.Key {
	if s.namespace == "" {
		return model.Key{Namespace: t.namespace, Name: v1alpha1.ClusterStatusName}
	}
	return model.Key{Namespace: s.namespace, Name: v1alpha1.NamespaceStatusName}
}

func (t *Tracker) noteStored(stored *v1alpha1.PolicyStatus, deleted bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.scopes[stored.Namespace]
	if stored.Name == v1alpha1.ClusterStatusName {
		s = t.scope("")
	}
	switch {
	case s == nil || t.nameOf(s) != model.Key{Namespace: stored.Namespace, Name: stored.Name}:
	case deleted:
		if s.stored != nil && s.stored.UID == stored.UID {
			s.stored = nil
		}
	case s.stored == nil:
		s.stored = stored
		// These were deleted before this replica started.
		for id, e := range s.storedEntries() {
			if _, known := s.policies[id]; !known && t.watched[id.Kind] >= model.VersionNumber(e.ResourceVersion) {
				version := t.watched[id.Kind]
				if e.Deleted != nil {
					version = model.VersionNumber(e.ResourceVersion)
				}
				s.policies[id] = policy{versions: versions{version, version}, deleted: cmp.Or(e.Deleted, new(metav1.Now().Rfc3339Copy()))}
			}
		}
	case model.VersionNumber(stored.ResourceVersion) > model.VersionNumber(s.stored.ResourceVersion):
		s.stored = stored
	}
}

// writer lasts for one term.
type writer struct {
	*Tracker
	elected    time.Time
	tasks      *sync.WaitGroup
	background *rate.Limiter
	turns      chan struct{}
}

func (w *writer) look(ctx context.Context, all bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	v, scopes := w.view(), w.urgent
	if all {
		scopes = w.scopes
	}
	counts := map[v1alpha1.PolicyState]float64{v1alpha1.PolicyEnforced: 0, v1alpha1.PolicyPending: 0, v1alpha1.PolicyDegraded: 0}
	for _, s := range scopes {
		list := v.list(s)
		for _, e := range list.Policies {
			if e.Deleted == nil {
				counts[e.State]++
			}
		}
		if !s.writing && w.due(s, list) {
			s.writing = true
			stored, urgent := s.stored, w.urgent[s.namespace] != nil
			w.tasks.Go(func() { w.write(ctx, s, stored, list, urgent) })
		}
	}
	if !all {
		return
	}
	for state, n := range counts {
		w.states.WithLabelValues(string(state)).Set(n)
	}
	w.silent.Set(float64(len(slices.DeleteFunc(v.all, func(n node) bool { return n.connected() }))))
}

func empty(list v1alpha1.PolicyList) bool { return len(list.Policies)+len(list.ClusterPolicies) == 0 }

// sameList runs on every scope at each sweep, which is too often for reflection.
func sameList(a, b v1alpha1.PolicyList) bool {
	sameEntry := func(a, b v1alpha1.PolicyEntry) bool {
		return a.Kind == b.Kind && a.Name == b.Name && a.ResourceVersion == b.ResourceVersion && a.Deleted.Equal(b.Deleted) &&
			a.Audit == b.Audit && a.State == b.State && a.NodeCount == b.NodeCount && slices.Equal(a.Nodes, b.Nodes)
	}
	return a.NamespaceVersion == b.NamespaceVersion && a.Total == b.Total && a.Enforced == b.Enforced && a.Omitted == b.Omitted &&
		slices.Equal(a.ClusterPolicies, b.ClusterPolicies) && slices.EqualFunc(a.Policies, b.Policies, sameEntry)
}

// due reports whether a scope's status is to be written now. The caller holds w.mu.
func (w *writer) due(s *scope, list v1alpha1.PolicyList) bool {
	stored := s.storedEntries()
	pending, news := false, false
	for _, e := range list.Policies {
		old := stored[s.idOf(e)]
		pending = pending || e.State == v1alpha1.PolicyPending
		// A stored deletion must not pass for the next one.
		news = news || old.Deleted != nil && e.Deleted == nil || e.State != v1alpha1.PolicyPending && (old.State != e.State || old.ResourceVersion != e.ResourceVersion)
	}
	same := s.stored == nil && empty(list) || s.stored != nil && sameList(s.stored.Status, list)
	if same && !pending || time.Since(s.changed) > urgentFor {
		delete(w.urgent, s.namespace)
	}
	if same {
		s.outdated = time.Time{}
	} else if s.outdated.IsZero() {
		s.outdated = time.Now()
	}
	switch {
	case same && !s.failed || s.failed && time.Since(s.written) < sweepInterval:
		return false
	case pending && !news && (time.Since(s.outdated) < pendingAfter || time.Since(s.written) < sweepInterval || time.Since(w.elected) < newLeaderGrace):
		return false
	}
	return w.urgent[s.namespace] != nil || w.background.Allow()
}

func (w *writer) write(ctx context.Context, s *scope, stored *v1alpha1.PolicyStatus, list v1alpha1.PolicyList, urgent bool) {
	if !urgent {
		w.turns <- struct{}{}
		defer func() { <-w.turns }()
	}
	// Conditions come first, since the stored status is the record of which have been written.
	conditions, conditionErr := w.writeConditions(ctx, s, stored, list)
	next, err := w.writeStatus(ctx, s, stored, list)

	w.mu.Lock()
	defer w.mu.Unlock()
	if err == nil && (next == nil || s.stored == nil || model.VersionNumber(next.ResourceVersion) > model.VersionNumber(s.stored.ResourceVersion)) {
		s.stored = next
	}
	err = errors.Join(err, conditionErr)
	s.writing, s.written, s.outdated, s.failed = false, time.Now(), time.Time{}, err != nil
	s.conditions = conditions
	w.signal()
	if err == nil {
		s.conditions = nil
		w.writes.WithLabelValues("stored").Inc()
		return
	}
	w.writes.WithLabelValues("failed").Inc()
	logFailure.Do(func() { w.log.Warn("cannot write a policy's status", "status", w.nameOf(s).String(), "error", err) })
}

func (w *writer) writeStatus(ctx context.Context, s *scope, stored *v1alpha1.PolicyStatus, list v1alpha1.PolicyList) (*v1alpha1.PolicyStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	name := w.nameOf(s)
	if empty(list) {
		if err := w.statuses.Delete(ctx, name.Namespace, name.Name); !apierrors.IsNotFound(err) {
			return nil, err
		}
		return nil, nil
	}
	next := &v1alpha1.PolicyStatus{
		TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.APIVersion, Kind: v1alpha1.KindPolicyStatus},
		ObjectMeta: metav1.ObjectMeta{Namespace: name.Namespace, Name: name.Name},
		Status:     list,
	}
	if stored != nil {
		next.ResourceVersion = stored.ResourceVersion
	}
	next, err := w.statuses.Write(ctx, next)
	if crd.NamespaceIsGoing(err) {
		return &v1alpha1.PolicyStatus{Status: list}, nil
	}
	return next, err
}

// writeConditions writes those that have changed. It returns all that the policies now have, and the first failure.
func (w *writer) writeConditions(ctx context.Context, s *scope, stored *v1alpha1.PolicyStatus, list v1alpha1.PolicyList) (_ map[types.UID]metav1.Condition, failure error) {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	before, now := s.conditions, map[types.UID]metav1.Condition{}
	if before == nil && stored != nil {
		before = map[types.UID]metav1.Condition{}
		for _, e := range stored.Status.Policies {
			before[e.UID] = conditionOf(e)
		}
	}
	// In a fixed order, a patch that always hangs would leave no time for the same others.
	for _, i := range rand.Perm(len(list.Policies)) {
		e := list.Policies[i]
		if e.Kind == model.KindNetworkPolicy || e.Deleted != nil {
			continue
		}
		if before[e.UID] != conditionOf(e) {
			if err := w.writeCondition(ctx, s.namespace, e); err != nil {
				failure = cmp.Or(failure, fmt.Errorf("set the condition of %s: %w", s.idOf(e), err))
				continue
			}
		}
		now[e.UID] = conditionOf(e)
	}
	return now, failure
}

func conditionOf(e v1alpha1.PolicyEntry) metav1.Condition {
	c := metav1.Condition{Type: v1alpha1.ConditionEnforced, ObservedGeneration: e.Generation, Status: metav1.ConditionFalse, Reason: string(e.State)}
	switch {
	case len(e.Nodes) > 0:
		c.Message = fmt.Sprintf("Node %s: %s", e.Nodes[0].Name, e.Nodes[0].Message)
	case e.Audit:
		// The label does not change the generation, so a wait for the end of an audit needs this to be false.
		c.Reason, c.Message = "AuditMode", "Every node has it, and only records what it would deny"
	default:
		c.Status, c.Message = metav1.ConditionTrue, "Every node enforces it as written"
	}
	return c
}

func (w *writer) writeCondition(ctx context.Context, namespace string, e v1alpha1.PolicyEntry) error {
	c := conditionOf(e)
	c.LastTransitionTime = metav1.Now()
	for _, gvr := range model.Resources(e.Kind) {
		patch, err := json.Marshal(struct {
			metav1.PartialObjectMetadata
			Status v1alpha1.LatchNetworkPolicyStatus `json:"status"` // every kind's has this form
		}{
			metav1.PartialObjectMetadata{
				TypeMeta:   metav1.TypeMeta{APIVersion: gvr.GroupVersion().String(), Kind: e.Kind},
				ObjectMeta: metav1.ObjectMeta{Name: e.Name, UID: e.UID},
			},
			v1alpha1.LatchNetworkPolicyStatus{Conditions: []metav1.Condition{c}},
		})
		if err != nil {
			return err
		}
		options := metav1.PatchOptions{FieldManager: hubv1.Name, Force: new(true)}
		_, err = w.policies.Resource(gvr).Namespace(namespace).Patch(ctx, e.Name, types.ApplyPatchType, patch, options, "status")
		if !apierrors.IsNotFound(err) {
			return err
		}
	}
	return nil // it has been deleted
}
