// Package status works out from the daemons' acknowledgements which policies are
// in force on every node, and writes that to PolicyStatuses and conditions.
package status

import (
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/singleflight"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/daemon/internal/crd"
	"github.com/latch-policy/latch/daemon/internal/model"
)

// keepDeletions is how long after its deletion someone can still wait for a policy.
const keepDeletions = 15 * time.Minute

// Tracker follows the policies on every replica, and the daemons on the elected one.
type Tracker struct {
	hubv1.UnimplementedStatusServiceServer
	namespace string // Latch's own
	statuses  crd.Client[v1alpha1.PolicyStatus]
	policies  dynamic.Interface
	log       *slog.Logger
	// wake is signalled when a recently changed policy may have become Enforced.
	wake      chan struct{}
	surveying singleflight.Group

	states *prometheus.GaugeVec
	silent prometheus.Gauge
	writes *prometheus.CounterVec

	mu      sync.Mutex
	loaded  bool
	watched map[string]uint64
	cluster map[model.ObjectID]*model.Policy
	scopes  map[string]*scope // by namespace; "" has the cluster-wide policies
	// urgent has the scopes whose latest change is not yet stored as in force, which someone may be waiting for.
	urgent  map[string]*scope
	daemons map[string]*daemon // by node
	// members returns the nodes that should have a daemon. It is nil unless this replica leads.
	members func() map[string]bool
	surveys uint64
}

// scope is what one PolicyStatus is about.
type scope struct {
	namespace string
	policies  map[model.ObjectID]policy
	// versions and labels are those of the Namespace.
	versions
	labels model.Labels
	// covered is PolicyList.ClusterPolicies.
	covered []string
	changed time.Time

	// The leader keeps these.
	stored  *v1alpha1.PolicyStatus
	writing bool
	written time.Time
	failed  bool
	// conditions has those that the policies are known to have, after a failed write. Otherwise it is nil, and stored tells.
	conditions map[types.UID]metav1.Condition
	// outdated is when stored first fell behind. Further changes do not move it, or they would put the write off for ever.
	outdated time.Time
}

// versions has an object's resource version, and that of its last change which a kernel has to take.
type versions struct{ version, since uint64 }

// policy is the latest version of a policy, or its deletion.
type policy struct {
	versions
	uid        string
	generation int64
	audit      bool
	deleted    *metav1.Time
}

// New returns a Tracker for a hub that runs in a namespace. It makes no request.
func New(config *rest.Config, namespace string, registry prometheus.Registerer, log *slog.Logger) (*Tracker, error) {
	with := promauto.With(registry)
	t := &Tracker{
		namespace: namespace, log: log, wake: make(chan struct{}, 1),
		watched: map[string]uint64{}, cluster: map[model.ObjectID]*model.Policy{}, scopes: map[string]*scope{}, urgent: map[string]*scope{}, daemons: map[string]*daemon{},
		states: with.NewGaugeVec(prometheus.GaugeOpts{Name: "latch_hub_policies", Help: "Policies by state. Only the leader has them."}, []string{"state"}),
		silent: with.NewGauge(prometheus.GaugeOpts{Name: "latch_hub_silent_nodes", Help: "Nodes that should have a daemon, and have none that reports to the leader."}),
		writes: with.NewCounterVec(prometheus.CounterOpts{Name: "latch_hub_status_writes_total", Help: "Writes of a PolicyStatus."}, []string{"result"}),
	}
	t.writes.WithLabelValues("stored")
	t.writes.WithLabelValues("failed")
	var err error
	t.statuses, err = crd.New[v1alpha1.PolicyStatus](config, v1alpha1.PolicyStatuses)
	if err == nil {
		t.policies, err = dynamic.NewForConfig(config)
	}
	return t, err
}

// Apply takes a change to the cluster. The first must hold all of it.
func (t *Tracker) Apply(u model.Update) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for kind, version := range u.Watched {
		if version < t.watched[kind] {
			// After an etcd restore, the versions that the daemons acknowledged will be given out again.
			for _, d := range t.daemons {
				delete(d.versions, kind)
			}
		}
		t.watched[kind] = version
	}
	clusterChanged := false
	for id, p := range u.Policies {
		if id.Namespace == "" && p != t.cluster[id] {
			t.cluster[id], clusterChanged = p, true
			if p == nil {
				delete(t.cluster, id)
			}
		}
		t.setPolicy(id, p, u.Stored[id].Version)
	}
	for name, ns := range u.Namespaces {
		if ns == nil {
			delete(t.scopes, name)
			delete(t.urgent, name)
			continue
		}
		s := t.touch(name)
		s.version = u.Stored[model.ObjectID{Kind: model.KindNamespace, Key: model.Key{Name: name}}].Version
		if s.labels != ns.Labels {
			s.since, s.labels = s.version, ns.Labels
			t.cover(s)
		}
	}
	if clusterChanged {
		for _, s := range t.scopes {
			t.cover(s)
		}
	}
	t.loaded = true
}

// The methods below are called with t.mu held.

// cover lets those who may not read cluster-wide policies know whether any bears on their namespace.
func (t *Tracker) cover(s *scope) {
	var covered []string
	ns := &model.Namespace{Name: s.namespace, Labels: s.labels}
	for _, p := range t.cluster {
		for dir, side := range p.Sides {
			if s.namespace != "" && len(side.Rules) > 0 && !p.Audit && p.Subject.Covers(ns) {
				covered = append(covered, model.ScopeOf(p.Tier, model.Direction(dir)))
			}
		}
	}
	slices.Sort(covered)
	s.covered = slices.Clone(slices.Compact(covered))
}

func (t *Tracker) scope(namespace string) *scope {
	if t.scopes[namespace] == nil {
		t.scopes[namespace] = &scope{namespace: namespace, policies: map[model.ObjectID]policy{}}
	}
	return t.scopes[namespace]
}

// touch returns a scope that is about to change.
func (t *Tracker) touch(namespace string) *scope {
	s := t.scope(namespace)
	if t.loaded {
		s.changed, t.urgent[namespace] = time.Now(), s
		t.signal()
	}
	return s
}

func (t *Tracker) signal() {
	if len(t.urgent) > 0 && len(t.wake) == 0 {
		t.wake <- struct{}{}
	}
}

func (t *Tracker) setPolicy(id model.ObjectID, p *model.Policy, version uint64) {
	now := policy{versions: versions{version, version}}
	switch {
	case p != nil:
		now.uid, now.generation, now.audit = p.UID, p.Generation, p.Audit
	case t.scopes[id.Namespace] == nil && id.Namespace != "":
		return
	default:
		now.deleted = new(metav1.Now().Rfc3339Copy())
	}
	s := t.touch(id.Namespace)
	// Writing a condition changes the version, and must not start the wait again.
	if old := s.policies[id]; p != nil && old.uid == now.uid && old.generation == now.generation && old.audit == now.audit {
		now.since = min(old.since, version)
	}
	s.policies[id] = now
	if t.members == nil {
		s.forgetDeletions(func(model.ObjectID) bool { return true })
	}
}

func (s *scope) forgetDeletions(settled func(model.ObjectID) bool) {
	maps.DeleteFunc(s.policies, func(id model.ObjectID, p policy) bool {
		return p.deleted != nil && time.Since(p.deleted.Time) > keepDeletions && settled(id)
	})
}
