// Package taint keeps pods off the nodes that have no daemon. The elected replica
// taints a new node if admission has not, and a node whose daemon has been away for
// too long. The installer on the node removes the taint once Latch is ready there.
package taint

import (
	"context"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	appsclient "k8s.io/client-go/kubernetes/typed/apps/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	rbacclient "k8s.io/client-go/kubernetes/typed/rbac/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/daemon/internal/hub/fleet"
	"github.com/latch-policy/latch/internal/taints"
)

// roleName is the chart's.
const roleName = "latch-taint"

const (
	patchesAtOnce = 16
	patchTimeout  = 10 * time.Second
	// The leader looks at every node this often, and sooner when one changes.
	lookInterval, minLookInterval = time.Second, 100 * time.Millisecond
)

// Config says when a node whose daemon is away gets the taint.
type Config struct {
	// Namespace holds the DaemonSet and the hub.
	Namespace string
	// After is how long Latch's pod must have been missing or not ready.
	After time.Duration
	// MaxPercent is the greatest share of the DaemonSet's nodes that have the taint for that reason.
	MaxPercent int
}

// Tainter is the hub's part that writes taints.
type Tainter struct {
	Config
	core *coreclient.CoreV1Client
	apps *appsclient.AppsV1Client
	rbac *rbacclient.RbacV1Client
	log  *slog.Logger

	nodes    *prometheus.GaugeVec
	withheld prometheus.Gauge
	writes   *prometheus.CounterVec
}

// New makes no request yet.
func New(config Config, api *rest.Config, metrics prometheus.Registerer, log *slog.Logger) (*Tainter, error) {
	api = rest.CopyConfig(api)
	api.QPS, api.Burst, api.RateLimiter, api.ContentType = 200, 200, nil, runtime.ContentTypeProtobuf
	client, err := rest.HTTPClientFor(api)
	if err != nil {
		return nil, err
	}
	t := &Tainter{
		Config: config, log: log,
		nodes: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "latch_hub_tainted_nodes", Help: "Nodes with a taint that Latch set, by its value.",
		}, []string{"reason"}),
		withheld: prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "latch_hub_taints_withheld", Help: "Nodes without a daemon that have no taint, because too many others do.",
		}),
		writes: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "latch_hub_taint_writes_total", Help: "Taints that the hub has added, removed or failed to write.",
		}, []string{"result"}),
	}
	metrics.MustRegister(t.nodes, t.withheld, t.writes)
	t.publish(plan{})
	for _, result := range []string{"added", "removed", "failed"} {
		t.writes.WithLabelValues(result)
	}
	t.core, err = coreclient.NewForConfigAndClient(api, client)
	if err == nil {
		t.apps, err = appsclient.NewForConfigAndClient(api, client)
	}
	if err == nil {
		t.rbac, err = rbacclient.NewForConfigAndClient(api, client)
	}
	return t, err
}

// Lead looks after the taints until ctx ends.
func (t *Tainter) Lead(ctx context.Context, f *fleet.Fleet) {
	defer t.publish(plan{})
	events := record.NewBroadcaster()
	defer events.Shutdown()
	events.StartRecordingToSink(&coreclient.EventSinkImpl{Interface: t.core.Events("")})
	recorder := events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: hubv1.Name})
	for p := (&planner{Config: t.Config}); ctx.Err() == nil; time.Sleep(minLookInterval) {
		next := p.plan(time.Now(), f.DaemonSet(), f.Pods(), f.Nodes())
		t.publish(next)
		t.carryOut(ctx, p, next.changes, recorder)
		select {
		case <-f.NodeChanged:
		case <-time.After(lookInterval):
		case <-ctx.Done():
		}
	}
}

func (t *Tainter) publish(p plan) {
	t.withheld.Set(float64(p.withheld))
	for _, value := range []string{taints.NewNode, taints.DaemonAway} {
		t.nodes.WithLabelValues(value).Set(float64(p.tainted[value]))
	}
}

// carryOut leaves what fails to the next look.
func (t *Tainter) carryOut(ctx context.Context, p *planner, changes []change, events record.EventRecorder) {
	ctx, cancel := context.WithTimeout(ctx, patchTimeout)
	defer cancel()
	errs := make([]error, len(changes))
	var patches errgroup.Group
	patches.SetLimit(patchesAtOnce)
	for i, c := range changes {
		var add []corev1.Taint
		if c.value != "" {
			add = append(add, taintFor(c.node, c.value))
		}
		patches.Go(func() error {
			_, errs[i] = t.core.Nodes().Patch(ctx, c.node.Name, types.MergePatchType, taints.Patch(c.node, taints.Automatic, add...), metav1.PatchOptions{})
			return nil
		})
	}
	_ = patches.Wait()
	for i, c := range changes {
		result, kind, reason := "added", corev1.EventTypeNormal, "LatchTainted"
		switch {
		case apierrors.IsConflict(errs[i]) || apierrors.IsNotFound(errs[i]):
			continue
		case errs[i] != nil:
			t.writes.WithLabelValues("failed").Inc()
			t.log.Warn("cannot change the taint", "node", c.node.Name, "error", errs[i])
			continue
		case c.value == "":
			result, reason = "removed", "LatchUntainted"
		case c.value == taints.DaemonAway:
			kind = corev1.EventTypeWarning
		default:
			p.tainted(c.node)
		}
		t.writes.WithLabelValues(result).Inc()
		t.log.Info(result+" the taint", "node", c.node.Name, "reason", c.why)
		events.Event(c.node, kind, reason, c.why)
	}
}
